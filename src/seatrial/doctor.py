"""The checks of `seatrial doctor`: programs, the sandbox, confinement, and what the cluster lets this user do.

Nothing is stored in the cluster.
"""

import asyncio
import contextlib
import importlib.util
import shutil
from collections.abc import Iterator, Sequence

from seatrial.kube.client import Client, Retries
from seatrial.kube.discovery import is_allowed, server_version
from seatrial.kube.kubeconfig import resolve_target
from seatrial.kube.roles import PATHS, ROLES, Grant, grants_for
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding, Report, Severity
from seatrial.model.progress import Progress
from seatrial.model.rules.doctor import (
    CLUSTER_UNREACHABLE,
    CONFINEMENT_UNAVAILABLE,
    PERMISSION_MISSING,
    PROGRAM_MISSING,
    SANDBOX_UNAVAILABLE,
)
from seatrial.model.text import join_names
from seatrial.pods import machine
from seatrial.pods.namespaces import open_namespaces
from seatrial.pods.network import open_network
from seatrial.pods.status import CannotRunError, Limits
from seatrial.programs.conda import cache_folder
from seatrial.sandbox.binaries import (
    DEFAULT_MINOR,
    find_binaries,
    find_controller_manager,
    is_available_offline,
    parse_minor,
    require_published,
)
from seatrial.sandbox.session import open_sandbox

# Each entry has the names of which any one will do, what it is for, and its package on conda-forge.
_PROGRAMS = (
    (("git",), "git: sources and --changed-since", "git"),
    (("helm",), "helm: sources and Helm releases", "kubernetes-helm"),
    (("kustomize", "kubectl"), "kustomize: sources", "kustomize"),
    (("ssh-keygen",), "approve, apply and report", "openssh"),
)
_AccessReview = frozenset[tuple[str, str]]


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


async def check_sandbox(report: Report, progress: Progress) -> None:
    """It downloads nothing."""
    try:
        if is_available_offline():
            async with open_sandbox(None, progress) as sandbox:
                report.remarks.append(f"The sandbox starts, with Kubernetes {await sandbox.version()}.")
        else:
            await require_published()
            report.remarks.append("The sandbox's programs can be downloaded. The first `check` does, or --fill-cache.")
    except SeatrialError as error:
        report.findings.append(SANDBOX_UNAVAILABLE.finding(" ".join(str(error).split())))


async def check_confinement(report: Report) -> None:
    """It makes a pod's namespaces and network, and downloads nothing."""
    try:
        machine.require_linux()
        if bwrap := machine.installed_bwrap():
            async with (
                open_namespaces(bwrap, Limits(), {}) as gateway,
                open_namespaces(bwrap, Limits(), {}) as pod,
                open_network(gateway) as network,
                network.attach(pod, network.new_address(), ""),
            ):
                report.remarks.append("Images can be confined, for --run-operator.")
        elif refusal := machine.refusing_setting():
            raise refusal
    except CannotRunError as error:
        message = f"--run-operator cannot run an operator: {error}."
        report.findings.append(CONFINEMENT_UNAVAILABLE.finding(message, fix=error.fix))


async def fill_cache(versions: Sequence[str], report: Report, progress: Progress) -> None:
    for minor in [parse_minor(version) for version in versions] or [DEFAULT_MINOR]:
        binaries = await find_binaries(minor, progress)
        report.remarks.append(f"For Kubernetes 1.{minor}: {binaries.apiserver} and {binaries.etcd}")
        # Folders of envtest have none, and a check of CRDs alone needs none.
        with contextlib.suppress(SeatrialError):
            report.remarks[-1] += f", and {await find_controller_manager(binaries, progress)}"
    try:
        bwrap, crane = await machine.find_bwrap(progress), await machine.find_crane(progress)
        report.remarks.append(f"For --run-operator: {bwrap} and {crane}")
    except CannotRunError as error:
        report.remarks.append(f"Nothing for --run-operator: {error}.")
    report.remarks.append(f"For a machine with no network, copy {cache_folder()} to its ~/.cache.")
    report.extra["cache"] = str(cache_folder())


async def check_cluster(
    options: ClusterOptions, commands: Sequence[str], resources: Sequence[str], report: Report
) -> None:
    """With no `commands` it looks at all, and nothing is an error."""
    needed = Severity.ERROR if commands else Severity.WARNING
    try:
        async with Client(resolve_target(options), Retries(attempts=2), timeout=15) as client:
            report.remarks.append(
                f"Cluster {client.target.name} answers, with Kubernetes {await server_version(client)}."
            )
            grants = {command: list(grants_for(command, resources)) for command in commands or ROLES}
            reviews = list({one for own in grants.values() for grant in own for one in _access_reviews(grant)})
            replies = await asyncio.gather(*(is_allowed(client, dict(one)) for one in reviews))
            answers = dict(zip(reviews, replies, strict=True))
    except SeatrialError as error:
        report.findings.append(CLUSTER_UNREACHABLE.finding(" ".join(str(error).split()), severity=needed))
        return
    allowed = report.extra["allowed"] = []
    for command, own in grants.items():
        lacking: dict[str, list[str]] = {}
        for grant in own:
            if denied := [_describe(one) for one in _access_reviews(grant) if not answers[one]]:
                lacking.setdefault(grant.otherwise, []).extend(denied)
        # A grant with no `otherwise` is one that the command cannot do without.
        if "" not in lacking:
            allowed.append(command)
        elif not commands:
            lacking = {"": lacking[""]}
        flags = "".join(f" --resource '{one}'" for one in resources)
        fix = f"Have this role bound to you: seatrial doctor --for {command} --print-role{flags}"
        for otherwise, denied in lacking.items():
            rights = join_names(denied, 3)
            if otherwise:
                message, severity = f"`{command}` can use {rights}. Without it, {otherwise}.", Severity.INFO
            else:
                message, severity = f"`{command}` needs {rights}.", needed
            report.findings.append(PERMISSION_MISSING.finding(message, fix=fix, severity=severity, variant=message))
    report.remarks += [f"On {join_names(resources)}, you may run: {', '.join(allowed) or 'none of them'}."]


def _access_reviews(grant: Grant) -> Iterator[_AccessReview]:
    for resource in grant.resources:
        plural, _, subresource = resource.partition("/")
        place = {
            "group": grant.group,
            "resource": plural,
            "subresource": subresource,
            "namespace": grant.namespace or "",
        }
        for verb in grant.verbs:
            for name in grant.names or ("",):
                attributes = {"path": resource} if grant.group == PATHS else place | {"name": name}
                yield frozenset((attributes | {"verb": verb}).items())


def _describe(review: _AccessReview) -> str:
    asked = dict(review)
    resource = asked.get("path") or ".".join(filter(None, [asked["resource"], asked["group"]]))
    return f"{asked['verb']} on {'/'.join(filter(None, [resource, asked.get('subresource')]))}"
