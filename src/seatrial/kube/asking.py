"""What several commands ask a server about itself."""

from seatrial.kube.client import METADATA_LIST, Client
from seatrial.kube.resources import CRDS, Resource
from seatrial.model.document import Json

_ACCESS_REVIEWS = Resource("authorization.k8s.io", "v1", "selfsubjectaccessreviews")


async def server_version(client: Client) -> str:
    return str((await client.get("/version")).get("gitVersion"))


async def crd_names(client: Client) -> list[str]:
    return [item["metadata"]["name"] async for item in client.items(CRDS.path(), accept=METADATA_LIST)]


async def is_allowed(client: Client, attributes: Json) -> bool:
    """`attributes` hold a `verb`, and a `path` or a `resource`. Asking stores nothing."""
    spec = {"nonResourceAttributes" if "path" in attributes else "resourceAttributes": attributes}
    reply = await client.request("POST", _ACCESS_REVIEWS.path(), {"spec": spec}, idempotent=True)
    return bool(reply.require("ask what this user may do")["status"]["allowed"])
