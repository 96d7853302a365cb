"""Gives each changed file its status. One that nothing renders may still install CRDs, by some other tool."""

import posixpath
import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from seatrial.gitops.comparison import Comparison
from seatrial.gitops.desired_state import DesiredState
from seatrial.gitops.snapshot import Snapshot, join
from seatrial.model.change_summary import ChangedFile, FileStatus, VersionChange
from seatrial.model.crd import KIND
from seatrial.model.errors import SeatrialError
from seatrial.sources.files import CHART, KUSTOMIZATIONS

NOT_DEPLOYED = "nothing deploys it"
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
_IS_MANIFEST = r"""(?ms)^["']?apiVersion["']?:.*^["']?kind["']?:|^kind:.*^apiVersion:|\A\s*\{.*"apiVersion":"""


def file_statuses(comparison: Comparison, checked: Collection[VersionChange]) -> Iterator[tuple[ChangedFile, int]]:
    """Yields each with the line to look at. `checked` are the upgrades whose CRDs were all compared."""
    sides = comparison.before, comparison.after
    old, new = (side.repository.snapshot for side in sides)
    explained, ignored = _explained(sides[0]) | _explained(sides[1]), comparison.after.repository.ignored
    for path in changed_paths(old, new):
        status, reason, line = FileStatus.IRRELEVANT, "it holds no manifest", 1
        is_opaque = path in old.opaque or path in new.opaque
        if path in explained and not is_opaque:
            status, reason = FileStatus.CHECKED, ""
        elif ignored.match(path):
            status, reason = FileStatus.IGNORED, "the setting `ignore` names it"
        elif is_opaque:
            status, reason = FileStatus.UNVERIFIED, "it is a submodule, or a link that leads out of the repository"
        elif _IS_PROSE(path) or _IS_TOOLING(path):
            reason = "it is prose, or the settings of a tool"
        elif any(_is_undeployed(side, path) for side in sides):
            reason = NOT_DEPLOYED
        elif (suspect := _suspect_line(old, new, path)) and only_repeats(old, new, path, checked):
            status, reason = FileStatus.CHECKED, ""
        elif suspect:
            status, line = FileStatus.UNVERIFIED, suspect
            reason = "it may install CRDs, and nothing that Seatrial renders reads it"
        yield ChangedFile(path, status, reason), line


def _is_undeployed(state: DesiredState, path: str) -> bool:
    """It is a manifest, or part of a chart or an overlay, which the repository's deployers do not reach."""
    if not state.has_deployers or path in state.readers or "helmfile" in path:
        return False
    files = state.repository.snapshot.files
    is_in_chart = any(join(str(folder), CHART) in files for folder in PurePosixPath(path).parents[:-1])
    return is_in_chart or posixpath.basename(path) in KUSTOMIZATIONS or path in state.index.matching(_IS_MANIFEST)


def changed_paths(before: Snapshot, after: Snapshot) -> list[str]:
    old, new = ({path: (one.id, one.mode) for path, one in side.entries.items()} for side in (before, after))
    return sorted(path for path in old.keys() | new.keys() if old.get(path) != new.get(path))


def changed_lines(before: Snapshot, after: Snapshot, path: str) -> list[tuple[int, str]]:
    """Returns the new lines with their numbers, then the lines that are gone, as line 1."""
    old, new = _lines(before, path), _lines(after, path)
    known, kept = set(old), set(new)
    added = [(number, line) for number, line in enumerate(new, 1) if line not in known]
    return added + [(1, line) for line in old if line not in kept]


def only_repeats(old: Snapshot, new: Snapshot, path: str, checked: Collection[VersionChange]) -> bool:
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
    for node in state.nodes.values():
        files = {name for path in node.deployable.files if path in entries for name in (path, entries[path].path)}
        rendering = node.rendering
        if not rendering.failure and rendering.summary.skipped:
            parts = rendering.summary.unrendered
            whole = {one.origin.start.file for one in node.documents} | {one.location.file for one in parts}
            files &= whole - {one.location.file for one in parts if KIND in one.kinds or "template" in one.what}
        explained |= files | {document.origin.start.file for document in node.read}
    return {file for file in explained if file}


def _lines(snapshot: Snapshot, path: str) -> list[str]:
    return snapshot.read(path).decode(errors="replace").splitlines() if path in snapshot.files else []
