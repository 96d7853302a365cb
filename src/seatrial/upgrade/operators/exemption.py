"""Lets our own writes past an operator's admission webhooks, while it is stopped or not to be trusted.

Everyone else's writes still go to the webhooks, and fail or pass as their failurePolicy says.
"""

import json
from collections.abc import AsyncIterator
from functools import partial

from seatrial.kube.resources import Resource
from seatrial.model.document import Json, mapping
from seatrial.upgrade.formats.plan import Ref
from seatrial.upgrade.operators.resources import Resources, ref_of

CONDITION = "seatrial.dev/upgrade"
_GROUP = "admissionregistration.k8s.io"
_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


async def user_name(resources: Resources) -> str | None:
    """None before Kubernetes 1.28, where asking would be forbidden."""
    if not await resources.served("authentication.k8s.io/v1", "SelfSubjectReview"):
        return None
    reply = await resources.client.request("POST", _WHO_AM_I, {}, idempotent=True)
    return str(reply.require("ask who we are")["status"]["userInfo"]["username"])


async def exempt(resources: Resources, workloads: list[Json]) -> None:
    async for configuration in _configurations(resources):
        served = [one["name"] for one in configuration["webhooks"] if await _is_served_by(resources, one, workloads)]
        if served and (user := await user_name(resources)):
            condition = {"name": CONDITION, "expression": f"request.userInfo.username != {json.dumps(user)}"}
            await resources.edit(ref_of(configuration), partial(_with_condition, served, condition))


async def end_exemption(resources: Resources) -> None:
    async for configuration in _configurations(resources):
        if _with_condition([], {}, configuration):
            await resources.edit(ref_of(configuration), partial(_with_condition, [], {}))


async def _configurations(resources: Resources) -> AsyncIterator[Json]:
    for kind in ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"):
        resource = Resource(_GROUP, "v1", kind.lower() + "s")
        async for item in resources.client.items(resource.path()):
            yield {"apiVersion": resource.api_version, "kind": kind, "webhooks": []} | item


async def _is_served_by(resources: Resources, webhook: Json, workloads: list[Json]) -> bool:
    named = mapping(webhook["clientConfig"].get("service"))
    nearby = [one for one in workloads if one["metadata"]["namespace"] == named.get("namespace")]
    if not nearby:
        return False
    service = await resources.get(
        Ref(api_version="v1", kind="Service", namespace=named["namespace"], name=named["name"])
    )
    selector = mapping(service and service["spec"].get("selector")).items()
    return any(selector and selector <= one["spec"]["template"]["metadata"]["labels"].items() for one in nearby)


def _with_condition(names: list[str], condition: Json, live: Json) -> Json | None:
    webhooks = []
    for webhook in live.get("webhooks") or []:
        conditions = [one for one in webhook.get("matchConditions") or [] if one["name"] != CONDITION]
        conditions += [condition] * (webhook["name"] in names)
        rest = {key: value for key, value in webhook.items() if key != "matchConditions"}
        webhooks.append(rest | ({"matchConditions": conditions} if conditions else {}))
    return None if webhooks == (live.get("webhooks") or []) else {"webhooks": webhooks}
