"""Runs the real helmfile on a copy of an untrusted repository, to learn its releases and their values.

A helmfile can run any program, read any file and ask any secret store, in more ways than helmfile's own switch turns
off. So the kernel holds it to the copy. The copy is also edited, so that a hook or a secret does not fail the rest.
"""

import asyncio
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from seatrial.gitops.snapshot import Snapshot, StagingFolder
from seatrial.model.document import Json, as_dict
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.progress import Progress
from seatrial.model.reading import decode, parse
from seatrial.model.source import HelmfileOptions
from seatrial.programs import conda
from seatrial.programs.untrusted import (
    Access,
    ProgramError,
    can_confine,
    run_untrusted,
    script_access,
    script_environment,
)

# This is in each value that stands for a secret or for a variable.
UNKNOWN = "seatrial-unknown"
TEMPLATE_SUFFIXES = (".yaml", ".yml", ".gotmpl", ".tpl")
_PACKAGES = {"helmfile": "helmfile", "helm": "kubernetes-helm"}
_SOURCE = re.compile(r"^---\n#  Source: (.*)\n", re.MULTILINE)
_SECRET_REFERENCE = re.compile(rb"ref\+(?=\w+://)")
_HOOK_EVENTS = re.compile(rb"\bevents: *(?:\[[^\]]*\]|(?:\s*- *[\"']?\w+[\"']? *(?=\r?\n|$))+)")
_REQUIRED_VARIABLE = re.compile(rb'\brequiredEnv +"(\w+)"')
_SHORTEST_SECRET = 6
_ELF = b"\x7fELF"
# A Go program needs at most these to start.
_C_LIBRARY = ("lib*/ld-*.so*", "lib*/libc.so*", "lib/*/libc.so*", "lib*/libresolv.so*", "lib/*/libresolv.so*")
# Each of these in helmfile's error shows what it was not allowed to do.
_NEEDS = {
    "secrets": re.compile(r"helm.secrets|secrets plugin|environment secrets").search,
    "exec": re.compile(r"error calling (exec|envExec)|hook\[").search,
}


class NotAllowedError(SeatrialError):
    def __init__(self, cause: str, allowance: str) -> None:
        super().__init__(cause)
        self.remedy = f"If you trust those who open pull requests, add {allowance} to helmfile.allow in seatrial.yaml."


@dataclass(frozen=True)
class State:
    """This is one helmfile, as helmfile renders it."""

    file: str
    data: Json


