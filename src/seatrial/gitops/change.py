"""Compares what a repository deploys before and after a change.

A changed file that no deployable explains is reported too, since it may install CRDs by some other tool.
"""

import contextlib
import posixpath
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from seatrial.gitops.crd_pairs import CrdPair, pair_crds
from seatrial.gitops.deployable import Deployable, each_of, sentence, version_changes
from seatrial.gitops.desired_state import DesiredState
from seatrial.gitops.lookup import Key, Repository
from seatrial.gitops.objects import RepositoryObjects, gather_objects, has_edits
from seatrial.gitops.remotes import Remotes, repository_name
from seatrial.gitops.snapshot import Snapshot, committed, fork_point, work_tree
from seatrial.model.change_summary import Bump, VersionChange
from seatrial.model.crd import KIND, Crd
from seatrial.model.document import Location, Origin
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.ledger import Ledger
from seatrial.model.progress import Progress
from seatrial.model.rules.gitops import UNCHECKED
from seatrial.model.source import SourceOptions
from seatrial.model.text import join_names
from seatrial.programs.run import run

_IS_PROSE = re.compile(r".*\.(md|rst|txt|adoc|html|svg|png|jpe?g|gif|pdf)", re.IGNORECASE).fullmatch
_IS_CONFIGURATION = re.compile(
    r".*\.(ya?ml|json|tf|tfvars|hcl|jsonnet|libsonnet|cue|k|nix|pkl|env|gotmpl|tm?pl|j2|jinja2?|template)|Kptfile"
    r"|(helmfile|vendir)\.lock.*",
    re.IGNORECASE,
).fullmatch
# These are the settings of editors, bots, CI and other languages' packages.
_IS_TOOLING = re.compile(
    r"(.*/)?(\.(github|gitlab|vscode|devcontainer|mise|renovate|circleci)/.*|\.(?!argocd|env)[^/]*"
    r"|(package(-lock)?|renovate|tsconfig|composer)\.json|(pnpm-lock|mkdocs|seatrial|(docker-)?compose)\.ya?ml)"
).fullmatch
_MAY_BUMP = re.compile(r"crd|chart|version|revision|\bref\b|[0-9]\.[0-9]+\.[0-9]|[0-9a-f]{40}", re.IGNORECASE).search
_INSTALLS = re.compile(r"\bhelm +(upgrade|install|template)\b|\bkubectl\b.* (apply|create|replace)\b").search
_WORKERS = 6
# This part of the ledger holds each chart, overlay or file that changed, and whose CRDs are to be compared.
CHANGES = "changes"


@dataclass
class RepositoryChange:
    """Its locations start at `top`."""

    top: Path
    commit: str
    files: int = 0
    pairs: list[CrdPair] = field(default_factory=list)
    bumps: list[Bump] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    objects: RepositoryObjects = field(default_factory=RepositoryObjects)


def find_change(reference: str, reading: SourceOptions, progress: Progress) -> RepositoryChange:
    top, commit = fork_point(reference)
    addresses = run("git", "remote", "--verbose", doing="list the remotes").decode(errors="replace").split()
    names = frozenset(filter(None, map(repository_name, addresses)))
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="seatrial-remote-")))
        remotes = Remotes(scratch, stack, reading.mirrors)
        old = stack.enter_context(committed(top, commit))
        new = work_tree(top, commit, old)
        change = RepositoryChange(top, commit, len(changed_paths(old, new)))
        if change.files:
            workers = ThreadPoolExecutor(_WORKERS)
            stack.callback(workers.shutdown, cancel_futures=True)
            progress.stage("Rendering the repository, before and after", unit="sources")
            sides = [DesiredState(Repository(one, remotes, names, reading), workers, progress) for one in (old, new)]
            _Comparison(change, *sides).run()
    return change


