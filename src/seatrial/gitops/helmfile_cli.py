"""Runs the real helmfile on a copy of an untrusted repository, to learn its releases and their values.

A helmfile can run any program, read any file and ask any secret store, in more ways than helmfile's own switch turns
off. So the kernel holds it to the copy. The copy is also edited, so that a hook or a secret does not fail the rest.
"""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from seatrial.gitops.snapshot import Snapshot, StagingFolder
from seatrial.model.document import Json, as_dict
from seatrial.model.errors import SeatrialError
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
_PACKAGES = {"helmfile": ("helmfile", "1.5.2"), "helm": ("kubernetes-helm", "4.2.0")}
_SOURCE = re.compile(r"^---\n#  Source: (.*)\n", re.MULTILINE)
_SECRET_REFERENCE = re.compile(rb"ref\+(?=\w+://)")
_HOOK_EVENTS = re.compile(rb"\bevents: *(?:\[[^\]]*\]|(?:\s*- *[\"']?\w+[\"']? *(?=\r?\n|$))+)")
_REQUIRED_VARIABLE = re.compile(rb'\brequiredEnv +"(\w+)"')
_SHORTEST_SECRET = 6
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
            staging.write(f"repository/{path}", self._edited(path, snapshot.read(path)))
            (self._top / path).chmod(0o700)
        staging.write("home/chart/Chart.yaml", b"apiVersion: v2\nname: chart\nversion: 0.1.0\n")

    def build(self, entry: str, environment: str, *flags: str, selector: str = "") -> list[State]:
        _, *parts = _SOURCE.split(decode(self._run(entry, environment, selector, "build", *flags), entry))
        return [
            State(os.path.relpath(file, self._top), as_dict(document.data))
            for file, text in zip(parts[::2], parts[1::2], strict=True)
            for document in parse(text, f"what helmfile made of {entry}")
        ]

    def merged_values(self, entry: str, environment: str, selector: str) -> Json:
        """Returns the values of one release, with its secrets."""
        file = self._home / "values.yaml"
        self._run(entry, environment, selector, "write-values", f"--output-file-template={file}")
        return next((as_dict(one.data) for one in parse(decode(file.read_bytes(), entry), entry)), {})

    def _edited(self, path: str, content: bytes) -> bytes:
        if not path.endswith(TEMPLATE_SUFFIXES) or self._options.allows_secrets and self._options.allows_exec:
            return content
        if not self._options.allows_secrets:
            content = _SECRET_REFERENCE.sub(f"{UNKNOWN}-".encode(), content)
            for name in _REQUIRED_VARIABLE.findall(content):
                self._variables.setdefault(name.decode(), UNKNOWN)
        if not self._options.allows_exec and b"hooks:" in content:
            content = _HOOK_EVENTS.sub(lambda events: re.sub(rb"prepare|cleanup", rb"\g<0>-off", events[0]), content)
        return content

    def _run(self, entry: str, environment: str, selector: str, *arguments: str) -> bytes:
        helmfile, helm = _program("helmfile"), _program("helm")
        env, access = self._confinement([helmfile, helm])
        flags = [
            f"--file={os.path.basename(entry)}",
            f"--environment={environment}",
            f"--helm-binary={helm}",
            # With one local chart for every release, helmfile fetches none. It still prints the charts as written.
            f"--chart={self._home / 'chart'}",
            *([f"--selector={selector}"] if selector else []),
            "--allow-no-matching-release",
            "--no-color",
        ]
        env |= {"HELMFILE_UPGRADE_NOTICE_DISABLED": "true", "KUBECONFIG": os.devnull}
        try:
            return run_untrusted([helmfile, *flags, *arguments], (self._top / entry).parent, env, access)
        except ProgramError as error:
            raise self._failure(error.stderr) from None

    def _confinement(self, programs: list[str]) -> tuple[dict[str, str], Access | None]:
        """A secret store needs the user's own logins, so nothing is held back from a helmfile that may ask one."""
        root = self._staging.root
        if self._options.allows_secrets:
            return dict(os.environ) | self._variables, None
        if self._options.allows_exec:
            access = script_access(root)
            widened = Access(access.read, [*access.run, *programs], access.write, has_network=True)
            return script_environment(self._home) | self._variables, widened if can_confine() else None
        if not can_confine():
            raise NotAllowedError("helmfile can be kept from running programs only on Linux with Landlock", "exec")
        env = self._variables | {"HOME": str(self._home), "TMPDIR": str(self._home), "PATH": os.path.dirname(programs[1])}
        return env, Access(run=programs, write=[str(root)])

    def _failure(self, stderr: str) -> SeatrialError:
        lines = stderr.replace(f"{self._top}/", "").strip().splitlines()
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


def _program(name: str) -> str:
    """A version manager's shim, or a program that needs libraries, cannot start in confinement."""
    if found := shutil.which(name):
        program = Path(found).resolve()
        with program.open("rb") as file:
            start = file.read(4096)
        is_static = start.startswith(b"\x7fELF") and b"/ld-" not in start and program.name.startswith(name)
        if is_static or not can_confine():
            return str(program)
    return str(conda.cached_program(name, *_PACKAGES[name]))
