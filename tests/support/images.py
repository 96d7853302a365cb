"""Images of the tests' own, pushed with crane to a real registry on loopback."""

import asyncio
import contextlib
import functools
import io
import os
import subprocess
import tarfile
from pathlib import Path

from seatrial.model.progress import Progress
from seatrial.pods.machine import ARCHITECTURES, find_crane
from tests.support import registry
from tests.support.node_programs import unpacked

ARCHITECTURE = ARCHITECTURES[os.uname().machine]


class Link(str):
    """The target of a symbolic link."""


@functools.cache
def crane():
    return asyncio.run(find_crane(Progress()))


@functools.cache
def shell_files():
    """BusyBox's shell finds every applet by itself. As in most images, /var/run is a link to /run."""
    program = next(path for path in unpacked("busybox-static").rglob("busybox") if path.parent.name == "bin")
    return {"/bin/busybox": program, "/bin/sh": Link("busybox"), "/var/run": Link("/run"), "/tmp/.keep": b""}


def layer(files):
    """`files` maps each path to its content, to a file that has it, or to a Link."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name.lstrip("/"))
            member.mode = 0o755
            if isinstance(content, Link):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            content = content.read_bytes() if isinstance(content, Path) else content
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


class Registry:
    def __init__(self, address, folder):
        self.address, self.folder = address, folder
        # This is the DOCKER_CONFIG that may push, and pull if the registry is private.
        self.logins = folder / "docker"

    def crane(self, *arguments):
        result = subprocess.run([crane(), *arguments], env={"DOCKER_CONFIG": self.logins}, capture_output=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.decode().strip()

    def push(self, name, files, entrypoint=(), flags=(), architecture=ARCHITECTURE):
        """Returns the image's reference. `flags` are those of `crane mutate`."""
        reference, packed = f"{self.address}/{name}", self.folder / "layer.tar.gz"
        packed.write_bytes(layer(files))
        self.crane("append", "--oci-empty-base", "-f", packed, "-t", reference)
        given = [f"--entrypoint={word}" for word in entrypoint]
        self.crane("mutate", reference, f"--set-platform=linux/{architecture}", "--user=65532:65532", *given, *flags)
        return reference


@contextlib.contextmanager
def running_registry(folder, is_private=False):
    with registry.running_registry(folder, is_private) as address:
        running = Registry(address, folder)
        if is_private:
            running.crane("auth", "login", address, "-u", registry.USER, "-p", registry.PASSWORD)
        yield running
