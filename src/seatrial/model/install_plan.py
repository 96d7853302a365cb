"""The part of a plan that an installer carries out. It is a stored format: its field names are the plan's keys."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, PlainSerializer, PlainValidator

from seatrial.model.document import Json, ObjectRef, digest_of
from seatrial.model.user_files import Strict


class PlanModel(Strict):
    model_config = ConfigDict(populate_by_name=True)


class Ref(PlanModel):
    api_version: str
    kind: str
    namespace: str | None = None
    name: str


def _decode(value: Any) -> ObjectRef:
    if isinstance(value, ObjectRef):
        return value
    ref = Ref.model_validate(value)
    return ObjectRef(ref.api_version, ref.kind, ref.namespace, ref.name)


def _encode(ref: ObjectRef) -> Ref:
    return Ref.model_validate(ref, from_attributes=True)


# The code sees an ObjectRef, and the file holds a Ref.
StoredRef = Annotated[ObjectRef, PlainValidator(_decode, json_schema_input_type=Ref), PlainSerializer(_encode)]


class InstallPlan(PlanModel):
    """How a release's operator gets into the cluster. `hand` means that Seatrial has no way of its own."""

    by: Literal["helm", "manifests", "gitops", "hand"]
    # Where the release's objects go, unless they name a namespace.
    namespace: str
    release: str | None = None
    # Where Helm's records are, if not in `namespace`.
    storage_namespace: str | None = None
    # A digest of the Helm release that the plan starts from.
    installed: str | None = None
    # False keeps the installed release's values, under those of the Upgrade file. Format 1 does not say.
    reset_values: bool | None = None
    # The version of the Helm that rendered the chart, and that the upgrade was rehearsed with.
    helm: str | None = None
    timeout: str = "5m"
    # Of both releases.
    workloads: list[StoredRef] = []
    writes: list[StoredRef] = []
    # All that the step may delete.
    removes: list[StoredRef] = []
    # What leaves the release and stays in the cluster, because it holds data.
    keeps: list[StoredRef] | None = None
    # The objects of a chart's upgrade hooks, which Helm deletes and creates again.
    hooks: list[StoredRef] | None = None
    # Only format 1 embeds manifests, and names the images of each workload.
    manifests: list[Json] | None = None
    images: dict[str, list[str]] | None = None
    # By workload, a digest of the names of its images.
    image_pins: dict[str, str] | None = None
    # By what is pinned, its digest.
    pins: dict[str, str] = {}
    # What a chart is told of the cluster, where Seatrial renders it and applies the manifests.
    api_versions: list[str] | None = None
    # The CRDs that the chart has in its templates.
    templated: list[str] = []

    @property
    def release_key(self) -> str:
        """Returns NAMESPACE/NAME of Helm's records."""
        return f"{self.storage_namespace or self.namespace}/{self.release}"

    @property
    def image_digests(self) -> dict[str, str]:
        """Returns them by workload, whichever format the plan has."""
        return self.image_pins or {name: digest_of_images(own) for name, own in (self.images or {}).items()}


def digest_of_images(images: list[str]) -> str:
    return digest_of(" ".join(sorted(images)).encode())
