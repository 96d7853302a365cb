"""Compares what a repository deploys before and after a change."""

import contextlib
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from seatrial.bumps.leftovers import changed_lines, changed_paths, leftovers
from seatrial.bumps.lookup import Key, Repository
from seatrial.bumps.pairing import Pair, pairs
from seatrial.bumps.remotes import Remotes, repository_name
from seatrial.bumps.snapshot import committed, fork_point, work_tree
from seatrial.bumps.survey import Survey
from seatrial.bumps.units import Unit, fingerprint
from seatrial.model.addresses import without_credentials
from seatrial.model.crd import Crd, served_types
from seatrial.model.document import Document, Json, Location, Origin
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.progress import Progress
from seatrial.model.release import Scan
from seatrial.model.rules.bumps import UNCHECKED
from seatrial.model.rules.objects import UNRENDERED
from seatrial.model.text import listing, shorten
from seatrial.programs.run import run

_WORKERS = 6


@dataclass
class Change:
    """Its locations start at `top`."""

    top: Path
    commit: str
    files: int = 0
    pairs: list[Pair] = field(default_factory=list)
    # As in the JSON of the report.
    bumps: list[Json] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    # Of the API groups whose CRDs changed, as they are after the change.
    objects: list[Document] = field(default_factory=list)
    scan: Scan = field(default_factory=Scan)


def find_change(reference: str, kube_version: str | None, needs_objects: bool, progress: Progress) -> Change:
    top, commit = fork_point(reference)
    addresses = run("git", "remote", "--verbose", doing="list the remotes").decode(errors="replace").split()
    names = frozenset(filter(None, map(repository_name, addresses)))
    with contextlib.ExitStack() as stack:
        remotes = Remotes(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="seatrial-remote-"))), stack)
        old = stack.enter_context(committed(top, commit))
        new = work_tree(top, commit, old)
        change = Change(top, commit, len(changed_paths(old, new)))
        if change.files:
            workers = ThreadPoolExecutor(_WORKERS)
            stack.callback(workers.shutdown, cancel_futures=True)
            progress.stage("Rendering the repository, before and after", unit="sources")
            sides = [Survey(Repository(one, remotes, names, kube_version), workers, progress) for one in (old, new)]
            _Comparison(change, *sides).run(needs_objects)
    return change


