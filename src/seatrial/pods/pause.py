"""The first process in a pod's namespaces, like Kubernetes' pause container. `namespaces.py` starts it.

It does what only a process inside can do: it makes sockets, mounts folders and starts containers. Requests come on its
standard input, a socket. When that closes, as it does however Seatrial ends, this process exits, and the kernel kills
everything else in the pod. No container can see it. It runs as a script, with only the standard library.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import resource
import select
import signal
import socket
from pathlib import Path
from typing import Any

_LONGEST_REQUEST, _MOST_DESCRIPTORS = 1024 * 1024, 8
_NO_SUID_OR_DEVICES, _REMOUNT_READ_ONLY, _DETACH = 0x6, 0x1021, 0x2
_BYTES_PER_INODE = 8192

_libc = ctypes.CDLL(None, use_errno=True)
# For each running child, this is the pipe that gets its exit code.
_children: dict[int, int] = {}


def _mount(kind: str, target: Path, options: str = "") -> None:
    target.mkdir(parents=True, exist_ok=True)
    if _libc.mount(kind.encode(), bytes(target), kind.encode(), _NO_SUID_OR_DEVICES, options.encode()):
        raise OSError(ctypes.get_errno(), f"could not mount {kind}: {os.strerror(ctypes.get_errno())}")


def _make_read_only(device: Path) -> None:
    """It can still be written to, but its mode cannot be changed. Bubblewrap's own option would disable it."""
    flags = _REMOUNT_READ_ONLY | os.statvfs(device).f_flag & (os.ST_NOSUID | os.ST_NOEXEC)
    if _libc.mount(None, bytes(device), None, flags, None):
        raise OSError(ctypes.get_errno(), f"could not remount {device}: {os.strerror(ctypes.get_errno())}")


def set_up(processes: int, data_bytes: int) -> None:
    # These two belong to the pod's own network.
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("0")
    # If the machine runs out of memory, the kernel takes the pod first.
    Path("/proc/self/oom_score_adj").write_text("1000")
    # The kernel lets a container mount /proc only if one is mounted with nothing over any part of it.
    _mount("proc", Path("/scratch/hidden/proc"))
    _mount("tmpfs", Path("/scratch/hidden"), "size=4k")
    # If Seatrial runs as root, the pod owns these files of the machine.
    for name in ("null", "zero", "full", "random", "urandom", "tty"):
        _make_read_only(Path("/dev", name))
    limits = {resource.RLIMIT_NPROC: processes, resource.RLIMIT_DATA: data_bytes, resource.RLIMIT_NOFILE: 8192}
    for kind, wanted in (limits | {resource.RLIMIT_CORE: 0, resource.RLIMIT_MSGQUEUE: 0}).items():
        _, hard = resource.getrlimit(kind)
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (limit, limit))


def mount_disk(path: str, size: int, image: str) -> None:
    """Replaces whatever was mounted at `path`. With an `image`, `path`/root is that image, and can be written."""
    _libc.umount2(path.encode(), _DETACH)
    _mount("tmpfs", Path(path), f"size={size},nr_inodes={size // _BYTES_PER_INODE}")
    if image:
        Path(path, "upper").mkdir()
        Path(path, "work").mkdir()
        _mount("overlay", Path(path, "root"), f"lowerdir={image},upperdir={path}/upper,workdir={path}/work,userxattr")


def make_folder(path: str) -> None:
    """A container may have put a link into a volume, so none is followed."""
    if Path(path).resolve() != Path(path):
        raise OSError(0, "its path goes through a symbolic link")
    if not Path(path).exists():
        Path(path).mkdir(parents=True)


def spawn(descriptors: list[int], command: list[str]) -> int:
    """The first descriptor gets the exit code. The others become the child's, from its standard input on."""
    exit_pipe, *passed = descriptors
    pid = os.posix_spawn(
        command[0],
        command,
        {},
        file_actions=[(os.POSIX_SPAWN_DUP2, descriptor, number) for number, descriptor in enumerate(passed)],
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    _children[pid] = os.dup(exit_pipe)
    return pid


def kill(pid: int) -> None:
    if pid in _children:
        os.kill(pid, signal.SIGKILL)


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if exit_pipe := _children.pop(ended[0], None):
                code = os.waitstatus_to_exitcode(ended[1])
                with contextlib.suppress(OSError):
                    os.write(exit_pipe, b"%d" % (code if code >= 0 else 128 - code))
                os.close(exit_pipe)


def _answer(channel: socket.socket, action: str, arguments: dict[str, Any], descriptors: list[int]) -> None:
    if action == "socket":
        with socket.socket(**arguments) as made:
            socket.send_fds(channel, [b"{}"], [made.fileno()])
        return
    if action == "spawn":
        arguments["descriptors"] = descriptors
    actions: dict[str, Any] = {one.__name__: one for one in (set_up, mount_disk, make_folder, spawn, kill)}
    channel.send(json.dumps({"result": actions[action](**arguments)}).encode())


def _serve(channel: socket.socket) -> None:
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        readable, _, _ = select.select([channel.fileno(), woken], [], [])
        if woken in readable:
            os.read(woken, 4096)
            _reap()
            continue
        request, received, _, _ = socket.recv_fds(channel, _LONGEST_REQUEST, _MOST_DESCRIPTORS)
        if not request:
            return
        # The copies are out of the way of a child's low numbers, and no child inherits them by accident.
        descriptors = [fcntl.fcntl(one, fcntl.F_DUPFD_CLOEXEC, 2 * _MOST_DESCRIPTORS) for one in received]
        for descriptor in received:
            os.close(descriptor)
        try:
            action, arguments = json.loads(request)
            _answer(channel, action, arguments, descriptors)
        except OSError as error:
            channel.send(json.dumps({"error": error.strerror or str(error)}).encode())
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    _serve(socket.socket(fileno=0))
