"""Finds the changed rules of a policy that no request reaches, through nothing but the engine's API.

Each engine has a module `<engine>_rules` with a function `tracer`.
"""

import importlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from seatrial.authz.decisions import DecisionRequest, RequestEntry
from seatrial.authz.engine import Engine, engine_named
from seatrial.authz.report import finding_about
from seatrial.kube.concurrency import for_each
from seatrial.model.document import Location
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.rules.authz import POLICY_RULE_UNREACHED
from seatrial.model.text import join_names

# A trace costs the engine many times what a decision does, and the same pods may serve clients.
MOST_TRACED, _CONCURRENCY = 10_000, 4


class RunningPolicy(NamedTuple):
    # The policy's files, by the names that a finding shows.
    files: Mapping[str, bytes]
    # A client from the engine's `connect`.
    service: Any
    # `unreached_rules` sets this to the other side, for an engine whose trace can leave a doubt.
    other: Any = None


class RuleTerms(NamedTuple):
    """What a rule's conditions mention. That tells an edit of the rule from another rule of the same name."""

    fields: frozenset[Hashable]
    texts: frozenset[str]

    def is_edited_into(self, new: "RuleTerms | None") -> bool:
        """An edit changes a number or an operator, adds a text, or drops a condition."""
        if new is None:
            return False
        if new.fields == self.fields:
            return new.texts >= self.texts
        return bool(new.fields) and new.fields < self.fields and new.texts <= self.texts


class PolicyRule(NamedTuple):
    name: str
    # It is equal where two rules decide alike, however they are laid out and wherever they stand.
    meaning: Hashable
    location: Location
    # A rule may have parts that are reached one by one, such as each of its roles.
    part: str = ""
    # Only a rule that may keep somebody out has them, since its loss can widen access.
    terms: RuleTerms | None = None

    @property
    def key(self) -> Hashable:
        return self.name, self.part, self.meaning


class RuleTracer(Protocol):
    @property
    def rules(self) -> Sequence[PolicyRule]: ...

    async def reached(self, batch: Sequence[DecisionRequest]) -> Iterable[PolicyRule]:
        """Returns the rules that take effect for any of these. Raises SeatrialError if the engine gives no trace."""


class UnreachedRule(NamedTuple):
    name: str
    location: Location
    # It is empty if the rule as a whole is not reached.
    parts: tuple[str, ...] = ()
    is_removed: bool = False


@dataclass
class RuleCoverage:
    changed: int = 0
    unreached: list[UnreachedRule] = field(default_factory=list)
    # Why nobody can tell which rules are reached.
    failure: str = ""
    fix: str = "Let the engine's API give traces."
    has_untraced_requests: bool = False

    def findings(self) -> list[Finding]:
        if self.failure:
            message = f"The policy changed, and it is not known which rules the requests reach: {self.failure}."
            return [finding_about("The policy", POLICY_RULE_UNREACHED, message, self.fix)]
        findings, seen = [], Counter[Hashable]()
        for rule in self.unreached:
            # A line would change the id with every edit above the rule.
            seen[rule.name, rule.location.file] += 1
            variant = f"{rule.name} {seen[rule.name, rule.location.file]}"
            extra = {"policyRule": rule.name, "removed": rule.is_removed} | (
                {"parts": rule.parts} if rule.parts else {}
            )
            findings.append(
                finding_about(
                    rule.name,
                    POLICY_RULE_UNREACHED,
                    self._message(rule),
                    location=rule.location,
                    variant=variant,
                    extra=extra,
                )
            )
        return findings

    def _message(self, rule: UnreachedRule) -> str:
        requests = f"none of the first {MOST_TRACED:,} requests" if self.has_untraced_requests else "no request"
        change = "is removed" if rule.is_removed else "is new or changed"
        if rule.parts:
            return f"A part of the rule {change}, and {requests} reaches it: {join_names(rule.parts)}."
        return f"The rule {change}, and {requests} reaches it."


