"""Helm's own records of a release. They hold its values, so nothing of them is kept or shown."""

from dataclasses import dataclass

from seatrial.kube.client import METADATA_LIST, Client
from seatrial.kube.resources import Resource
from seatrial.model.document import Json, canonical, mapping
from seatrial.storage.dependants.helm_releases import decode_release
from seatrial.upgrade.formats.plan import digest_of

SECRETS = Resource("", "v1", "secrets")
RELEASE_NAME, RELEASE_NAMESPACE = "meta.helm.sh/release-name", "meta.helm.sh/release-namespace"


@dataclass(frozen=True)
class Revision:
    namespace: str
    release: str
    number: int
    status: str
    secret: str

    async def read(self, client: Client) -> Json:
        return decode_release(await client.get(SECRETS.path(self.namespace, self.secret)))


async def revisions(client: Client, namespace: str | None, release: str | None) -> list[Revision]:
    """Oldest first. With no `release`, the deployed revision of each."""
    selector = f"owner=helm,name={release}" if release else "owner=helm,status=deployed"
    found = []
    async for item in client.items(SECRETS.path(namespace), params={"labelSelector": selector}, accept=METADATA_LIST):
        metadata, labels = item["metadata"], item["metadata"]["labels"]
        found.append(
            Revision(metadata["namespace"], labels["name"], int(labels["version"]), labels["status"], metadata["name"])
        )
    return sorted(found, key=lambda revision: revision.number)


async def deployed(client: Client, namespace: str, release: str) -> Revision | None:
    return next(
        (one for one in reversed(await revisions(client, namespace, release)) if one.status == "deployed"), None
    )


def fingerprint(record: Json) -> str:
    """The same for a revision and for a rollback to it."""
    return digest_of(canonical([record.get("manifest"), mapping(record.get("config"))]))


def release_of(data: Json) -> tuple[str, str] | None:
    """The namespace and the name of the release that manages a live object."""
    annotations = mapping(data["metadata"].get("annotations"))
    return (annotations.get(RELEASE_NAMESPACE, ""), annotations[RELEASE_NAME]) if RELEASE_NAME in annotations else None


def owned_by(data: Json, namespace: str, release: str) -> Json:
    """With the marks without which Helm refuses to take an object over."""
    metadata = data["metadata"]
    labels = mapping(metadata.get("labels")) | {"app.kubernetes.io/managed-by": "Helm"}
    annotations = mapping(metadata.get("annotations")) | {RELEASE_NAME: release, RELEASE_NAMESPACE: namespace}
    return data | {"metadata": metadata | {"labels": labels, "annotations": annotations}}
