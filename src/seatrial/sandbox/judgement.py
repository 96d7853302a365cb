"""The sandbox's judgement of one object: `take_baseline` under the old CRD, then `judge` under the new one."""

from collections.abc import Iterable

from seatrial.model.paths import FieldPath, overlaps
from seatrial.model.rules import objects as rules
from seatrial.sandbox.baseline import Baseline
from seatrial.sandbox.fresh import create_again, news
from seatrial.sandbox.specimen import Specimen
from seatrial.sandbox.stored import StoredObject
from seatrial.sandbox.trial import Outcome, Trial
from seatrial.sandbox.verdict import Verdict


async def judge(trial: Trial, specimen: Specimen, baseline: Baseline) -> list[Verdict]:
    """For an object that the old CRD accepted and stored."""
    if not trial.new or trial.outcome is Outcome.NOT_INSTALLED:
        return []
    fresh: list[Verdict] = []
    dropped: list[FieldPath] = []
    if specimen.version in trial.new.served_versions:
        manifest = specimen.manifest
        creation = await create_again(trial, manifest, specimen.namespace, baseline.takes_status)
        fresh = list(news(trial, manifest, creation, baseline))
        dropped = [one.path for one in fresh if one.rule is rules.LOSES_FIELD and one.path in creation.unknown]
    if trial.outcome is not Outcome.UPDATED:
        return without_repeats(fresh)
    return without_repeats([one async for one in StoredObject(trial, specimen, baseline, dropped).verdicts()] + fresh)


def without_repeats(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Several questions often show one fault. The first to show it words it."""
    distinct = list({(one.rule, one.path, one.variant): one for one in reversed(list(verdicts))}.values())[::-1]
    losses = {one.path for one in distinct if one.rule is rules.LOSES_FIELD}
    stuck = {one.variant for one in distinct if one.rule is rules.STUCK}

    def follows_from_another(one: Verdict) -> bool:
        if one.rule is rules.LOSES_FIELD:
            return any(one.path[:length] in losses for length in range(len(one.path)))
        if one.rule in (rules.DEFAULT_CHANGES, rules.VALUE_CHANGES):
            return any(overlaps(one.path, path) for path in losses)
        return one.rule is rules.REFUSED_AT_STORAGE_VERSION and one.variant in stuck

    return [one for one in distinct if not follows_from_another(one)]
