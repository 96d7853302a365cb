"""Every reason for which `apply` refuses. Nothing here writes to the cluster."""

import os
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path

from seatrial.kube.client import Client
from seatrial.model.errors import InputError
from seatrial.model.findings import Finding
from seatrial.model.rules.upgrade import APPROVAL_MISSING, CLUSTER_DIFFERS, OUTSIDE_WINDOW, PIN_CHANGED
from seatrial.model.text import count
from seatrial.sources.spec import SourceOptions
from seatrial.upgrade.formats.plan import Plan, digest_of
from seatrial.upgrade.formats.request import Request
from seatrial.upgrade.formats.signatures import Approval
from seatrial.upgrade.halting import HaltError, halt_on
from seatrial.upgrade.operators.helm import helm_program
from seatrial.upgrade.operators.helm_records import fingerprint, revisions
from seatrial.upgrade.operators.materials import Materials, copy_chart, read_secrets
from seatrial.upgrade.planning.inputs import identify


def missing_approvals(plan: Plan, approved: Mapping[str, Approval], signatures: int) -> list[Finding]:
    present = (
        f"none of {count(signatures, 'signature')} beside it is theirs for these bytes"
        if signatures
        else "it has no signature"
    )
    missing = [signer for signer in plan.signers if signer not in approved]
    return [
        APPROVAL_MISSING.finding(
            f"{signer} has not approved the plan: {present}.", variant=signer, extra={"signer": signer}
        )
        for signer in missing
    ]


def out_of_time(plan: Plan) -> list[Finding]:
    now, window = datetime.now(UTC), plan.window
    causes = (
        [f"The window is from {window.start.isoformat()} to {window.end.isoformat()}."]
        if window and not window.start <= now < window.end
        else []
    )
    expired = [one for one in plan.exceptions if date.fromisoformat(one["expires"]) < now.date()]
    causes += [f"An exception by {one['owner']} expired on {one['expires']}." for one in expired]
    return [OUTSIDE_WINDOW.finding(cause, variant=cause) for cause in causes]


async def require_cluster(client: Client, plan: Plan) -> None:
    if (await identify(client)).uid != plan.cluster.uid:
        message = f"{client.connection.name} is not the cluster that the plan knows as {plan.cluster.context}."
        raise HaltError(CLUSTER_DIFFERS.finding(message))


async def changed_release(client: Client, plan: Plan) -> list[Finding]:
    delivery = plan.hops[0].operator
    if not (delivery and delivery.installed):
        return []
    last = (await revisions(client, delivery.namespace, delivery.release))[-1:]
    if last and last[0].status == "deployed" and fingerprint(await last[0].read(client)) == delivery.installed:
        return []
    return [
        CLUSTER_DIFFERS.finding(
            f"The Helm release {delivery.namespace}/{delivery.release} has changed since the plan was made."
        )
    ]


def pinned_materials(plan: Plan, path: Path, scratch: Path) -> list[Materials]:
    """Read again, for each hop. Raises HaltError unless they are what was signed."""
    if not any(hop.operator and hop.operator.pins for hop in plan.hops):
        return [Materials() for _ in plan.hops]
    file = Path(os.path.normpath(path.parent / plan.upgrade_file))
    if not file.is_file() or digest_of(file.read_bytes()) != plan.upgrade_digest:
        raise HaltError(PIN_CHANGED.finding(f"{file}, which names what is pinned, has changed or is gone."))
    found = []
    for index, (hop, source) in enumerate(zip(plan.hops, Request.load(file).sources[1:], strict=True)):
        delivery, materials = hop.operator, Materials()
        if delivery and delivery.pins:
            try:
                if delivery.by == "helm":
                    helm_program()
                    materials = copy_chart(source, scratch / f"release-{index}", file.parent)
                else:
                    options = SourceOptions(kube_version=plan.cluster.kubernetes)
                    options = (
                        replace(options, release=(delivery.namespace, delivery.release))
                        if delivery.release
                        else options
                    )
                    materials = read_secrets(source, options, file.parent)
            except InputError as error:
                raise HaltError(PIN_CHANGED.finding(f"What {hop.release} pins cannot be read: {error}")) from None
            changed = sorted({name for name, _ in materials.pins.items() ^ delivery.pins.items()})
            halt_on(
                PIN_CHANGED.finding(f"In {hop.release}, {name} is not what was signed.", variant=name)
                for name in changed
            )
        found.append(materials)
    return found
