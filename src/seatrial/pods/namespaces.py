"""A pod's namespaces: its own user, network, processes and mounts, made by bubblewrap and held by `pause.py`.

Each container is a second bubblewrap inside them. They hold the system's programs, which those two need, and none of
the user's files.
"""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from seatrial.model.limits import MIB
from seatrial.pods.machine import refusal
from seatrial.pods.status import Limits

_SYSTEM = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/nix/store", "/home/linuxbrew/.linuxbrew")
# The kernel's own limits lie this far beyond ours, so that we see a pod pass ours, and can say so.
_SPARE_PROCESSES, _SPARE_BYTES = 64, 2048 * MIB


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float = 0
    memory_bytes: int = 0
    processes: int = 0
    is_disk_full: bool = False
    sent_bytes: int = 0


class Namespaces:
    """Its methods raise OSError if the pod has ended."""

    def __init__(self, channel: socket.socket, pid: int, bwrap: Path, limits: Limits) -> None:
        self.pid, self.bwrap = pid, bwrap
        self._channel, self._limits = channel, limits
        self._one_request = threading.Lock()
        self._disks: set[str] = set()

    async def socket(self, family: int = socket.AF_INET, kind: int = socket.SOCK_STREAM) -> socket.socket:
        """Returns a socket that belongs to this network, whichever process uses it."""
        made: socket.socket = await self.request("socket", family=family, type=kind)
        return made

    async def mount_disk(self, path: str, image: str = "") -> None:
        await self.request("mount_disk", path=path, size=self._limits.disk_bytes, image=image)
        self._disks.add(path)

    async def request(self, action: str, descriptors: Sequence[int] = (), **arguments: Any) -> Any:
        """Calls the function of that name in `pause.py`, and closes `descriptors`."""
        return await asyncio.to_thread(self._request, orjson.dumps([action, arguments]), descriptors)

    def _request(self, request: bytes, descriptors: Sequence[int]) -> Any:
        with self._one_request:
            try:
                socket.send_fds(self._channel, [request], descriptors)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            content, received, _, _ = socket.recv_fds(self._channel, 4096, 1)
        if received:
            os.set_inheritable(received[0], False)
            return socket.socket(fileno=received[0])
        reply = orjson.loads(content) if content else {"error": "the pod has ended"}
        if "error" in reply:
            raise OSError(reply["error"])
        return reply["result"]

    def usage(self) -> Usage:
        root = Path(f"/proc/{self.pid}/root")
        ticks = memory = processes = 0
        for process in (root / "proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, IndexError):
                # The fields of proc_pid_stat(5), from the third on. A process chooses its name, which comes before.
                fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
                ticks += int(fields[13]) + int(fields[14])
                if process.name != "1":
                    ticks += int(fields[11]) + int(fields[12])
                    processes += int(fields[17])
                    memory += _resident_pages(process, fields) * os.sysconf("SC_PAGE_SIZE")
        is_full = False
        for path in self._disks:
            disk = os.statvfs(f"{root}{path}")
            memory += (disk.f_blocks - disk.f_bfree) * disk.f_frsize
            is_full = is_full or not (disk.f_bavail and disk.f_favail)
        links = [line.split() for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()]
        sent = sum(int(link[9]) for link in links if link[0] == "eth0:")
        return Usage(ticks / os.sysconf("SC_CLK_TCK"), memory, processes, is_full, sent)


def _resident_pages(process: Path, fields: Sequence[bytes]) -> int:
    """A process whose first thread has ended shows no memory, though its other threads hold it."""
    if fields[0] != b"Z":
        return int(fields[21])
    return max((int(one.read_bytes().split()[1]) for one in process.glob("task/*/statm")), default=0)


@contextlib.asynccontextmanager
async def open_namespaces(bwrap: Path, limits: Limits, folders: Mapping[str, Path]) -> AsyncIterator[Namespaces]:
    """`folders` can be read inside, each at its key. Every process inside has ended when the block has."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *_command(bwrap, folders),
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                # The terminal's Ctrl-C is for us alone.
                start_new_session=True,
            )
        assert process.stdout and process.stderr
        try:
            try:
                pid = orjson.loads(await process.stdout.readuntil(b"}"))["child-pid"]
                namespaces = Namespaces(ours, pid, bwrap, limits)
                processes, memory = limits.processes + _SPARE_PROCESSES, limits.memory_bytes + _SPARE_BYTES
                await namespaces.request("set_up", processes=processes, data_bytes=memory)
            except (OSError, asyncio.IncompleteReadError) as error:
                ours.shutdown(socket.SHUT_RDWR)
                raise refusal((await process.stderr.read()).decode(errors="replace") or str(error)) from None
            yield namespaces
        finally:
            with contextlib.suppress(OSError):
                ours.shutdown(socket.SHUT_RDWR)
            await process.communicate()


def _command(bwrap: Path, folders: Mapping[str, Path]) -> list[str | Path]:
    python, prefix = Path(sys.executable).resolve(), Path(sys.base_prefix).resolve()
    # Bubblewrap closes the descriptor that it reports on, and Python needs a standard output.
    command: list[str | Path] = ["/bin/sh", "-c", 'exec "$@" 3>&1 >/dev/null', "sh", bwrap, "--info-fd", "3"]
    command += ["--unshare-user", "--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
    command += ["--uid", "0", "--gid", "0", "--cap-add", "ALL", "--as-pid-1", "--chdir", "/"]
    for path in (*_SYSTEM, python, prefix / "lib", prefix / "lib64", bwrap, bwrap.parent.parent / "lib"):
        # What lies in the system's folders is there already.
        if path in _SYSTEM or not any(Path(path).is_relative_to(folder) for folder in _SYSTEM):
            command += ["--ro-bind-try", path, path]
    for inside, folder in {"/pause.py": Path(__file__).with_name("pause.py"), **folders}.items():
        command += ["--ro-bind", folder, inside]
    # If Seatrial runs as root, so does the pod, and it would own the machine's settings.
    command += ["--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys"]
    command += ["--bind", "/proc/sys/net", "/proc/sys/net", "--bind", "/proc/sys/user", "/proc/sys/user"]
    command += ["--dev", "/dev", "--dir", "/tmp", "--size", str(MIB), "--tmpfs", "/scratch"]
    command += ["--remount-ro", "/dev", "--remount-ro", "/"]
    return [*command, python, "-I", "-S", "/pause.py"]
