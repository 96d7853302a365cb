"""The rules of Cerbos's policies, and those that take effect for a request.

A rule has a part for each of its actions and roles. Cerbos's answer names the policy, the scope and the derived roles
that decided, but not the rule. Where several rules with a condition could have given the effect, a server whose
policies are `marked` says which one did. Any other server leaves that open, unless only one of them has changed
and the two sides' effects differ.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from seatrial.authz.cerbos import ALLOW, DENY, CerbosClient
from seatrial.authz.coverage import PolicyRule, RuleTerms, RunningPolicy
from seatrial.authz.decisions import DecisionRequest, DecisionResult, exact_json
from seatrial.authz.http import CallError
from seatrial.model.document import Document, Json, Location, as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import FieldPath
from seatrial.model.reading import decode, parse

_CEL_WORDS = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|//.*|\w+|\S""").findall
_SHORT_NAMES = {"variables": "V", "constants": "C", "globals": "G"}
_CONSENT = "SCOPE_PERMISSIONS_REQUIRE_PARENTAL_CONSENT_FOR_ALLOWS"


@dataclass(frozen=True)
class MarkedService:
    """Decisions come from the policies as they are, and traces from a second server that has them `marked`."""

    plain: CerbosClient
    marked: CerbosClient

    async def ask(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        return await self.plain.ask(batch)


class _Part(NamedTuple):
    rule: PolicyRule
    # The key of the policy's body, such as `resourcePolicy`, and that body.
    kind: str
    policy: Json
    # Each of these is a pattern.
    resource: str = "*"
    action: str = "*"
    role: str = "*"
    derived_role: str = ""
    # It is empty for what gives no effect itself, such as a derived role.
    effect: str = ""
    is_conditional: bool = False


def _documents(files: Mapping[str, bytes]) -> Iterator[tuple[str, Document]]:
    for name, content in files.items():
        # Tests, fixtures and schemas lie among the policies.
        if re.search(rb"apiVersion|api_version", content) and name.lower().endswith((".yaml", ".yml", ".json")):
            for document in parse(decode(content, name), name):
                if isinstance(document.data, dict) and not document.data.get("disabled"):
                    yield name, document


def marked(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the files whose rules have a condition, with an output on each such rule that gives its line."""
    changed = {}
    for name, document in _documents(files):
        # YAML's anchors make several rules share one mapping.
        data = _copied(document.data)
        for path, rule in _written_rules(data):
            if "condition" in rule:
                line = document.origin.locate(path).line
                rule["output"] = {"when": {"ruleActivated": f'"{line}"'}}
                changed[name] = exact_json(data)
    return changed


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(member) for key, member in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value


def _written_rules(data: Json) -> Iterator[tuple[FieldPath, Json]]:
    """Yields what gives an effect in a resource policy or a principal policy."""
    for index, rule in enumerate(_listed(as_dict(data.get("resourcePolicy")), "rules")):
        yield ("resourcePolicy", "rules", index), rule
    for index, rule in enumerate(_listed(as_dict(data.get("principalPolicy")), "rules")):
        for place, action in enumerate(_listed(rule, "actions")):
            yield ("principalPolicy", "rules", index, "actions", place), action


def _listed(holder: Json, key: str) -> list[Any]:
    return holder.get(key) or []


class _PolicyReader:
    """The server has compiled these files, so they have the shape of policies."""

    def __init__(self, document: Document, exported: Mapping[tuple[str, str], Any]) -> None:
        self._document, data = document, document.data
        kinds = ("resourcePolicy", "principalPolicy", "rolePolicy", "derivedRoles")
        self._kind = next((kind for kind in kinds if kind in data), "")
        self._policy = as_dict(data.get(self._kind))
        holders = [data, self._policy, *_listed(self._policy, "rules"), *_listed(self._policy, "definitions")]
        # Cerbos also takes the names of its protobuf fields. A rule that is written so must not go unseen.
        if key := next((key for holder in holders for key in holder if "_" in key), None):
            raise document.origin.start.error(f"the key {key} is not in camel case")
        # Two sets can define a derived role of one name.
        self._role_sets = {
            role["name"]: name
            for name in _listed(self._policy, "importDerivedRoles")
            for role in exported.get(("derivedRoles", name), ())
        }
        self._names: dict[str, Json] = {"V": dict(as_dict(data.get("variables"))), "C": {}}
        for key in ("variables", "constants"):
            declared, known = as_dict(self._policy.get(key)), self._names[_SHORT_NAMES[key]]
            for name in _listed(declared, "import"):
                known |= exported.get((f"export{key.title()}", name), {})
            known |= as_dict(declared.get("local"))

    def parts(self) -> Iterator[_Part]:
        kind, policy = self._kind, self._policy
        if kind == "derivedRoles":
            for index, role in enumerate(_listed(policy, "definitions")):
                for parent in role["parentRoles"]:
                    name = f"derived role {role['name']}"
                    part = self._part(name, f"from {parent}", role, (kind, "definitions", index))
                    yield part._replace(role=parent, derived_role=role["name"])
            return
        if not kind:
            return
        owner = kind.removesuffix("Policy")
        version = f" v{policy['version']}" if policy.get("version", "default") != "default" else ""
        name = f"{owner} {policy[owner]}{version}" + (f" in {policy['scope']}" if policy.get("scope") else "")
        resource = policy.get("resource", "*")
        for key in ("schemas", "scopePermissions", "parentRoles"):
            if policy.get(key):
                setting = PolicyRule(name, exact_json(policy[key]), self._location((kind, key)), key)
                yield _Part(setting, kind, policy, resource, role=policy.get("role", "*"))
        if kind == "rolePolicy":
            for index, rule in enumerate(_listed(policy, "rules")):
                for action in rule["allowActions"]:
                    part = self._part(name, f"{action} on {rule['resource']}", rule, (kind, "rules", index))
                    yield part._replace(resource=rule["resource"], action=action, role=policy["role"], effect=ALLOW)
        for path, rule in _written_rules(self._document.data):
            if kind == "principalPolicy":
                resource = policy["rules"][path[2]]["resource"]
                part = self._part(name, f"{rule['action']} on {resource}", rule, path)
                yield part._replace(resource=resource, action=rule["action"])
                continue
            for action in rule["actions"]:
                for role in _listed(rule, "roles"):
                    part = self._part(name, f"{action} by {role}", rule, path)
                    yield part._replace(resource=resource, action=action, role=role)
                for role in _listed(rule, "derivedRoles"):
                    part = self._part(name, f"{action} by {role}", rule, path, self._role_sets.get(role, role))
                    yield part._replace(resource=resource, action=action, derived_role=role)

    def _part(self, name: str, part: str, rule: Json, path: FieldPath, role_set: str = "") -> _Part:
        effect = rule.get("effect", "")
        meaning = exact_json([effect, role_set, self._resolved([rule.get("condition"), rule.get("output")])])
        terms = _terms(str(self._resolved(rule.get("condition")))) if effect == DENY else None
        found = PolicyRule(name, meaning, self._location(path), part, terms)
        return _Part(found, self._kind, self._policy, effect=effect, is_conditional="condition" in rule)

    def _location(self, path: FieldPath) -> Location:
        return self._document.origin.locate(path)

    def _resolved(self, value: Any) -> Any:
        """Returns the words of each expression, with the definition of every variable and constant that they use."""
        words = _words(value)
        used: dict[str, Any] = {}
        pending = [words]
        while pending:
            for space, name in re.findall(r"(?<![\w.])([VC]) \. (\w+)", str(pending.pop())):
                if f"{space}.{name}" not in used:
                    definition = self._names[space].get(name)
                    used[f"{space}.{name}"] = _words(definition) if space == "V" else definition
                    pending.append(used[f"{space}.{name}"])
        return [words, used]


def _terms(words: str) -> RuleTerms:
    fields = re.findall(r"\b(?:[RPG]|request)(?: \. \w+)+", words)
    return RuleTerms(frozenset(fields), frozenset(re.findall(r'"[^"]*"', words)))


def _words(value: Any) -> Any:
    """Layout, comments, the kind of quotes, short names and the order of `all`, `any` and `none` decide nothing."""
    if isinstance(value, dict):
        return {key: _words(member) for key, member in value.items()}
    if isinstance(value, list):
        return sorted(map(_words, value), key=exact_json)
    if not isinstance(value, str):
        return value
    words = [word for word in _CEL_WORDS(value) if not word.startswith("//")]
    text = " ".join(f'"{word[1:-1]}"' if word[0] == "'" else word for word in words)
    text = text.replace("request . resource", "R").replace("request . principal", "P")
    return re.sub(r"(?<!\. )\b(variables|constants|globals)(?= \.)", lambda found: _SHORT_NAMES[found[1]], text)


@functools.lru_cache(4096)
def _glob(pattern: str) -> re.Pattern[str]:
    """A lone star matches everything, and any other stops at a colon."""
    wildcards = {"**": ".*", "*": "[^:]*", "?": "[^:]", "{": "(?:", "}": ")"}
    pieces = re.findall(r"\*\*|.", "**" if pattern == "*" else pattern, re.DOTALL)
    if pattern.count("{") == pattern.count("}") == 1 and pattern.index("{") < pattern.index("}"):
        wildcards[","] = "|"
    else:
        del wildcards["{"], wildcards["}"]
    return re.compile("".join(wildcards.get(piece) or re.escape(piece) for piece in pieces))


def _is_within(scope: str, outer: str) -> bool:
    return not outer or f"{scope}.".startswith(f"{outer}.")


class _CerbosTracer:
    def __init__(self, policy: RunningPolicy) -> None:
        self._is_marked = isinstance(policy.service, MarkedService)
        self._service: CerbosClient = policy.service.marked if self._is_marked else policy.service
        self._other = policy.other
        documents = [document for _, document in _documents(policy.files)]
        exported = {
            (kind, document.data[kind]["name"]): document.data[kind].get("definitions") or {}
            for document, kind in itertools.product(documents, ("exportVariables", "exportConstants", "derivedRoles"))
            if kind in document.data
        }
        self._parts = [part for document in documents for part in _PolicyReader(document, exported).parts()]
        self.rules = [part.rule for part in self._parts]
        self._parents: dict[str, set[str]] = defaultdict(set)
        for role in (as_dict(document.data.get("rolePolicy")) for document in documents):
            self._parents[role.get("role", "")].update(_listed(role, "parentRoles"))
        self._for_kind = functools.cache(
            lambda kind: [part for part in self._parts if _glob(part.resource).fullmatch(kind)]
        )

    async def reached(self, batch: Sequence[DecisionRequest]) -> list[PolicyRule]:
        reached, doubts = [], []
        for request, result in zip(batch, await self._service.check(batch, has_meta=True), strict=True):
            if isinstance(result, CallError):
                if result.status in (400, 500):  # The comparison reports a request that fails.
                    continue
                raise SeatrialError(f"Cerbos gives no answer ({result.answer.error})")
            effect = as_dict(result.get("actions")).get(request.body["action"])
            sure, possible = self._taking_effect(request.body, result, effect)
            reached += sure
            changed = [part for part in possible if part.rule.key not in self._other_keys]
            if len({part.rule.location for part in changed}) == 1:
                doubts.append((request, effect, changed))
        if doubts:
            answers = await self._other.service.ask([request for request, _, _ in doubts])
            for (_, effect, possible), answer in zip(doubts, answers, strict=True):
                reached += possible if answer.value != effect else []
        return [part.rule for part in reached]

    @functools.cached_property
    def _other_keys(self) -> set[Hashable]:
        return {rule.key for rule in _CerbosTracer(self._other).rules}

    def _taking_effect(self, body: Json, result: Json, effect: Any) -> tuple[list[_Part], list[_Part]]:
        """Returns the parts that surely take effect, and those that may."""
        meta = as_dict(result.get("meta"))
        matched = as_dict(as_dict(meta.get("actions")).get(body["action"]))
        roles, derived = self._with_parents(body["principal"].get("roles")), _listed(meta, "effectiveDerivedRoles")
        applying = [
            part
            for part in self._for_kind(str(body["resource"].get("kind")))
            if _glob(part.action).fullmatch(body["action"])
            and any(map(_glob(part.role).fullmatch, roles))
            and (not part.derived_role or part.derived_role in derived)
            and _is_policy_of(part, body, matched)
        ]
        sure = [part for part in applying if not part.effect]
        giving = [part for part in applying if part.effect == effect and _has_decided(part, matched)]
        sure += [part for part in giving if not part.is_conditional or part.kind == "rolePolicy"]
        conditional = [part for part in giving if part not in sure]
        if self._is_marked:
            lines = {as_dict(output).get("val") for output in _listed(result, "outputs")}
            return sure + [part for part in conditional if str(part.rule.location.line) in lines], []
        # A denial needs no rule, unless another rule surely allows.
        needs_a_rule = effect == ALLOW or any(part.effect == ALLOW and not part.is_conditional for part in applying)
        if needs_a_rule and len({part.rule.location for part in giving}) == 1:
            return sure + conditional, []
        return sure, conditional

    def _with_parents(self, roles: Any) -> set[str]:
        found, pending = set(), list(map(str, roles or []))
        while pending:
            if (role := pending.pop()) not in found:
                found.add(role)
                pending += self._parents.get(role, ())
        return found


def _is_policy_of(part: _Part, body: Json, matched: Json) -> bool:
    """Tells whether Cerbos looks at the part's policy for this request."""
    if part.kind == "derivedRoles":
        return True
    subject = body["principal" if part.kind == "principalPolicy" else "resource"]
    if part.kind == "principalPolicy" and part.policy["principal"] != subject.get("id"):
        return False
    # The answer also shows a default version or scope that the server's configuration gives.
    named = re.search(r"^(?:resource|principal)\..*\.v(\w+)(?:/(.*))?$", matched.get("matchedPolicy", ""))
    version = subject.get("policyVersion") or (named[1] if named else "default")
    scope = subject.get("scope") or (named and named[2]) or ""
    return str(part.policy.get("version", version)) == version and _is_within(scope, part.policy.get("scope", ""))


def _has_decided(part: _Part, matched: Json) -> bool:
    if (part.kind == "principalPolicy") != matched.get("matchedPolicy", "").startswith("principal."):
        return False
    scope, decided_in = part.policy.get("scope", ""), matched.get("matchedScope", "")
    # These allow only what a policy above them allows too, and that one is then named.
    if part.effect == ALLOW and (part.kind == "rolePolicy" or part.policy.get("scopePermissions") == _CONSENT):
        return _is_within(scope, decided_in)
    return bool(scope == decided_in)


async def tracer(policy: RunningPolicy) -> _CerbosTracer:
    try:
        return _CerbosTracer(policy)
    except (KeyError, TypeError, AttributeError):
        raise SeatrialError("a policy is written in a way that Seatrial does not know") from None
