"""Runs one container under bubblewrap, inside its pod's namespaces, and keeps the end of its log."""

import asyncio
import collections
import contextlib
import os
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from seatrial.model.document import Json, as_dict
from seatrial.pods.images import Image
from seatrial.pods.inputs import MissingInputError, expand
from seatrial.pods.namespaces import Namespaces
from seatrial.pods.seccomp import seccomp_filter
from seatrial.pods.status import CannotRunError

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MOST_LINES, _LONGEST_LINE = 2000, 4000
_CHUNK = 64 * 1024
# These follow the standard input, output and error.
_OPTIONS_FD, _SECCOMP_FD, _STATUS_FD = "3", "4", "5"
_CONFINEMENT = (
    *("--unshare-user", "--disable-userns", "--unshare-pid", "--unshare-uts", "--unshare-cgroup-try"),
    *("--cap-drop", "ALL", "--new-session", "--die-with-parent", "--clearenv"),
    *("--seccomp", _SECCOMP_FD, "--json-status-fd", _STATUS_FD),
)
# A node reports this for a command that the image does not have.
_START_ERROR = 128


@dataclass(frozen=True)
class Mount:
    # This is a path in the pod's namespaces.
    source: str
    target: str
    is_read_only: bool


class Log:
    def __init__(self) -> None:
        self.lines: collections.deque[str] = collections.deque(maxlen=_MOST_LINES)
        self.bytes_written = 0
        self._unfinished = b""

    def write(self, chunk: bytes) -> None:
        self.bytes_written += len(chunk)
        *whole, rest = (self._unfinished + chunk).split(b"\n")
        self._unfinished = rest[:_LONGEST_LINE]
        self.lines.extend(line[:_LONGEST_LINE].decode(errors="replace") for line in whole[-_MOST_LINES:])

    def end_line(self) -> None:
        if self._unfinished:
            self.write(b"\n")


def command_of(container: Json, image: Image, variables: Mapping[str, str]) -> list[str]:
    """A `command` replaces both the image's Entrypoint and its Cmd, and `args` replace the Cmd."""
    command = [expand(word, variables) for word in container.get("command", [])]
    arguments = [expand(word, variables) for word in container.get("args", [])]
    whole = command + arguments if command else image.config["Entrypoint"] + (arguments or image.config["Cmd"])
    if not whole:
        raise MissingInputError(f"neither the container {container['name']} nor its image names a command")
    return list(whole)


def user_of(container: Json, pod_spec: Json, image: Image) -> tuple[str, str, str]:
    """Returns the user's number, its group's number and its home."""
    context = as_dict(pod_spec.get("securityContext")) | as_dict(container.get("securityContext"))
    user, _, group = image.config["User"].partition(":")
    if "runAsUser" in context:
        user, group = str(context["runAsUser"]), ""
    user, group = user or "0", str(context.get("runAsGroup", group))
    if context.get("runAsNonRoot") and (user == "0" or not user.isdecimal()):
        name = container["name"]
        raise MissingInputError(f"the container {name} has runAsNonRoot, and its image runs as root or a named user")
    account = next((row for row in image.table("/etc/passwd") if len(row) > 5 and user in (row[0], row[2])), None)
    if account is None and not user.isdecimal():
        raise MissingInputError(f"the image of the container {container['name']} has no user {user}")
    _, _, uid, gid, _, home = account[:6] if account else ("", "", user, "0", "", "/")
    if group:
        gid = next((row[2] for row in image.table("/etc/group") if len(row) > 2 and row[0] == group), group)
    return uid, gid, home


def bwrap_options(
    root: str, container: Json, pod: Json, image: Image, variables: Mapping[str, str], mounts: Sequence[Mount]
) -> list[str]:
    uid, gid, home = user_of(container, pod["spec"], image)
    hostname = (pod["spec"].get("hostname") or pod["metadata"]["name"])[:63]
    options = [*_CONFINEMENT, "--uid", uid, "--gid", gid, "--hostname", hostname, "--bind", root, "/"]
    # Bubblewrap would follow the image's links from outside the image.
    proc, dev = image.resolve("/proc"), image.resolve("/dev")
    options += ["--proc", proc, "--remount-ro", proc, "--dev", dev]
    targets = {image.resolve(mount.target): mount for mount in mounts}
    for target, mount in sorted(targets.items(), key=lambda pair: pair[0]):
        options += ["--ro-bind" if mount.is_read_only else "--bind", mount.source, target]
    folder = image.resolve(posixpath.join("/", container.get("workingDir") or image.config["WorkingDir"]))
    # What is written to /dev would count toward no limit.
    options += ["--dir", folder, "--chdir", folder, "--remount-ro", dev]
    if as_dict(container.get("securityContext")).get("readOnlyRootFilesystem"):
        options += ["--remount-ro", "/"]
    of_image = dict(entry.partition("=")[::2] for entry in image.config["Env"])
    for name, value in ({"PATH": _DEFAULT_PATH, "HOME": home, "HOSTNAME": hostname} | of_image | {**variables}).items():
        options += ["--setenv", name, value]
    return options


async def run_process(pod: Namespaces, options: Sequence[str], command: Sequence[str], log: Log) -> int:
    """Returns the exit code. Cancelling it kills the process, and all that it has started."""
    # The options are passed with a NUL between them, so one inside a value would start an option of the image's own.
    if any("\0" in word for word in (*options, *command)):
        raise CannotRunError("a variable, an argument or a path holds a NUL character")
    async with _pipe() as (ended, exit_end), _pipe() as (output, output_end), _pipe() as (status, status_end):
        # The options hold the values of Secrets, so they stay out of the list of processes.
        given = b"".join(os.fsencode(option) + b"\0" for option in options)
        descriptors = [os.dup(exit_end.fileno()), os.open(os.devnull, os.O_RDONLY | os.O_CLOEXEC)]
        descriptors += [os.dup(output_end.fileno()), os.dup(output_end.fileno()), _file_of(given)]
        descriptors += [_file_of(seccomp_filter()), os.dup(status_end.fileno())]
        for end in (exit_end, output_end, status_end):
            end.close()
        pid = await pod.request("spawn", descriptors, command=[str(pod.bwrap), "--args", _OPTIONS_FD, "--", *command])
        try:
            while chunk := await output.read(_CHUNK):
                log.write(chunk)
                # A read does not yield while there is more, and the limits are watched by another task.
                await asyncio.sleep(0)
            code = await ended.read()
        except asyncio.CancelledError:
            with contextlib.suppress(OSError):
                await pod.request("kill", pid=pid)
            raise
        finally:
            log.end_line()
        has_started = b"exit-code" in await status.read()
    said = log.lines[-1] if log.lines else ""
    if not code:
        raise CannotRunError("its namespaces were killed, perhaps because the machine ran out of memory")
    if has_started or not said.startswith("bwrap: "):
        return int(code)
    if said.startswith("bwrap: execvp ") and "Exec format" not in said:
        return _START_ERROR
    raise CannotRunError(f"its container could not be set up ({said})")


def _file_of(content: bytes) -> int:
    descriptor = os.memfd_create("seatrial")
    os.pwrite(descriptor, content, 0)
    return descriptor


@contextlib.asynccontextmanager
async def _pipe() -> AsyncIterator[tuple[asyncio.StreamReader, BinaryIO]]:
    reading, writing = os.pipe()
    reader = asyncio.StreamReader()
    with os.fdopen(writing, "wb", 0) as write_end:
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(reading, "rb", 0)
        )
        with contextlib.closing(transport):
            yield reader, write_end
