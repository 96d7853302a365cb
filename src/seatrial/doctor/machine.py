"""The programs on this machine, and whether the sandbox starts."""

import importlib.util
import shutil
from collections.abc import Iterator, Sequence

from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding, Report
from seatrial.model.progress import Progress
from seatrial.model.rules.doctor import PROGRAM_MISSING, SANDBOX_UNAVAILABLE
from seatrial.programs.conda import cache_folder
from seatrial.sandbox.binaries import DEFAULT_MINOR, find_binaries, is_at_hand, parse_minor, require_published
from seatrial.sandbox.session import open_sandbox

# Any one of the names will do. Then what it is for, and its package on conda-forge.
_PROGRAMS = (
    (("git",), "git: sources and --changed-since", "git"),
    (("helm",), "helm: sources and Helm releases", "kubernetes-helm"),
    (("kustomize", "kubectl"), "kustomize: sources", "kustomize"),
    (("ssh-keygen",), "approve, apply and report", "openssh"),
)


def missing_programs() -> Iterator[Finding]:
    for names, purpose, package in _PROGRAMS:
        if not any(map(shutil.which, names)):
            fix = f"Install it with your package manager. On conda-forge it is {package}."
            yield PROGRAM_MISSING.finding(
                f"{' or '.join(names)} is not on PATH. It is for {purpose}.", fix=fix, variant=package
            )
    if importlib.util.find_spec("authzed") is None:
        yield PROGRAM_MISSING.finding(
            "SpiceDB's client is not installed.", fix="Install Seatrial with the extra [spicedb]."
        )


async def try_sandbox(report: Report, progress: Progress) -> None:
    """It downloads nothing."""
    try:
        if is_at_hand():
            async with open_sandbox(None, progress) as sandbox:
                report.remarks.append(f"The sandbox starts, with Kubernetes {await sandbox.version()}.")
        else:
            await require_published()
            report.remarks.append("The sandbox's programs can be downloaded. The first `check` does, or --fill-cache.")
    except SeatrialError as error:
        report.findings.append(SANDBOX_UNAVAILABLE.finding(" ".join(str(error).split())))


async def fill_cache(versions: Sequence[str], report: Report, progress: Progress) -> None:
    for minor in [parse_minor(version) for version in versions] or [DEFAULT_MINOR]:
        binaries = await find_binaries(minor, progress)
        report.remarks.append(f"For Kubernetes 1.{minor}: {binaries.apiserver} and {binaries.etcd}")
    report.remarks.append(f"For a machine with no network, copy {cache_folder()} to its ~/.cache.")
    report.extra["cache"] = str(cache_folder())
