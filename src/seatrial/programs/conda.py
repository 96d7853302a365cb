"""Takes single static programs out of conda-forge's packages, into the user's cache."""

import asyncio
import contextlib
import fcntl
import hashlib
import itertools
import os
import shutil
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from seatrial.model.addresses import without_credentials
from seatrial.model.errors import SeatrialError
from seatrial.model.progress import Progress

if TYPE_CHECKING:
    from rattler import RepoDataRecord


class DownloadError(SeatrialError):
    """The channel cannot be reached, or lacks the package."""

    def __init__(self, message: str) -> None:
        super().__init__(without_credentials(message))


def _channel() -> str:
    return os.environ.get("SEATRIAL_CHANNEL") or "conda-forge"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seatrial"


def cached_versions(package: str) -> dict[str, Path]:
    """Returns the folder of programs for each version in the cache. A folder appears only once it is whole."""
    return {folder.name: folder for folder in (cache_folder() / package).glob("[0-9]*")}


async def published_versions(package: str) -> dict[str, "RepoDataRecord"]:
    """Returns the newest build of each version for this platform, oldest version first."""
    # It takes a tenth of a second to import, and only a first run needs it.
    import rattler

    try:
        gateway = rattler.Gateway(cache_dir=cache_folder() / "index")
        found = await gateway.query([_channel()], [rattler.Subdir.current()], [package], recursive=False)
    except Exception as error:  # rattler's errors share no base class
        raise DownloadError(f"could not look up {package} on {_channel()}: {error}") from None
    records = sorted((record for group in found for record in group), key=lambda r: (r.version, r.build_number))
    if not records:
        raise DownloadError(f"{_channel()} has no {package} for {rattler.Subdir.current()}")
    return {str(record.version): record for record in records}


async def find_program(program: str, package: str, progress: Progress) -> Path:
    """Returns the user's own program, or else the one in the cache."""
    found = shutil.which(program)
    return Path(found) if found else await cached_program(program, package, progress)


async def cached_program(program: str, package: str, progress: Progress) -> Path:
    """Downloads the newest version, unless the cache has any."""
    for folder in sorted(cached_versions(package).values(), key=lambda one: one.stat().st_mtime, reverse=True):
        if (folder / program).exists():
            return folder / program
    *_, newest = (await published_versions(package)).values()
    return await install(newest, [program], progress) / program


async def install(record: "RepoDataRecord", programs: Sequence[str], progress: Progress) -> Path:
    """Returns the folder that holds `programs`. A second run at the same time waits, and uses the first one's."""
    package = record.name.normalized
    target = cache_folder() / package / str(record.version)
    try:
        async with locked(target.parent, progress):
            if not all((target / program).exists() for program in programs):
                await _download(record, programs, target, progress)
    except OSError as error:
        raise DownloadError(f"could not put {package} into {target.parent}: {error}") from None
    return target


async def _download(record: "RepoDataRecord", programs: Sequence[str], target: Path, progress: Progress) -> None:
    import rattler
    from rattler import package_streaming

    work = target.parent / "partial"
    shutil.rmtree(work, ignore_errors=True)
    (work / "kept").mkdir(parents=True)
    archive = work / record.file_name
    progress.stage(f"Downloading {record.name.normalized} {record.version} (once)", record.size, "bytes")
    try:
        with archive.open("wb") as file:
            sink = _Sink(file, progress)
            try:
                await package_streaming.download_to_writer(rattler.Client.default_client(), record.url, sink)
            except Exception as error:
                raise DownloadError(f"could not download {record.file_name}: {error}") from None
        if sink.digest.digest() != record.sha256:
            raise DownloadError(f"{record.file_name} does not match the checksum that {_channel()} lists for it")
        progress.stage(f"Unpacking {record.name.normalized} {record.version}")
        package_streaming.extract(archive, work / "all")
        destination = target if target.exists() else work / "kept"
        for program in programs:
            (work / "all" / "bin" / program).replace(destination / program)
        destination.replace(target)
    finally:
        shutil.rmtree(work, ignore_errors=True)


class _Sink:
    def __init__(self, file: BinaryIO, progress: Progress) -> None:
        self._file, self._progress = file, progress
        self.digest = hashlib.sha256()

    def write(self, chunk: bytes) -> int:
        self.digest.update(chunk)
        self._progress.advance(len(chunk))
        return self._file.write(chunk)


@contextlib.asynccontextmanager
async def locked(folder: Path, progress: Progress) -> AsyncIterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        for attempt in itertools.count():
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not attempt:
                    progress.note(f"Waiting for another run that is downloading {folder.name}.")
                await asyncio.sleep(0.1)
        yield
