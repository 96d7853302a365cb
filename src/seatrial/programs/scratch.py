"""Private folders for data that must not outlive the run."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "seatrial-sandbox-"
_LONGEST_SOCKET_PATH = 100
# The second pass takes what a program wrote while it was being killed.
_REMOVE_AT_END_OF_INPUT = 'read _; rm -rf -- "$0"; sleep 1; rm -rf -- "$0"'


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Yields a folder that only this user can enter. Its lock tells later runs whether its owner is still alive."""
    remove_abandoned_folders()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        (folder / "locked").touch()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


@contextlib.contextmanager
def folder_for_secrets() -> Iterator[Path]:
    """Yields a private folder that a shell removes when its input closes: the kernel closes it even after SIGKILL."""
    with contextlib.ExitStack() as last, private_folder() as folder:
        remover = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT, folder.absolute()],
            cwd="/",
            env={"PATH": os.defpath},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        last.enter_context(remover)
        last.callback(remover.kill)
        yield folder


@contextlib.contextmanager
def unnamed_file(content: bytes = b"") -> Iterator[Path]:
    """Yields a path that child programs can open. On Linux it is in no folder, so not even SIGKILL leaves it."""
    if Path("/proc/self/fd").is_dir():
        with tempfile.TemporaryFile() as file:
            file.write(content)
            file.flush()
            yield Path("/proc/self/fd").resolve() / str(file.fileno())
    else:
        with private_folder() as folder:
            (folder / "file").touch(0o600)
            (folder / "file").write_bytes(content)
            yield folder / "file"


@contextlib.contextmanager
def short_socket_path(socket: Path) -> Iterator[str]:
    """Yields a path to a Unix socket that the kernel accepts, however long TMPDIR is."""
    if len(os.fsencode(socket)) <= _LONGEST_SOCKET_PATH:
        yield str(socket)
        return
    folder = os.open(socket.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{socket.name}"
    finally:
        os.close(folder)


def remove_abandoned_folders() -> None:
    try:
        home = Path(tempfile.gettempdir())
    except FileNotFoundError:
        # A pod with a read-only root has none, and the webhook needs none.
        return
    for folder in home.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                # An empty folder holds no data, and may be one that its owner is about to lock.
                if os.fstat(descriptor).st_uid == os.getuid() and any(folder.iterdir()):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)
