"""Runs a program that does what a pull request tells it, with as little in its reach as this machine allows."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from seatrial.model import limits
from seatrial.model.addresses import without_credentials
from seatrial.model.errors import SeatrialError
from seatrial.programs import landlock
from seatrial.programs.group import ProcessGroup
from seatrial.programs.scratch import unnamed_file

SECONDS = 600
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/nix/store", "/home/linuxbrew/.linuxbrew", "/proc", "/sys")
# The rest of /etc may hold a CI runner's own token.
_IN_ETC = (
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/tls/certs", "pki/ca-trust", "ca-certificates"),
    *("resolv.conf", "hosts", "nsswitch.conf", "passwd", "group", "ld.so.cache", "localtime", "os-release"),
)
_BESIDE_PROGRAMS = ("lib", "lib64", "libexec", "pyvenv.cfg")
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "https_proxy", "http_proxy", "no_proxy")

# `network` refuses Unix sockets, since one could lead to Docker or to an agent that holds keys. `listen` lets a server
# accept TCP connections and make none. `unix` is for a program that cannot be told which socket to open.
Sockets = Literal["none", "network", "listen", "unix"]


@dataclass(frozen=True)
class Access:
    """A confined program can use these paths, and nothing else."""

    read: Sequence[str] = ()
    run: Sequence[str] = ()
    write: Sequence[str] = ()
    sockets: Sockets = "none"


class ProgramError(SeatrialError):
    """The program ran, and failed."""

    def __init__(self, status: int, stderr: str) -> None:
        super().__init__(f"it exited with status {status}")
        self.stderr = stderr


def can_confine() -> bool:
    return landlock.version() > 0


def script_access(folder: Path) -> Access:
    """A script can run the installed programs, use the network, and change `folder`."""
    programs = [Path(one).resolve() for one in os.get_exec_path() if one.startswith("/")]
    # A virtual environment's Python is a link to one that is installed elsewhere.
    programs += [(one / "python3").resolve().parent for one in programs]
    beside = [one.parent / name for one in programs if one.name == "bin" for name in _BESIDE_PROGRAMS]
    # The checkout can hold the job's token in .git, and a system folder can hold the checkout.
    private = [Path.home().resolve(), *(one for one in (Path.cwd(), *Path.cwd().parents) if (one / ".git").exists())]
    wanted = dict.fromkeys([*map(Path, _SYSTEM), *programs, *beside])
    run = [str(part) for one in wanted for part in _without(one, private)]
    read = [f"/etc/{name}" for name in _IN_ETC] + [os.environ.get(name, "") for name in _CERTIFICATE_VARIABLES]
    return Access(read, [*run, str(folder)], [str(folder)], sockets="network")


def script_environment(home: Path) -> dict[str, str]:
    """Returns only what finds programs and reaches the network, and no proxy that has a login."""
    names = ("PATH", "LANG", *_CERTIFICATE_VARIABLES, *_PROXY_VARIABLES)
    kept = {name: value for name in names if (value := os.environ.get(name)) and without_credentials(value) == value}
    return kept | {"HOME": str(home), "TMPDIR": str(home)}


def confined(command: Sequence[str], access: Access) -> list[str]:
    """Returns a command that confines itself and then becomes `command`. It fails where it cannot do so."""
    allowed = asdict(access) | {"write": [*access.write, *_DEVICES]}
    return [sys.executable, "-I", "-S", landlock.__file__, json.dumps(allowed), *command]


def run_untrusted(command: Sequence[str], cwd: Path, env: Mapping[str, str], access: Access | None) -> bytes:
    """Returns what it prints. With no `access`, only its time and its output are limited."""
    with unnamed_file() as out, unnamed_file() as log, ProcessGroup() as group:
        if access:
            command = confined(command, replace(access, write=[*access.write, str(out), str(log)]))
        process, deadline = group.start(command, cwd=cwd, log=log, env=env, out=out), time.monotonic() + SECONDS
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
            if max(out.stat().st_size, log.stat().st_size) > limits.FILE_BYTES:
                raise SeatrialError(f"it printed more than the limit of {limits.FILE_BYTES // limits.MIB} MiB")
            if process.returncode is not None:
                break
            if time.monotonic() > deadline:
                raise SeatrialError(f"it was stopped at the limit of {SECONDS} s")
        if process.returncode:
            raise ProgramError(process.returncode, log.read_text(errors="replace"))
        with out.open("rb") as printed:
            return printed.read(limits.FILE_BYTES)


def _without(folder: Path, private: list[Path]) -> Iterator[Path]:
    """Landlock can only allow, so a folder that holds a private one is allowed entry by entry."""
    if not any(one.is_relative_to(folder) for one in private):
        yield folder
    elif folder not in private:
        with contextlib.suppress(OSError):
            for entry in folder.iterdir():
                if not entry.is_symlink():
                    yield from _without(entry, private)
