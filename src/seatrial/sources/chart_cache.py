"""Keeps downloaded charts under their SHA-256, in a folder that CI can save and restore.

A pull request may have written to that folder. So it says nothing about names or versions: the caller brings the digest
from the chart's repository, and a file counts only if it has that digest. A chart is kept for the address
that it came from, so that one repository's index cannot claim a private chart of another.
"""

import contextlib
import hashlib
import os
import re
import tempfile
import time
from pathlib import Path

from seatrial.model import limits
from seatrial.programs.conda import cache_folder

_KEPT_SECONDS = 30 * 24 * 3600


def read(address: str, digest: str) -> bytes | None:
    """`digest` is in hex."""
    if not re.fullmatch("[0-9a-f]{64}", digest):
        return None
    file = _file(address, digest)
    try:
        content = file.read_bytes() if file.is_file() and file.stat().st_size <= limits.FILE_BYTES else None
    except OSError:
        return None
    if content is None or hashlib.sha256(content).hexdigest() != digest:
        return None
    with contextlib.suppress(OSError):
        file.touch()
    return content


def keep(address: str, content: bytes) -> None:
    """Also removes the charts that no run has used for a month. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=_folder(), suffix=".tgz", delete=False) as partial:
            partial.write(content)
        Path(partial.name).replace(_file(address, hashlib.sha256(content).hexdigest()))
        for file in _folder().glob("*.tgz"):
            if file.lstat().st_mtime < time.time() - _KEPT_SECONDS:
                file.unlink()


def _file(address: str, digest: str) -> Path:
    return _folder() / f"{hashlib.sha256(os.fsencode(address)).hexdigest()[:16]}-{digest}.tgz"


def _folder() -> Path:
    return cache_folder() / "charts"
