"""Objects that only the new CRD can judge: those written for it, and those that conversion rules take there."""

from dataclasses import replace
from typing import TYPE_CHECKING

from seatrial.model.document import Json, ObjectRef
from seatrial.model.ownership import version_of
from seatrial.model.paths import format_path, overlaps, value_at
from seatrial.model.rules import objects as rules
from seatrial.sandbox.baseline import Baseline
from seatrial.sandbox.fresh import create_again
from seatrial.sandbox.judgement import without_repeats
from seatrial.sandbox.trial import Outcome, Trial
from seatrial.sandbox.verdict import Verdict

if TYPE_CHECKING:
    from seatrial.conversion.rules import Converted


async def judge_newcomer(trial: Trial, manifest: Json, namespace: str | None) -> list[Verdict]:
    """Nothing runs on such an object today, so none of its faults is an error."""
    if trial.outcome is Outcome.NOT_INSTALLED:
        return [Verdict(rules.NOT_READY, "The server refuses its CRD.")]
    verdicts = await _on_creation(trial, manifest, namespace, takes_status=False)
    return [replace(one, rule=rules.NOT_READY, message=one.message.replace(" again:", ":"), fix="") for one in verdicts]


async def judge_converted(
    trial: Trial | None, converted: "Converted", namespace: str | None, baseline: Baseline | None
) -> list[Verdict]:
    """`trial` is of the CRD that the converted object belongs to. Paths are those of the file as it is now."""
    manifest, new = converted.data, trial and trial.new
    ref = ObjectRef.of(manifest)
    if not (trial and new) or trial.outcome is Outcome.NOT_INSTALLED or version_of(manifest) not in new.served_versions:
        message = f"The rules make it a {ref.kind} of {ref.api_version}, which the new release does not serve."
        return [Verdict(rules.UNSERVED, message, ("apiVersion",), "Add a rule that leads on to a served version.")]
    verdicts, unknown_before = [], (baseline and baseline.unknown) or []
    for one in await _on_creation(trial, manifest, namespace, bool(baseline and baseline.takes_status)):
        path = converted.original_path(one.path)
        if one.rule is not rules.LOSES_FIELD or not any(overlaps(path, old) for old in unknown_before):
            renamed = f" at {format_path(one.path)}" if path != one.path else ""
            message = f"Once converted to {version_of(manifest)}{renamed}: {one.message[0].lower()}{one.message[1:]}"
            verdicts.append(replace(one, path=path, message=message, fix="Add a step for this field to the rules."))
    if new.has_webhook and not trial.relay and version_of(manifest) != new.storage_version:
        message = f"Once converted, a webhook takes it to {new.storage_version}, and did not run here."
        verdicts.append(Verdict(rules.UNVERIFIED, message))
    return verdicts


async def _on_creation(trial: Trial, manifest: Json, namespace: str | None, takes_status: bool) -> list[Verdict]:
    creation = await create_again(trial, manifest, namespace, takes_status)
    verdicts = without_repeats(creation.verdicts)
    return [one for one in verdicts if one.rule is not rules.LOSES_FIELD or value_at(manifest, one.path) is not None]