class HelmfileCli:
    def __init__(
        self, snapshot: Snapshot, staging: StagingFolder, options: HelmfileOptions, variables: Mapping[str, str]
    ) -> None:
        self._staging, self._options = staging, options
        self._top, self._home = staging.root / "repository", staging.root / "home"
        self._variables = dict(variables)
        for path in snapshot.files:
            try:
                content = snapshot.read(path)
            except InputError:
                continue  # It is too large, or a partial clone lacks it. helmfile says so if it needs it.
            staging.write(f"repository/{path}", self._edited(path, content))
            (self._top / path).chmod(0o700)
        staging.write("home/chart/Chart.yaml", b"apiVersion: v2\nname: chart\nversion: 0.1.0\n")

    def build(self, entry: str, environment: str, *flags: str, selector: str = "") -> list[State]:
        _, *parts = _SOURCE.split(decode(self._run(entry, environment, selector, "build", *flags), entry))
        # For a file of helmfile.d, it prints the current folder in front of the absolute path.
        return [
            State(os.path.normpath(file.rpartition(f"{self._top}/")[2]), as_dict(document.data))
            for file, text in zip(parts[::2], parts[1::2], strict=True)
            for document in parse(text, f"what helmfile made of {entry}")
        ]

    def add_empty(self, path: str) -> None:
        """Puts an empty file in the place of one that is kept outside the repository."""
        file = (self._top / path).resolve()
        if file.is_relative_to(self._staging.root) and not file.exists():
            self._staging.write(str(file), b"{}")

    def merged_values(self, entry: str, environment: str, selector: str) -> Json:
        """Returns the values of one release, with its secrets."""
        file = self._home / "values.yaml"
        self._run(entry, environment, selector, "write-values", f"--output-file-template={file}")
        return next((as_dict(one.data) for one in parse(decode(file.read_bytes(), entry), entry)), {})

    def _edited(self, path: str, content: bytes) -> bytes:
        # The C library's loader would run any program that it can read.
        if content.startswith(_ELF) and not self._options.allows_exec:
            return b""
        if not path.endswith(TEMPLATE_SUFFIXES):
            return content
        if not self._options.allows_secrets:
            content = _SECRET_REFERENCE.sub(f"{UNKNOWN}-".encode(), content)
            for name in _REQUIRED_VARIABLE.findall(content):
                self._variables.setdefault(name.decode(), UNKNOWN)
        if not self._options.allows_exec and b"hooks:" in content:
            content = _HOOK_EVENTS.sub(lambda events: re.sub(rb"prepare|cleanup", rb"\g<0>-off", events[0]), content)
        return content

    def _run(self, entry: str, environment: str, selector: str, *arguments: str) -> bytes:
        helmfile, helm = str(_program("helmfile")), str(_program("helm"))
        env, access = self._confinement([helmfile, helm])
        flags = [
            f"--file={Path(entry).name}",
            f"--environment={environment}",
            f"--helm-binary={helm}",
            # With one local chart for every release, helmfile fetches none. It still prints the charts as written.
            f"--chart={self._home / 'chart'}",
            *([f"--selector={selector}"] if selector else []),
            "--allow-no-matching-release",
            "--no-color",
        ]
        env |= {"HELMFILE_UPGRADE_NOTICE_DISABLED": "true", "KUBECONFIG": os.devnull}
        run = partial(run_untrusted, [helmfile, *flags, *arguments], (self._top / entry).parent, access=access)
        try:
            return run(env)
        except ProgramError as error:
            if "failed to read" not in error.stderr:
                raise self._failure(error.stderr) from None
        # Before version 1, each helmfile was a template. Since then, only one that is named .gotmpl is.
        try:
            return run(env | {"HELMFILE_RENDER_YAML": "true"})
        except ProgramError as error:
            raise self._failure(error.stderr) from None

    def _confinement(self, programs: list[str]) -> tuple[dict[str, str], Access | None]:
        """A secret store needs the user's own logins, so nothing is held back from a helmfile that may ask one."""
        root = self._staging.root
        if self._options.allows_secrets:
            return dict(os.environ) | self._variables, None
        if self._options.allows_exec:
            access = script_access(root)
            widened = Access(access.read, [*access.run, *programs], access.write, sockets="network")
            return script_environment(self._home) | self._variables, widened if can_confine() else None
        if not can_confine():
            raise NotAllowedError("helmfile can be kept from running programs only on Linux with Landlock", "exec")
        env = self._variables | {"HOME": str(self._home), "TMPDIR": str(self._home), "PATH": ""}
        libraries = [str(file) for pattern in _C_LIBRARY for file in Path("/").glob(pattern)]
        return env, Access(run=[*programs, *libraries], write=[str(root)])

    def _failure(self, stderr: str) -> SeatrialError:
        lines = stderr.replace(f"{self._top}/", "").replace(str(self._staging.root), "").strip().splitlines()
        # What follows the error's first line can be a whole rendered file.
        cause = next((line for line in lines if line.startswith(("in ", "err", "Error"))), lines[-1] if lines else "")
        if self._options.allows_secrets:
            for value in sorted(os.environ.values(), key=len, reverse=True):
                cause = cause.replace(value, "***") if len(value) >= _SHORTEST_SECRET else cause
        allowed = {"secrets": self._options.allows_secrets, "exec": self._options.allows_exec}
        for allowance, is_needed in _NEEDS.items():
            if is_needed(stderr) and not allowed[allowance]:
                return NotAllowedError(f"it needs {allowance}, which helmfile is not allowed: {cause}", allowance)
        return SeatrialError(f"helmfile said: {cause}")


def _program(name: str) -> Path:
    """A version manager's shim would have to run other programs, so it cannot start in confinement."""
    found = shutil.which(name)
    if found and (not can_confine() or _is_the_program(Path(found).resolve(), name)):
        return Path(found).resolve()
    return asyncio.run(conda.cached_program(name, _PACKAGES[name], Progress()))


def _is_the_program(file: Path, name: str) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(_ELF)) == _ELF and file.name.startswith(name)
