"""Reports the changes of a policy's source that its engine does not get to see."""

from collections.abc import Iterator

from seatrial.authz.policy_source import PolicySource
from seatrial.authz.report import finding_about
from seatrial.model.document import Json, Location
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.reading import decode, parse
from seatrial.model.rules.authz import COMPARISON_INCOMPLETE


def changed_unread(baseline: PolicySource, candidate: PolicySource) -> list[str]:
    paths = sorted(baseline.unread.keys() | candidate.unread.keys())
    return [path for path in paths if baseline.unread.get(path) != candidate.unread.get(path)]


def unread_mapping(source: PolicySource, path: str) -> Json:
    """It is empty if the file is not there, or holds what no engine would load."""
    try:
        documents = [one.data for one in parse(decode(source.unread.get(path, b""), path), path)]
    except SeatrialError:
        return {}
    return {key: value for data in documents if isinstance(data, dict) for key, value in data.items()}


def unread_finding(baseline: PolicySource, candidate: PolicySource, path: str, cause: str, fix: str) -> Finding:
    is_there = path in candidate.files or path in candidate.unread or path in candidate.git_ids
    return finding_about(
        "The source",
        COMPARISON_INCOMPLETE,
        f"This is changed, and was not compared: {cause}.",
        f"{fix}, or --ignore it if no server loads it.",
        location=Location((candidate if is_there else baseline).shown(path)),
        variant=f"unread {path}",
    )


def unread_in_git(baseline: PolicySource, candidate: PolicySource) -> Iterator[Finding]:
    sides = baseline, candidate
    for path in sorted(baseline.git_ids.keys() | candidate.git_ids.keys()):
        holding = [side for side in sides if path in side.git_ids]
        is_read = all(any(file.startswith(f"{path}/") for file in side.files) for side in holding)
        if baseline.git_ids.get(path) != candidate.git_ids.get(path) and not is_read:
            cause = "it is a git submodule, or lies in a folder such as node_modules"
            yield unread_finding(*sides, path, cause, "Compare two folders that hold its files among the policy's")