class _Comparison:
    def __init__(self, change: RepositoryChange, before: DesiredState, after: DesiredState) -> None:
        self._change, self._before, self._after = change, before, after
        self._snapshots = before.repository.snapshot, after.repository.snapshot
        self._paths = set(changed_paths(*self._snapshots))

    def run(self) -> None:
        sides, change = (self._before, self._after), self._change
        for side in sides:
            side.extend(lambda _, deployable: not deployable.is_remote)
        # What one side renders can show that more has changed on the other, so both go on until neither finds any.
        while sum(side.extend(lambda key, one: not one.is_remote or self._has_changed(key)) for side in sides):
            pass
        # What did not change can hold objects, the CRD of an edited one, or a CRD that a new installer overwrites.
        if pair_crds(*sides) or has_edits(*sides, self._changed()):
            for side in sides:
                side.extend(lambda *_: True)
        found, changed = [self._with_origins(pair) for pair in pair_crds(*sides)], self._changed()
        change.pairs = [pair for pair in found if pair.is_change]
        self._record(changed)
        change.bumps = list(dict.fromkeys(bump for key in changed if (bump := self._bump(key))))
        for finding in self._other_warnings(found):
            change.ledger.open(CHANGES, finding.id, finding)
        change.objects = gather_objects(*sides, changed, change.pairs, change.ledger)

    def _record(self, changed: Iterable[Key]) -> None:
        """Releases that share a chart share its failure, which is then said once."""
        alike: dict[tuple[str, Location], list[Key]] = defaultdict(list)
        for key in changed:
            alike["; and ".join(self._unchecked_causes(key)), self._location(key)].append(key)
        for (cause, where), keys in alike.items():
            finding = _unchecked(each_of(key[-1] for key in keys), cause or "it was not compared", where, "0")
            for key in keys:
                self._change.ledger.open(CHANGES, key, finding)
                if not cause:
                    self._change.ledger.close(CHANGES, key)

    def _changed(self) -> dict[Key, None]:
        """Returns the keys as an ordered set."""
        return dict.fromkeys(filter(self._has_changed, self._after.deployables | self._before.deployables))

    def _deployables(self, key: Key) -> tuple[Deployable | None, Deployable | None]:
        return self._before.deployables.get(key), self._after.deployables.get(key)

    def _has_changed(self, key: Key) -> bool:
        old, new = self._deployables(key)
        return not (old and new and old.fingerprint == new.fingerprint)

    def _location(self, key: Key) -> Location:
        """Finds the line that was edited to set the version. A patch can put it far from the declaration."""
        old, new = self._deployables(key)
        deployable = new or old
        assert deployable
        if old and new and (versions := set(new.version.split(", ")) - {"", *old.version.split(", ")}):
            nearest_first = sorted(self._paths & {deployable.where.file or ""})
            for depth in range(len(key), 0, -1):
                nearest_first += sorted(self._paths & self._after.deployables[key[:depth]].files)
            for path in nearest_first:
                with contextlib.suppress(SeatrialError):
                    for number, line in changed_lines(*self._snapshots, path):
                        if any(version in line for version in versions):
                            return Location(path, number)
        return deployable.where

    def _with_origins(self, pair: CrdPair) -> CrdPair:
        """A CRD that was downloaded has no lines of its own."""
        deployable = self._deployables(pair.key)[1]

        def with_origin(crd: Crd | None) -> Crd | None:
            is_fetched = crd and not crd.origin.text and deployable
            return replace(crd, origin=Origin(self._location(pair.key))) if crd and is_fetched else crd

        return replace(pair, old=with_origin(pair.old), new=with_origin(pair.new))

    def _bump(self, key: Key) -> Bump | None:
        (old, new), crds = self._deployables(key), sorted({pair.name for pair in self._change.pairs if pair.key == key})
        if not (crds or (old and new and old.version != new.version)):
            return None
        return Bump(
            key[-1],
            old.version if old else "",
            new.version if new else "",
            self._location(key),
            tuple(crds),
            is_complete=not self._change.ledger.is_open(CHANGES, key),
            versions=tuple(version_changes(old, new) if old and new else ()),
        )

    def _unchecked_causes(self, key: Key) -> Iterator[str]:
        """Yields each reason why its CRDs could not be compared in full."""
        old, new = self._deployables(key)
        if self._has_only_moved(key):
            return
        for side, when in ((self._after, "after"), (self._before, "before")):
            if failure := side.rendering(key).failure:
                yield f"it could not be rendered as it is {when} the change: {failure}"
                return
        if new and self._has_optional_crds(key):
            # One value at a named place, as a password is, bears on CRDs only if that place does.
            yield from (one.cause for one in new.missing_values if not one.target or "crd" in one.target.lower())
        if new and KIND in new.patched_kinds:
            yield "its postRenderers, which change CRDs, were not applied"
        if old and new and old.version != new.version and old.is_floating and self._may_have_crds(key):
            yield f"{old.version or 'an empty version'} does not say what is installed, so the newest was taken"
        if old and new and old.follows and new.follows and old.follows != new.follows:
            yield "it follows another branch or repository now, which was not fetched"

    def _has_optional_crds(self, key: Key) -> bool:
        charts = (side.rendering(key).chart for side in (self._before, self._after))
        return any(chart and chart.has_optional_crds for chart in charts)

    def _may_have_crds(self, key: Key) -> bool:
        """An application's chart with no CRD in either version is taken to have had none in between."""
        if self._has_optional_crds(key):
            return True
        return any(side.crds.get(key) or not side.rendering(key).chart for side in (self._before, self._after))

    def _checked_versions(self) -> Iterator[VersionChange]:
        """Yields those that are known to be checked for any other installer too, whose values may switch CRDs on."""
        for key in self._changed():
            old, new = self._deployables(key)
            shows_crds = self._after.crds.get(key) or not self._has_optional_crds(key)
            if old and new and shows_crds and not self._change.ledger.is_open(CHANGES, key):
                yield from version_changes(old, new)

    def _has_only_moved(self, key: Key) -> bool:
        """The same thing under the same name is reached another way, as when a folder is renamed."""
        old, new = self._deployables(key)
        deployable = None if old and new else old or new
        return deployable is not None and (key[-1], deployable.fingerprint) in self._moved

    @cached_property
    def _moved(self) -> set[tuple[str, str]]:
        old, new = self._before.deployables, self._after.deployables
        gone = {(key[-1], old[key].fingerprint) for key in old.keys() - new.keys()}
        return gone & {(key[-1], new[key].fingerprint) for key in new.keys() - old.keys()}

    def _other_warnings(self, found: list[CrdPair]) -> Iterator[Finding]:
        for key, prune_risk in dict.fromkeys((pair.key, pair.prune_risk) for pair in found if pair.prune_risk):
            names = join_names(pair.name for pair in found if (pair.key, pair.prune_risk) == (key, prune_risk))
            cause = f"a tool that prunes may delete {names}: {prune_risk}"
            yield _unchecked(key[-1], cause, self._location(key), "pruned")
        unused = dict(self._before.unused_sources())
        for key, deployable in self._after.unused_sources():
            if key in unused and unused[key].fingerprint != deployable.fingerprint:
                yield _unchecked(deployable.name, deployable.render(()).failure, deployable.where)
        for where, cause in unread_files(self._before, self._after, set(self._checked_versions())):
            yield _unchecked("This file", cause, where)


