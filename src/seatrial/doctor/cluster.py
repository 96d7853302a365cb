"""Whether a cluster answers, and what it lets this user do. Asking that stores nothing."""

import asyncio
from collections.abc import Iterator, Sequence

from seatrial.kube.asking import is_allowed, server_version
from seatrial.kube.client import Client, Retries
from seatrial.kube.kubeconfig import connect
from seatrial.kube.roles import PATHS, ROLES, Grant, grants_for
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Report, Severity
from seatrial.model.rules.doctor import CLUSTER_UNREACHABLE, PERMISSION_MISSING
from seatrial.model.text import listing

_Question = frozenset[tuple[str, str]]


async def try_cluster(
    options: ClusterOptions, commands: Sequence[str], resources: Sequence[str], report: Report
) -> None:
    """With no `commands` it looks at all, and nothing is an error."""
    needed = Severity.ERROR if commands else Severity.WARNING
    try:
        async with Client(connect(options), Retries(attempts=2), timeout=15) as client:
            report.remarks.append(
                f"Cluster {client.connection.name} answers, with Kubernetes {await server_version(client)}."
            )
            grants = {command: list(grants_for(command, resources)) for command in commands or ROLES}
            questions = list({one for own in grants.values() for grant in own for one in _questions(grant)})
            answers = dict(
                zip(questions, await asyncio.gather(*(is_allowed(client, dict(one)) for one in questions)), strict=True)
            )
    except SeatrialError as error:
        report.findings.append(CLUSTER_UNREACHABLE.finding(" ".join(str(error).split()), severity=needed))
        return
    allowed = report.extra["allowed"] = []
    for command, own in grants.items():
        lacking: dict[str, list[str]] = {}
        for grant in own:
            if denied := [_words(one) for one in _questions(grant) if not answers[one]]:
                lacking.setdefault(grant.otherwise, []).extend(denied)
        allowed += [command] * ("" not in lacking)
        fix = f"Have this role bound to you: seatrial doctor --for {command} --print-role" + "".join(
            f" --resource '{one}'" for one in resources
        )
        for otherwise, denied in lacking.items() if commands or "" not in lacking else [("", lacking[""])]:
            message = (
                f"`{command}` {'can use' if otherwise else 'needs'} {listing(denied, 3)}."
                + f" Without it, {otherwise}." * bool(otherwise)
            )
            severity = Severity.INFO if otherwise else needed
            report.findings.append(PERMISSION_MISSING.finding(message, fix=fix, severity=severity, variant=message))
    report.remarks += [f"On {listing(resources)}, you may run: {', '.join(allowed) or 'none of them'}."]


def _questions(grant: Grant) -> Iterator[_Question]:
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
                yield frozenset(
                    ({"path": resource} if grant.group == PATHS else place | {"name": name}).items() | {("verb", verb)}
                )


def _words(question: _Question) -> str:
    asked = dict(question)
    resource = asked.get("path") or ".".join(filter(None, [asked["resource"], asked["group"]]))
    return f"{asked['verb']} on {'/'.join(filter(None, [resource, asked.get('subresource')]))}"
