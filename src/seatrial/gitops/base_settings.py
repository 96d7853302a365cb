"""A pull request cannot weaken its own gate: the base's settings apply, and its changes to them are only shown."""

import os
from collections.abc import Iterator
from pathlib import Path

from seatrial.gitops.snapshot import fork_point
from seatrial.model.document import Location
from seatrial.model.errors import InputError
from seatrial.model.findings import Finding
from seatrial.model.reading import decode
from seatrial.model.rules.gitops import SETTINGS_CHANGED
from seatrial.model.settings import Settings
from seatrial.model.text import shorten
from seatrial.model.user_files import load_text
from seatrial.programs.git import open_revision

_EMPTY = Settings.model_validate({"apiVersion": "seatrial.dev/v1", "kind": "Settings"})
_MOST_CHANGES = 10


def base_settings(reference: str, file: Path, proposed: Settings | None) -> tuple[Settings | None, list[Finding]]:
    """Returns the settings that apply, and a finding if the change edits them. `proposed` is what `file` holds now."""
    top, fork = fork_point(reference)
    path = _path_in(top, file)
    if path is None:
        return proposed, []
    try:
        changes = list(_differences(_at_revision(fork, path) or _EMPTY, proposed or _EMPTY))
    except InputError:
        changes = ["replaces settings that could not be read"]
    try:
        # A branch can start at any old commit, so the settings are those of the base as it is today.
        trusted = _at_revision(reference, path)
    except InputError:
        if not changes:
            raise
        # A required check must let through the change that repairs them.
        trusted = None
    if not changes:
        return trusted, []
    rest = [f"and makes {len(changes) - _MOST_CHANGES} more changes"] if len(changes) > _MOST_CHANGES else []
    listed = "; ".join([*(shorten(change, 200) for change in changes[:_MOST_CHANGES]), *rest])
    message = f"This check used the settings of the base, and not the changed ones. The change {listed}."
    return trusted, [SETTINGS_CHANGED.finding(message, location=Location(os.path.relpath(top / path), 1))]


def _path_in(top: Path, file: Path) -> str | None:
    """Returns the path from the top of the repository. No link inside it is followed, since the change may add one."""
    whole = Path(os.path.normpath(file.absolute()))
    for folder in reversed(whole.parents):
        if folder.resolve().is_relative_to(top):
            return (folder.resolve().relative_to(top) / whole.relative_to(folder)).as_posix()
    return None


def _at_revision(revision: str, path: str) -> Settings | None:
    with open_revision(revision) as files:
        blob = files.at(path)
    if blob is None or blob.is_folder:
        return None
    name = f"git:{revision}:{path}"
    return load_text(decode(blob.content or b"", name), name, Settings)[0]


def _differences(before: Settings, after: Settings) -> Iterator[str]:
    old, new = _statements(before), _statements(after)
    yield from (f"adds {one}" for one in new if one not in old)
    yield from (f"removes {one}" for one in old if one not in new)


def _statements(settings: Settings) -> dict[str, None]:
    """Returns a phrase for each exception, and for each item of every other key."""
    found = [f"the exception {exception}" for exception in settings.exceptions or []]
    others = settings.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"exceptions"})
    for key, value in others.items():
        if isinstance(value, dict):
            found += (f"{key} {name}: {member}" for name, member in value.items())
        else:
            found += (f"{key} {item}" for item in (value if isinstance(value, list) else [value]))
    return dict.fromkeys(found)
