"""Long-running children that cannot outlive Seatrial, even if it gets SIGKILL."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from seatrial.model.errors import SeatrialError


class ProcessGroup:
    """A shell leads the group, and kills it when its input closes: the kernel closes it however Seatrial ends.

    Being a group of their own also keeps the terminal's Ctrl-C from the children, so that they stop in order.
    """

    def __enter__(self) -> Self:
        self._children: list[subprocess.Popen[bytes]] = []
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._leader.pid, signal.SIGKILL)
        for child in self._children:
            child.wait()
        self._leader.communicate()

    def start(
        self,
        command: Sequence[str | Path],
        *,
        cwd: Path,
        log: Path,
        env: Mapping[str, str],
        out: Path | None = None,
        stdin: Path = Path(os.devnull),
    ) -> subprocess.Popen[bytes]:
        """`env` is the child's whole environment. Its standard output goes to `out`, or else to `log` too."""
        with log.open("ab") as errors, (out or log).open("ab") as output, stdin.open("rb") as given:
            try:
                child = subprocess.Popen(
                    command,
                    cwd=cwd,
                    env=env,
                    stdin=given,
                    stdout=output,
                    stderr=errors,
                    process_group=self._leader.pid,
                    umask=0o077,
                )
            except OSError as error:
                raise SeatrialError(f"could not start {command[0]}: {error.strerror}") from None
        self._children.append(child)
        return child
