"""Beside real objects, a schema change is a warning that says how many of them it hits."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from seatrial.model.findings import Finding, Severity
from seatrial.model.paths import FieldPath, overlaps, without_indexes
from seatrial.model.rules import objects as rules
from seatrial.model.rules import schema
from seatrial.model.text import count
from seatrial.schema.claims import Effect
from seatrial.schema.difference import Difference

_EFFECTS = {
    rules.INVALID.name: Effect.REFUSES,
    rules.STUCK.name: Effect.REFUSES,
    rules.REFUSED_AT_STORAGE_VERSION.name: Effect.REFUSES,
    rules.LOSES_FIELD.name: Effect.DROPS,
    rules.DEFAULT_CHANGES.name: Effect.DEFAULTS,
    rules.USES_DEPRECATED.name: Effect.DEPRECATES,
    rules.UNSERVED.name: Effect.UNSERVES,
}
# The server can name a field below the one that has such a rule.
_OF_A_WHOLE = frozenset(
    rule.name
    for rule in (
        schema.CEL_RULE_ADDED,
        schema.COMBINATION_CHANGED,
        schema.LIST_TYPE_CHANGED,
        schema.EMBEDDED_RESOURCE_CHANGED,
    )
)


def with_hits(differences: Sequence[Difference], findings: Iterable[tuple[Hashable, Finding]]) -> Iterator[Finding]:
    """`findings` are about objects, each with that object's identity."""
    symptoms: dict[tuple[str | None, Effect, str | None, FieldPath], set[Hashable]] = defaultdict(set)
    for identity, finding in findings:
        if finding.rule in _EFFECTS:
            symptoms[finding.crd, _EFFECTS[finding.rule], finding.version, without_indexes(finding.path)].add(identity)
    candidates: dict[tuple[str | None, Effect], list[Difference]] = defaultdict(list)
    for one in differences:
        candidates[one.finding.crd, one.effect].append(one)
    hit: dict[int, set[Hashable]] = defaultdict(set)
    for (crd, effect, version, path), identities in symptoms.items():
        for one in _explanations(candidates[crd, effect], version, path):
            hit[id(one)] |= identities
    for one in differences:
        yield one.finding if one.effect is Effect.NOTHING else _counted(one.finding, len(hit[id(one)]))


def _explanations(candidates: list[Difference], version: str | None, path: FieldPath) -> list[Difference]:
    fitting = [one for one in candidates if _explains(one, path)]
    own = [one for one in fitting if one.old_version in (None, version)]
    # An object of any version passes through the storage version's schema.
    fitting = own or [one for one in fitting if one.node and one.effect is not Effect.DEPRECATES]
    longest = max((len(one.finding.path) for one in fitting), default=0)
    return [one for one in fitting if len(one.finding.path) == longest]


def _explains(difference: Difference, path: FieldPath) -> bool:
    own = difference.finding.path
    if difference.node is None:
        return difference.effect is not Effect.DEPRECATES or path == ("apiVersion",)
    reaches_below = difference.effect is Effect.DROPS or difference.finding.rule in _OF_A_WHOLE
    return overlaps(own, path) and (len(path) == len(own) or (reaches_below and len(path) > len(own)))


def _counted(finding: Finding, hits: int) -> Finding:
    message = finding.message + ("" if finding.message.endswith((".", '."')) else ".")
    return replace(
        finding,
        severity=Severity.WARNING if finding.severity is Severity.ERROR else finding.severity,
        message=f"{message} It hits {count(hits, 'object') if hits else 'none of your objects'}.",
        fix=finding.fix if "seatrial check" not in finding.fix else _FIXES[hits > 0],
        extra=finding.extra | {"hits": hits},
    )


_FIXES = ("Check any objects that you did not give here.", "Each object that it hits has a finding of its own.")
