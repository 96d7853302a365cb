"""Gathers the sandbox's answers into the findings of `check`."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from seatrial.check.docket import Docket
from seatrial.check.hits import with_hits
from seatrial.check.refused import refusal_findings
from seatrial.check.subjects import Subject
from seatrial.check.summary import unrendered
from seatrial.model.findings import Finding, Severity
from seatrial.model.release import Scan
from seatrial.model.rules.crds import REMOVED
from seatrial.model.rules.objects import ALREADY_INVALID, UNRENDERED
from seatrial.schema.claims import Effect
from seatrial.schema.difference import Difference
from seatrial.sources.objects import Role


def all_findings(
    dockets: Sequence[Docket], differences: Sequence[Difference], scan: Scan, has_objects: bool
) -> tuple[list[Finding], int]:
    """Also counts the objects that could not be judged, because the old CRD refuses them."""
    of_objects = list(_of_objects([subject for docket in dockets for subject in docket.subjects]))
    of_schemas = with_hits(differences, of_objects) if has_objects else (one.finding for one in differences)
    findings = [finding for _, finding in of_objects]
    unjudged = sum(finding.rule in (ALREADY_INVALID.name, UNRENDERED.name) for finding in findings)
    findings += (replace(one, severity=Severity.WARNING) if one.rule == REMOVED.name else one for one in of_schemas)
    return [*findings, *_of_crds(dockets, differences, scan)], unjudged


def _of_crds(dockets: Sequence[Docket], differences: Sequence[Difference], scan: Scan) -> Iterator[Finding]:
    changed = {one.finding.crd for one in differences if one.effect is not Effect.NOTHING}
    affected_kinds = set()
    for trial in (docket.trial for docket in dockets):
        if trial.refusal and trial.new:
            yield from refusal_findings(trial.old, trial.new, trial.refusal)
        if trial.old and (trial.refusal or trial.old.name in changed):
            affected_kinds.add(trial.old.kind)
    yield from unrendered(scan, affected_kinds)


def _of_objects(subjects: list[Subject]) -> Iterator[tuple[Hashable, Finding]]:
    """Each with its object's identity. A live object is seen up to three ways, and each fault counts once."""
    judged = [(place, subject.verdicts) for subject in subjects if subject.verdicts for place in subject.places]
    judged.sort(key=lambda pair: (pair[0].origin.start.line or 0, pair[0].origin.within, pair[0].role.value))
    invalid = {p.identity for p, verdicts in judged if p.role is Role.LIVE and verdicts[0].rule is ALREADY_INVALID}
    seen, ids = set(), Counter[str]()
    for place, verdicts in judged:
        is_further_sight = place.role in (Role.OWNER_VIEW, Role.LAST_APPLIED)
        if is_further_sight and (place.identity in invalid or verdicts[0].rule is ALREADY_INVALID):
            continue
        for verdict in verdicts:
            key = place.identity, verdict.rule.name, verdict.path, verdict.variant
            if key not in seen:
                seen.add(key)
                finding = place.finding(verdict)
                # One file can hold the same object twice, as when two overlays are piped in.
                repeats = ids[finding.id]
                ids[finding.id] += 1
                yield place.identity, replace(finding, variant=f"{finding.variant} {repeats}") if repeats else finding