async def unreached_rules(
    engine_name: str, baseline: RunningPolicy, candidate: RunningPolicy, entries: Iterable[RequestEntry]
) -> RuleCoverage:
    """A new or changed rule must take effect on the candidate, and a removed one on the baseline."""
    if baseline.files == candidate.files:
        return RuleCoverage()
    engine, module = engine_named(engine_name), importlib.import_module(f"seatrial.authz.{engine_name}_rules")
    distinct: dict[tuple[bytes, str], DecisionRequest] = {}
    for entry in entries:
        if isinstance(entry, DecisionRequest) and len(distinct) <= MOST_TRACED:
            # A file of tests may bring its own relationships.
            distinct.setdefault((entry.key, entry.file), entry)
    requests = list(distinct.values())[:MOST_TRACED]
    try:
        old = await module.tracer(baseline._replace(other=candidate))
        new = await module.tracer(candidate._replace(other=baseline))
        added, removed = changed_rules(old.rules, new.rules)
        untested = await _unreached(engine, new, added, requests)
        # Where the new rule is reported, the one that it may replace is not reported too.
        reported = {(rule.name, rule.part) for rule in untested} - _fewer(old.rules, new.rules)
        removed = [rule for rule in removed if (rule.name, rule.part) not in reported]
        unreached = _by_rule(untested, is_removed=False)
        unreached += _by_rule(await _unreached(engine, old, removed, requests), is_removed=True)
    except InputError as error:
        return RuleCoverage(failure=str(error), fix="Correct that file, and run this again.")
    except SeatrialError as error:
        return RuleCoverage(failure=str(error))
    changed = len(_by_rule(added, is_removed=False)) + len(_by_rule(removed, is_removed=True))
    return RuleCoverage(changed, unreached, has_untraced_requests=len(distinct) > MOST_TRACED)


def changed_rules(old: Sequence[PolicyRule], new: Sequence[PolicyRule]) -> tuple[list[PolicyRule], list[PolicyRule]]:
    """Returns the rules that are new or changed, and those that are removed. A changed rule is not also removed."""
    old_keys, new_keys = {rule.key for rule in old}, {rule.key for rule in new}
    added = [rule for rule in new if rule.key not in old_keys]
    gone = [rule for rule in old if rule.key not in new_keys]
    # Where more rules of a name go than come, nobody can tell which of them were changed.
    fewer, removed = _fewer(old, new), []
    successors = defaultdict(list)
    for rule in added:
        successors[rule.name, rule.part].append(rule.terms)
    for rule in gone:
        others = successors[rule.name, rule.part]
        edits = [terms for terms in others if rule.terms and rule.terms.is_edited_into(terms)]
        if (rule.name, rule.part) in fewer or (rule.terms and not edits):
            removed.append(rule)
        elif edits:
            others.remove(rule.terms if rule.terms in edits else edits[0])
    return added, removed


def _fewer(old: Sequence[PolicyRule], new: Sequence[PolicyRule]) -> set[tuple[str, str]]:
    """Returns each name and part of which more rules go than come."""
    before, after = ({rule.key: (rule.name, rule.part) for rule in rules} for rules in (old, new))
    return set(Counter(before.values()) - Counter(after.values()))


async def _unreached(
    engine: Engine, tracer: RuleTracer, rules: list[PolicyRule], requests: list[DecisionRequest]
) -> list[PolicyRule]:
    waiting = {rule.key for rule in rules}

    async def trace(batch: Sequence[DecisionRequest]) -> None:
        reached = await tracer.reached(batch)
        waiting.difference_update(rule.key for rule in reached)

    await for_each(itertools.takewhile(lambda _: waiting, engine.batches(requests)), trace, _CONCURRENCY)
    return [rule for rule in rules if rule.key in waiting]


def _by_rule(rules: list[PolicyRule], is_removed: bool) -> list[UnreachedRule]:
    parts: dict[tuple[str, Location], dict[str, None]] = defaultdict(dict)
    for rule in rules:
        parts[rule.name, rule.location][rule.part] = None
    return [
        UnreachedRule(name, location, () if "" in names else tuple(names), is_removed)
        for (name, location), names in parts.items()
    ]