def _unchecked(name: str, cause: str, where: Location, variant: str = "") -> Finding:
    return UNCHECKED.finding(sentence(f"{name} changed, and {cause}"), location=where, variant=f"{name} {variant}")


def unread_files(
    before: DesiredState, after: DesiredState, checked: Collection[VersionChange]
) -> Iterator[tuple[Location, str]]:
    """`checked` are the upgrades whose CRDs were all compared."""
    old, new = before.repository.snapshot, after.repository.snapshot
    explained = _explained(before) | _explained(after)
    for path in changed_paths(old, new):
        if path in old.opaque or path in new.opaque:
            yield Location(path, 1), "it is a submodule, or a link that leads out of the repository"
        elif path in explained or _IS_PROSE(path) or _IS_TOOLING(path):
            continue
        elif (line := _suspect_line(old, new, path)) and not _only_repeats(old, new, path, checked):
            yield Location(path, line), "it may install CRDs, and nothing that Seatrial renders reads it"


def changed_paths(before: Snapshot, after: Snapshot) -> list[str]:
    old, new = ({path: (one.id, one.mode) for path, one in side.entries.items()} for side in (before, after))
    return sorted(path for path in old.keys() | new.keys() if old.get(path) != new.get(path))


def changed_lines(before: Snapshot, after: Snapshot, path: str) -> list[tuple[int, str]]:
    """Returns the new lines with their numbers, then the lines that are gone, as line 1."""
    old, new = _lines(before, path), _lines(after, path)
    known, kept = set(old), set(new)
    added = [(number, line) for number, line in enumerate(new, 1) if line not in known]
    return added + [(1, line) for line in old if line not in kept]


def _only_repeats(old: Snapshot, new: Snapshot, path: str, checked: Collection[VersionChange]) -> bool:
    """The edit repeats a checked upgrade, as when a bot also bumps the chart in a script that sets up clusters."""
    try:
        before, after = _lines(old, path), _lines(new, path)
    except SeatrialError:
        return False
    if len(before) != len(after) or before == after:
        return False
    return all(
        any(
            was.replace(one.old, one.new) == line and one.name in "\n".join(after[max(index - 2, 0) : index + 2])
            for one in checked
        )
        for index, (was, line) in enumerate(zip(before, after, strict=True))
        if was != line
    )


def _suspect_line(old: Snapshot, new: Snapshot, path: str) -> int | None:
    try:
        lines, whole = changed_lines(old, new, path), "\n".join(_lines(old, path) + _lines(new, path))
    except SeatrialError:
        return 1
    if path.endswith((".tgz", ".tar.gz")) or "helmfile" in path:
        return lines[0][0] if lines else 1
    is_configuration = _IS_CONFIGURATION(posixpath.basename(path))
    if is_configuration and (KIND in whole or "\0" in whole or "git-lfs" in whole):
        return lines[0][0] if lines else 1
    is_suspect = is_configuration or _INSTALLS(whole)
    return next((number for number, line in lines if is_suspect and _MAY_BUMP(line)), None)


def _explained(state: DesiredState) -> set[str]:
    """A file that was only read as it is written is explained if it held objects, and no template."""
    explained: set[str | None] = set()
    entries = state.repository.snapshot.files
    for key, deployable in state.deployables.items():
        files = {entries[path].path for path in deployable.files if path in entries}
        rendering = state.rendering(key)
        if not rendering.failure and rendering.summary.skipped:
            parts = rendering.summary.unrendered
            whole = {one.origin.start.file for one, _ in rendering.documents} | {one.location.file for one in parts}
            files &= whole - {one.location.file for one in parts if KIND in one.kinds or "template" in one.what}
        explained |= files
    return {file for file in explained if file}


def _lines(snapshot: Snapshot, path: str) -> list[str]:
    return snapshot.read(path).decode(errors="replace").splitlines() if path in snapshot.files else []
