"""Finds the changes of OPA's data that decide no request.

A trace does not show which value a rule read. So each change is taken back on the candidate, one at a time, and it is
reached if some decision then differs.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from seatrial.authz import rego
from seatrial.authz.decisions import ABSENT, DecisionRequest, exact_json
from seatrial.authz.http import CallError
from seatrial.authz.launch import changed_files
from seatrial.authz.opa_tests import ServedPolicy, bundle_flag
from seatrial.authz.policy_source import PolicySource
from seatrial.authz.report import finding_about
from seatrial.authz.unread import changed_unread, unread_finding, unread_mapping
from seatrial.model.document import Location
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.rules.authz import POLICY_RULE_UNREACHED
from seatrial.model.text import pluralize
from seatrial.sources.files import archive_files

SUFFIXES = (".json", ".yaml", ".yml")
_MOST_TRIES = 2000


class _Change(NamedTuple):
    # The document that a rule refers to. Only this is shown, since a key or a value below it may be a secret.
    document: rego.Path
    path: rego.Path
    # The candidate's value at `path`. The change is taken back if its `member` is replaced with `old`.
    new: Any
    old: Any
    member: str | int | None = None

    def taken_back(self) -> Any:
        if self.member is None:
            # No `with` can make a document undefined.
            return False if self.old is ABSENT else self.old
        if isinstance(self.member, str):
            return {key: value for key, value in self.new.items() if key != self.member}
        restored = [] if self.old is ABSENT else [self.old]
        return self.new[: self.member] + restored + self.new[self.member + 1 :]


async def unreached_data(
    baseline: ServedPolicy, candidate: ServedPolicy, requests: Sequence[DecisionRequest]
) -> list[Finding]:
    files = changed_files(baseline.launch.source, candidate.launch.source, lambda path: path.endswith(SUFFIXES))
    if not files:
        return []
    rules = {rule.path for side in (baseline, candidate) for rule in side.rules}
    changes: list[_Change] = []
    for document in _documents_read(candidate):
        old, new = [await _value(side, document) for side in (baseline, candidate)]
        changes += _changes(document, document, old, new, rules)
    findings = []
    for document, count in Counter(one.document for one in await _unreached(candidate, changes, requests)).items():
        name = ".".join(("data", *document))
        holding = (file for file in files if _starts_alike(document, tuple(file.split("/")[:-1])))
        file = max(holding, key=lambda file: file.count("/"), default=files[0])
        source = (candidate if file in candidate.launch.source.files else baseline).launch.source
        message = f"The data has {pluralize(count, 'change')} on which no request's decision depends."
        fix = "Add a test or a request for each value that is new, changed or removed."
        location = Location(source.shown(file))
        findings.append(finding_about(name, POLICY_RULE_UNREACHED, message, fix, location=location, variant=name))
    return findings


def unread_changes(baseline: ServedPolicy, candidate: ServedPolicy) -> Iterator[Finding]:
    """OPA loads hidden data and archives too. Most hidden files are other tools', and no rule refers to their keys."""
    old, new = baseline.launch.source, candidate.launch.source
    is_bundle, documents = bundle_flag(candidate.launch), _documents_read(candidate)
    for path in changed_unread(old, new):
        *folders, name = path.split("/")
        if name.endswith(".tar.gz"):
            if not is_bundle and _unpacked(old, path) != _unpacked(new, path):
                yield unread_finding(old, new, path, "OPA loads an archive in its folder", "Unpack it")
        elif name.endswith(".rego"):
            yield unread_finding(old, new, path, "it lies in a folder such as node_modules", "Move it")
        elif name.endswith(SUFFIXES) and (not is_bundle or name.startswith("data.")):
            if is_bundle and folders:  # A bundle drops the dots at the start of a path.
                folders[0] = folders[0].lstrip(".")
            before, after = unread_mapping(old, path), unread_mapping(new, path)
            keys = [
                key
                for key in before | after
                if exact_json(before.get(key, ABSENT)) != exact_json(after.get(key, ABSENT))
            ]
            # The folder alone stands for a file that holds no mapping.
            places = [(*folders, key) for key in keys] if before or after or not folders else [tuple(folders)]
            if any(_starts_alike(place, document) for place in places for document in documents):
                cause = "OPA loads a hidden file too, and a rule refers to its data"
                yield unread_finding(old, new, path, cause, "Give it a path that is not hidden")


