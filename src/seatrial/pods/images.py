"""Pulls images with crane, and keeps them unpacked in the user's cache, by digest."""

import asyncio
import contextlib
import os
import platform
import posixpath
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

import orjson

from seatrial.model.addresses import mirrored, without_credentials
from seatrial.model.document import Json, as_dict
from seatrial.model.limits import MIB
from seatrial.model.paths import ANY, find
from seatrial.model.progress import Progress
from seatrial.model.text import shorten
from seatrial.pods.machine import ARCHITECTURES, find_crane
from seatrial.pods.status import CannotRunError
from seatrial.programs import conda

LARGEST_IMAGE = 4096 * MIB
_MOST_FILES = 500_000
_DEEPEST_PATH = 100
_LARGEST_CONFIG = 4 * MIB
_PULL_SECONDS = 900
_MOST_LINKS = 40
_IS_REFERENCE = re.compile(r"[A-Za-z0-9\[][\w.:/@\[\]-]{0,1000}", re.ASCII).fullmatch
_IS_DIGEST = re.compile(r"sha256:[0-9a-f]{64}").fullmatch
_PULL_FIX = "Check that the image exists. If it is private, run `docker login`, or name a mirror in the settings."

Result = TypeVar("Result")


@dataclass(frozen=True)
class Image:
    digest: str
    root: Path
    # This has the Entrypoint, Cmd, Env, User and WorkingDir of the image's configuration.
    config: Json

    def resolve(self, path: str) -> str:
        """Follows the image's symbolic links as a process inside would, so never out of the image."""
        resolved, steps, links = "/", path.split("/"), 0
        while steps:
            resolved = posixpath.normpath(posixpath.join(resolved, steps.pop(0)))
            if (found := self.root / resolved.lstrip("/")).is_symlink():
                links += 1
                if links > _MOST_LINKS:
                    raise CannotRunError(f"{path} is a loop of symbolic links in the image")
                target = str(found.readlink())
                resolved = "/" if target.startswith("/") else posixpath.dirname(resolved)
                steps = target.split("/") + steps
        return resolved

    def table(self, path: str) -> list[list[str]]:
        """Returns the rows of a file such as /etc/passwd, if the image has it."""
        file = self.root / self.resolve(path).lstrip("/")
        if not file.is_file() or file.stat().st_size > MIB:
            return []
        return [line.split(":") for line in file.read_text(errors="replace").splitlines()]


class ImageStore:
    def __init__(self, mirrors: Mapping[str, str], progress: Progress) -> None:
        self._mirrors, self._progress = mirrors, progress
        self._architecture = ARCHITECTURES[platform.machine()]
        # A tag is looked up once, so that it means one image for the whole run.
        self._pulled: dict[str, Image] = {}

    async def pull(self, reference: str) -> Image:
        if reference not in self._pulled:
            source = mirrored_image(reference, self._mirrors)
            try:
                self._pulled[reference] = await self._pull(source)
            except (OSError, ValueError, tarfile.TarError) as error:
                cause = without_credentials(str(error)) or f"it took more than {_PULL_SECONDS} s"
                raise CannotRunError(f"could not pull {without_credentials(source)}: {cause}", _PULL_FIX) from None
        return self._pulled[reference]

    async def _pull(self, reference: str) -> Image:
        if not _IS_REFERENCE(reference):
            raise CannotRunError(f"{shorten(without_credentials(reference), 200)!r} is not the name of an image")
        name, _, digest = reference.partition("@")
        digest = digest or (await self._crane(_read, "digest", reference)).decode().strip()
        if not _IS_DIGEST(digest):
            raise CannotRunError(f"{reference} has no SHA-256 digest")
        folder = conda.cache_folder() / "images" / f"{digest.removeprefix('sha256:')}-{self._architecture}"
        if not folder.exists():
            async with conda.locked(folder.parent, self._progress):
                if not folder.exists():
                    self._progress.stage(f"Pulling {reference} (once)")
                    await self._download(name, digest, folder)
        return Image(digest, folder / "root", as_dict(orjson.loads((folder / "config.json").read_bytes())))

    async def _download(self, name: str, digest: str, folder: Path) -> None:
        """The folder appears only once it is whole."""
        pinned, wanted = f"{name}@{digest}", f"--platform=linux/{self._architecture}"
        described = as_dict(orjson.loads(await self._crane(_read, "config", wanted, pinned)))
        if (actual := described.get("architecture") or self._architecture) != self._architecture:
            raise CannotRunError(
                f"{name} is built for {shorten(str(actual), 20)}, and this machine is {self._architecture}",
                "Run this on a machine of the image's architecture.",
            )
        manifest = orjson.loads(await self._crane(_read, "manifest", wanted, pinned))
        if sum(size for _, size in find(manifest, ("layers", ANY, "size")) if isinstance(size, int)) > LARGEST_IMAGE:
            raise CannotRunError(f"{name} is larger than the limit of {LARGEST_IMAGE // MIB:,} MiB")
        if find(manifest, ("layers", ANY, "urls")):
            raise CannotRunError(f"{name} has a layer that is kept outside its registry, which is not fetched")
        work = folder.with_name("partial")
        shutil.rmtree(work, ignore_errors=True)
        # An image may come from a private registry, so other users of the machine do not get to read it.
        work.mkdir(0o700)
        try:
            (work / "config.json").write_bytes(orjson.dumps(_checked_config(name, as_dict(described.get("config")))))
            # An export straight from the registry would not check the digests of the layers.
            await self._crane(_read, "pull", wanted, pinned, str(work / "layers.tar"))
            with (work / "layers.tar").open("rb") as layers:
                (work / "layers.tar").unlink()
                await self._crane(lambda files: unpack(files, work / "root", name), "export", "-", "-", stdin=layers)
            work.replace(folder)
        finally:
            shutil.rmtree(work, ignore_errors=True)

    async def _crane(
        self, consume: Callable[[IO[bytes]], Result], *arguments: str, stdin: IO[bytes] | int = subprocess.DEVNULL
    ) -> Result:
        """Crane gets the user's environment, and with it their logins. `consume` reads its output in a thread."""
        command = [str(await find_crane(self._progress)), *arguments]
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=errors) as process,
        ):

            def consume_and_wait() -> Result:
                assert process.stdout
                try:
                    result = consume(process.stdout)
                    process.stdout.read(MIB)
                except tarfile.ReadError:
                    # An archive that breaks off means that crane failed, and it says why.
                    process.stdout.close()
                    if process.wait() <= 0:
                        raise
                if process.wait():
                    errors.seek(0)
                    said = errors.read(MIB).decode(errors="replace").rpartition("Error: ")[2]
                    raise OSError(shorten(" ".join(said.split()), 400) or "crane failed")
                return result

            reading = asyncio.ensure_future(asyncio.to_thread(consume_and_wait))
            try:
                return await asyncio.wait_for(asyncio.shield(reading), _PULL_SECONDS)
            finally:
                process.kill()
                await asyncio.gather(reading, return_exceptions=True)


