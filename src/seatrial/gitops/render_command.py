"""Runs the user's own renderer, `--render COMMAND`, on a copy of each side of a change."""

from collections.abc import Iterator
from pathlib import Path

from seatrial.gitops.deployable import UNKNOWN_ORIGIN, Deployable, RenderResult, file_ids, fingerprint
from seatrial.gitops.lookup import Repository
from seatrial.gitops.snapshot import Snapshot, StagingFolder, join
from seatrial.model.crd import CrdDelivery
from seatrial.model.document import Document, Location
from seatrial.model.errors import SeatrialError
from seatrial.model.reading import decode, parse
from seatrial.programs.untrusted import ProgramError, can_confine, run_untrusted, script_access, script_environment

_NAME = "The output of --render"
_REMEDY = (
    "Make the command print the manifests. It runs at the top of a copy of the tracked files, with no .git, no login, "
    "and only the variables that seatrial.yaml gives."
)


def rendered_by_command(repository: Repository) -> Iterator[tuple[str, Deployable]]:
    command, snapshot = repository.options.render_command, repository.snapshot
    if not command:
        return
    script = next((path for word in command.split() if (path := join(".", word)) in snapshot.files), "")
    inputs = fingerprint(command, file_ids(snapshot, snapshot.files))
    deployable = Deployable(
        _NAME,
        Location(script, 1 if script else None),
        inputs,
        lambda _: _render(repository),
        frozenset(snapshot.files),
        syncs_repository=True,
        remedy=_REMEDY,
    )
    yield script, deployable


def _render(repository: Repository) -> RenderResult:
    command = repository.options.render_command
    with StagingFolder() as staging:
        top, home = _copy(repository.snapshot, staging), staging.root / "home"
        home.mkdir()
        env = script_environment(home) | dict(repository.options.variables)
        access = script_access(staging.root) if can_confine() else None
        try:
            printed = run_untrusted(["/bin/sh", "-c", command], top, env, access)
        except ProgramError as error:
            said = " ".join(error.stderr.strip().splitlines()[-3:])
            raise SeatrialError(f"{error}: {said}" if said else str(error)) from None
    documents = [one for one in parse(decode(printed, "its output"), "its output") if one.is_manifest]
    if not documents:
        raise SeatrialError("it printed no manifest")
    return RenderResult([(Document(one.data, UNKNOWN_ORIGIN), CrdDelivery.UNKNOWN) for one in documents])


def _copy(snapshot: Snapshot, staging: StagingFolder) -> Path:
    """Any file may be a script, and a snapshot does not know the mode of one that was edited."""
    top = staging.root / "repository"
    top.mkdir()
    for path in snapshot.files:
        staging.write(f"repository/{path}", snapshot.read(path))
        (top / path).chmod(0o700)
    return top
