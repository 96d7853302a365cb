"""Replaces a file in one step: killed at any moment, it holds the old bytes or the new."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from seatrial.convert.tree import UneditableError


def replace_file(path: Path, before: bytes, after: bytes) -> None:
    """Writes through a link, and keeps the mode and, where it may, the owner."""
    path = path.resolve()
    try:
        status = path.stat()
        if not status.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
            raise UneditableError("The file is read-only", "Make it writable, and run convert again.")
        descriptor, name = tempfile.mkstemp(prefix=".seatrial-", suffix=".tmp", dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as stream:
                stream.write(after)
                stream.flush()
                with contextlib.suppress(PermissionError):
                    os.fchown(descriptor, status.st_uid, status.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
                os.fsync(descriptor)
            if path.read_bytes() != before:
                raise UneditableError("The file changed while it was being converted", "Run convert again.")
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        raise UneditableError(
            f"The file cannot be written: {error.strerror}", "Remove the cause, and run convert again."
        ) from None
