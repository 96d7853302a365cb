"""Keeps pods that were not compared out of users' own Services, without I/O.

Such pods keep their labels, since network policies and workload identity may select on those. They get a readiness gate
that nothing ever meets, so no Service counts them as endpoints. A candidate that passes is given pods without the gate.
So the pods that serve never need the operator to become ready.
"""

import copy
from collections.abc import Sequence

from seatrial.authz_operator.errors import BlockedError
from seatrial.authz_operator.names import GROUP, PODS_LABEL, SERVICE_LABEL
from seatrial.model.document import Json

_GATE = {"conditionType": f"{GROUP}/compared"}
_OWN_LABELS = {SERVICE_LABEL, PODS_LABEL}
# Pods behind the gate never count as available, so the usual rolling update would wait for them.
_REPLACE_AT_ONCE = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "100%", "maxSurge": 0}}


def is_gated(pod: Json) -> bool:
    """Takes a pod or a template."""
    return _GATE in pod["spec"].get("readinessGates", [])


def selecting(services: Sequence[Json], template: Json) -> list[Json]:
    """A Service that names the pods of one revision was made to reach just those, and is left out."""
    labels = template["metadata"]["labels"].items()
    return [
        service
        for service in services
        if (selector := service["spec"].get("selector")) and PODS_LABEL not in selector and selector.items() <= labels
    ]


def is_exposed(template: Json, services: Sequence[Json]) -> bool:
    """Tells whether a user's Service selects these pods, or one could be made for their labels at any time."""
    return bool(template["metadata"]["labels"].keys() - _OWN_LABELS or selecting(services, template))


def needs_gate(template: Json, services: Sequence[Json], live: Json | None) -> bool:
    """`live` is the Deployment. One that an earlier release made keeps its pods while no Service selects them."""
    if live and not is_gated(live["spec"]["template"]):
        return bool(selecting(services, template))
    return is_exposed(template, services)


def gated_template(template: Json, services: Sequence[Json]) -> Json:
    """A Service with publishNotReadyAddresses ignores the gate, so the labels that it selects on are left out."""
    gated = copy.deepcopy(template)
    gated["spec"]["readinessGates"] = [_GATE]
    for service in selecting(services, template):
        if not service["spec"].get("publishNotReadyAddresses"):
            continue
        if not (keys := service["spec"]["selector"].keys() - _OWN_LABELS):
            raise BlockedError(
                "ServiceBypassesGate",
                f"Service {service['metadata']['name']} would send clients to pods that were not compared, so none is "
                "started. Turn off its publishNotReadyAddresses, or let it select a label of spec.pod.labels.",
            )
        for key in keys:
            gated["metadata"]["labels"].pop(key, None)
    return gated


def gated(wanted: Json, services: Sequence[Json]) -> Json:
    """Returns an object of a workload, or a Job, as it must be until it has been compared."""
    if wanted["kind"] == "Service":
        # The pods of a dispatch ring must still find each other.
        return wanted | {"spec": wanted["spec"] | {"publishNotReadyAddresses": True}}
    if wanted["kind"] not in ("Deployment", "Job"):
        return wanted
    template = gated_template(wanted["spec"]["template"], services)
    return replaced_at_once(wanted | {"spec": wanted["spec"] | {"template": template}})


def is_replaced_at_once(deployment: Json) -> bool:
    return bool(deployment["spec"].get("strategy") == _REPLACE_AT_ONCE)


def replaced_at_once(wanted: Json) -> Json:
    if wanted["kind"] != "Deployment":
        return wanted
    return wanted | {"spec": wanted["spec"] | {"strategy": _REPLACE_AT_ONCE}}