def mirrored_image(reference: str, mirrors: Mapping[str, str]) -> str:
    """A mirror of `docker.io` also serves the names that leave that registry out, such as `busybox`."""
    first, slash, _ = reference.partition("/")
    names = [reference]
    if not (slash and (first == "localhost" or "." in first or ":" in first)):
        names.append(f"docker.io/{'' if slash else 'library/'}{reference}")
    for name in names:
        if (source := mirrored(name, mirrors)) != name:
            # The mirror of a registry may be written as charts need it, with a scheme.
            return source.rpartition("://")[2]
    return reference


def _read(stream: IO[bytes]) -> bytes:
    content = stream.read(_LARGEST_CONFIG + 1)
    if len(content) > _LARGEST_CONFIG:
        raise ValueError(f"its configuration is larger than the limit of {_LARGEST_CONFIG // MIB} MiB")
    return content


def _checked_config(name: str, config: Json) -> Json:
    checked: Json = {key: str(config.get(key) or "") for key in ("User", "WorkingDir")}
    for key in ("Entrypoint", "Cmd", "Env"):
        checked[key] = config.get(key) or []
        if not isinstance(checked[key], list) or not all(isinstance(item, str) for item in checked[key]):
            raise CannotRunError(f"the {key} of {name} is not a list of strings")
    return checked


def unpack(stream: IO[bytes], root: Path, name: str, largest: int = LARGEST_IMAGE) -> None:
    """Writes nothing outside `root`: symbolic links are made last, when every folder exists, so none is followed.

    Devices, owners and setuid bits are left out.
    """
    root.mkdir()
    hard_links: list[tuple[Path, Path]] = []
    symbolic_links: list[tuple[Path, str]] = []
    size = 0
    with tarfile.open(fileobj=stream, mode="r|", bufsize=MIB // 16) as archive:
        for count, member in enumerate(iter(archive.next, None)):
            # The archive would keep every header.
            archive.members.clear()  # type: ignore[attr-defined]
            # Links wait in memory, so the length of their names weighs far more than it would on disk.
            size += member.size + (32 * len(member.name + member.linkname) if member.linkname else 0)
            if size > largest or count >= _MOST_FILES or member.name.count("/") > _DEEPEST_PATH:
                limit = f"{largest // MIB:,} MiB, {_MOST_FILES:,} files or {_DEEPEST_PATH} levels of folders"
                raise CannotRunError(f"{name} unpacks to more than the limit of {limit}")
            path = _inside(root, member.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.isdir():
                path.mkdir(exist_ok=True)
                path.chmod(member.mode & 0o1777 | 0o700)
            elif member.isreg() and (content := archive.extractfile(member)):
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(member.mode & 0o777 | 0o600)
                # Python compiles a module again if its time is not the one in its bytecode.
                os.utime(path, (0, min(max(member.mtime, 0), 2**33)))
            elif member.islnk():
                hard_links.append((path, _inside(root, member.linkname)))
            elif member.issym():
                symbolic_links.append((path, member.linkname))
    for path, original in hard_links:
        if original.is_file() and not path.exists():
            path.hardlink_to(original)
    for path, target in symbolic_links:
        with contextlib.suppress(FileExistsError):
            path.symlink_to(target)


def _inside(root: Path, name: str) -> Path:
    return root / posixpath.normpath(f"/{name}").lstrip("/")