def _unpacked(source: PolicySource, path: str) -> dict[str, bytes] | bytes | None:
    """An archive that is only packed again has other bytes."""
    try:
        return dict(archive_files(source.unread[path])) if path in source.unread else None
    except (SeatrialError, OSError):
        return source.unread[path]


def _documents_read(policy: ServedPolicy) -> list[rego.Path]:
    """Returns what the policy refers to below `data`, other than its rules. None of these lies within another."""
    rules = {rule.path for rule in policy.rules}
    read = {path[1:] for rule in policy.rules if not rule.is_test for path in rule.references() if path[0] == "data"}
    return sorted(
        path for path in read if path not in rules and not _is_below(path, rules) and not _is_below(path, read)
    )


def _is_below(path: rego.Path, others: set[rego.Path]) -> bool:
    return any(path[:end] in others for end in range(len(path)))


def _starts_alike(one: rego.Path, other: rego.Path) -> bool:
    return one[: len(other)] == other[: len(one)]


def _reference(path: rego.Path) -> str:
    return "data" + "".join(f"[{json.dumps(step)}]" for step in path)


async def _value(policy: ServedPolicy, path: rego.Path) -> Any:
    try:
        found = (await policy.client.post("/v1/query", {"query": f"x = {_reference(path)}"})).get("result")
    except CallError:
        # It then counts as changed, since the two sides' names differ.
        return str(policy.launch.folder)
    return found[0]["x"] if found else ABSENT


def _changes(document: rego.Path, path: rego.Path, old: Any, new: Any, rules: set[rego.Path]) -> Iterator[_Change]:
    if path in rules or exact_json(old) == exact_json(new):
        return
    holds_rules = any(rule[: len(path)] == path for rule in rules)
    if holds_rules or (isinstance(old, dict) and isinstance(new, dict)):
        old, new = (side if isinstance(side, dict) else {} for side in (old, new))
        for key in sorted(old.keys() | new.keys()):
            if key in old or holds_rules:
                yield from _changes(document, (*path, key), old.get(key, ABSENT), new.get(key, ABSENT), rules)
            else:
                yield _Change(document, path, new, ABSENT, key)
    elif isinstance(old, list) and isinstance(new, list):
        before, after = set(map(exact_json, old)), set(map(exact_json, new))
        added = [index for index, member in enumerate(new) if exact_json(member) not in before]
        removed = [member for member in old if exact_json(member) not in after]
        yield from (_Change(document, path, new, ABSENT, index) for index in added)
        # An object that goes while another comes is taken for one that was edited.
        if len(removed) > len(added) or not all(isinstance(member, dict) for member in removed):
            yield from (_Change(document, path, new, member, len(new)) for member in removed)
    else:
        yield _Change(document, path, new, old)


async def _unreached(
    policy: ServedPolicy, changes: list[_Change], requests: Sequence[DecisionRequest]
) -> list[_Change]:
    waiting, tries = dict(enumerate(changes)), _MOST_TRIES
    for request in requests:
        if not (waiting and tries):
            break
        (answer,) = await policy.client.ask([request])
        for number, change in list(itertools.islice(waiting.items(), tries)):
            # What the request replaces itself comes last, and so stays in force.
            mocks = {_reference(change.path): change.taken_back()} | request.body.get("with", {})
            (other,) = await policy.client.ask([request._replace(body=request.body | {"with": mocks})])
            tries -= 1
            if not (answer.error or other.error) and answer.text != other.text:
                del waiting[number]
    return list(waiting.values())