class _Comparison:
    def __init__(self, change: Change, before: Survey, after: Survey) -> None:
        self._change, self._before, self._after = change, before, after
        self._snapshots = before.repository.snapshot, after.repository.snapshot
        self._paths = set(changed_paths(*self._snapshots))

    def run(self, needs_objects: bool) -> None:
        sides, change = (self._before, self._after), self._change
        for side in sides:
            side.extend(lambda _, unit: not unit.is_remote)
        while sum(side.extend(lambda key, unit: not unit.is_remote or self._has_changed(key)) for side in sides):
            pass
        if pairs(*sides):
            # What did not change can hold objects, or the CRD that a new installer overwrites.
            for side in sides:
                side.extend(lambda *_: True)
        found = [self._placed(pair) for pair in pairs(*sides)]
        change.pairs = [pair for pair in found if pair.is_change]
        changed = [key for key in self._after.deployed | self._before.deployed if self._has_changed(key)]
        change.bumps = list({str(bump): bump for key in changed if (bump := self._bump(key))}.values())
        change.warnings = [finding for key in changed for finding in self._warnings(key)]
        change.warnings += self._other_warnings(found)
        if change.pairs and needs_objects:
            self._gather_objects()

    def _units(self, key: Key) -> tuple[Unit | None, Unit | None]:
        old, new = self._before.deployed.get(key), self._after.deployed.get(key)
        return (old.unit if old else None), (new.unit if new else None)

    def _has_changed(self, key: Key) -> bool:
        old, new = self._units(key)
        return not (old and new and old.fingerprint == new.fingerprint)

    def _where(self, key: Key) -> Location:
        """The line that was edited to set the version. A patch or a variable can put it far from the declaration."""
        old, new = self._units(key)
        unit = new or old
        assert unit
        if old and new and (versions := set(new.version.split(", ")) - {"", *old.version.split(", ")}):
            near = [self._after.deployed[key[:depth]].unit.files for depth in range(len(key), 0, -1)]
            for path in (
                path for files in ([unit.where.file or ""], *near) for path in sorted(self._paths & set(files))
            ):
                with contextlib.suppress(SeatrialError):
                    for number, line in changed_lines(*self._snapshots, path):
                        if any(version in line for version in versions):
                            return Location(path, number)
        return unit.where

    def _placed(self, pair: Pair) -> Pair:
        """A CRD that was downloaded has no lines of its own."""
        unit = self._units(pair.key)[1]

        def placed(crd: Crd | None) -> Crd | None:
            is_fetched = crd and not crd.origin.text and unit
            return replace(crd, origin=Origin(self._where(pair.key))) if crd and is_fetched else crd

        return replace(pair, old=placed(pair.old), new=placed(pair.new))

    def _bump(self, key: Key) -> Json | None:
        (old, new), crds = self._units(key), sorted({pair.name for pair in self._change.pairs if pair.key == key})
        if not (crds or (old and new and old.version != new.version)):
            return None
        versions = {side: unit.version for side, unit in (("from", old), ("to", new)) if unit and unit.version}
        is_whole = not any(self._warnings(key))
        return {"name": key[-1], **versions, "location": self._where(key), "crds": crds, "complete": is_whole}

    def _warnings(self, key: Key) -> Iterator[Finding]:
        old, new = self._units(key)
        causes = list(new.doubts if new else ())
        for side, when in ((self._after, "after"), (self._before, "before")):
            rendering = key in side.deployed and side.deployed[key].rendering
            if rendering and rendering.failure and not self._has_only_moved(key):
                causes.append(f"it could not be rendered as it is {when} the change: {rendering.failure}")
                break
        if old and new and old.version != new.version and old.is_floating:
            causes.append(
                f"{old.version or 'an empty version'} does not say what is installed, so the newest was taken"
            )
        if old and new and old.follows and new.follows and old.follows != new.follows:
            causes.append("it follows another branch or repository now, which was not fetched")
        for number, cause in enumerate(causes):
            yield _unchecked(key[-1], cause, self._where(key), str(number))

    def _has_only_moved(self, key: Key) -> bool:
        """As when a folder is renamed: the same thing under the same name, reached another way."""
        old, new = self._units(key)
        unit = None if old and new else old or new
        return unit is not None and (key[-1], unit.fingerprint) in self._moved

    @cached_property
    def _moved(self) -> set[tuple[str, str]]:
        old, new = self._before.deployed, self._after.deployed
        gone = {(key[-1], old[key].unit.fingerprint) for key in old.keys() - new.keys()}
        return gone & {(key[-1], new[key].unit.fingerprint) for key in new.keys() - old.keys()}

    def _other_warnings(self, found: list[Pair]) -> Iterator[Finding]:
        for key, doubt in dict.fromkeys((pair.key, pair.doubt) for pair in found if pair.doubt):
            names = listing(pair.name for pair in found if (pair.key, pair.doubt) == (key, doubt))
            yield _unchecked(key[-1], f"a tool that prunes may delete {names}: {doubt}", self._where(key), "pruned")
        unused = dict(self._before.unused_sources())
        for key, unit in self._after.unused_sources():
            if key in unused and unused[key].fingerprint != unit.fingerprint:
                yield _unchecked(unit.name, unit.render(()).failure, unit.where)
        for where, cause in leftovers(self._before, self._after):
            yield _unchecked("This file", cause, where)

    def _gather_objects(self) -> None:
        """Charts render by what the cluster serves: the old CRDs, unless they are applied with the new ones."""
        change, after = self._change, self._after
        old, new = [pair.old for pair in change.pairs if pair.old], [pair.new for pair in change.pairs if pair.new]
        groups, seen = {crd.group for crd in old + new}, set()
        wanted = {key: served_types(new if self._has_changed(key) else old) for key in after.deployed}
        for key, rendering in after.render_again(wanted):
            change.scan.passed_over += rendering.scan.passed_over
            change.scan.unrendered += rendering.scan.unrendered
            if rendering.failure and not any(self._warnings(key) if self._has_changed(key) else ()):
                cause = f"{key[-1]} could not be rendered, so objects in it may have been missed: {rendering.failure}"
                fix = "Make it render here, or name all of your objects with --resources."
                change.warnings.append(
                    UNRENDERED.finding(_said(cause), fix=fix, location=self._where(key), variant=key[-1])
                )
            for document, _ in rendering.documents:
                if document.data["apiVersion"].partition("/")[0] not in groups:
                    change.scan.passed_over["otherKinds"] += 1
                elif (identity := fingerprint(document.data, document.origin.start)) not in seen:
                    seen.add(identity)
                    change.objects.append(document)


def _unchecked(name: str, cause: str, where: Location, variant: str = "") -> Finding:
    return UNCHECKED.finding(_said(f"{name} changed, and {cause}"), location=where, variant=f"{name} {variant}")


def _said(message: str) -> str:
    return shorten(" ".join(without_credentials(message).split()), 700).rstrip(".") + "."
