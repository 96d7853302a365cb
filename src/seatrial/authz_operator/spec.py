"""What users declare. The CRD is generated from these models, so the API server enforces the same rules."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from seatrial.authz import EngineName
from seatrial.model.document import Json
from seatrial.model.user_files import Strict

Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)]
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
Duration = Annotated[str, Field(pattern=r"^([0-9]{1,6}(\.[0-9]+)?(h|ms|m|s))+$", max_length=32)]
Port = Annotated[int, Field(ge=1, le=65535)]


def _rule(rule: str, message: str) -> Callable[[Json], None]:
    return lambda schema: schema.update({"x-kubernetes-validations": [{"rule": rule, "message": message}]})


_IMMUTABLE = _rule("self == oldSelf", "cannot be changed; make another AuthorizationService")


class _SpecModel(Strict):
    model_config = ConfigDict(use_attribute_docstrings=True)


class SecretRef(_SpecModel):
    secret: Name


class Bundle(_SpecModel):
    url: str = Field(pattern=r"^https?://[^@?#\s]+$", max_length=2048)
    """A .tar.gz of the files, of at most 1 MiB."""
    digest: Digest
    """The SHA-256 of that download."""
    secret: Name | None = None
    """A Secret whose key `token` is sent as a bearer token."""


class Source(_SpecModel):
    model_config = ConfigDict(
        json_schema_extra=_rule(
            "[has(self.configMap), has(self.secret), has(self.bundle)].exists_one(given, given)",
            "give one of configMap, secret and bundle",
        )
    )
    config_map: Name | None = None
    secret: Name | None = None
    bundle: Bundle | None = None


class Tls(_SpecModel):
    secret: Name
    """A Secret with tls.crt and tls.key, and ca.crt unless the certificate signs itself."""
    server_name: Name | None = None
    """A name in the certificate, which the operator verifies. Default: NAME.NAMESPACE.svc"""


class _KubernetesModel(_SpecModel):
    """Only the fields that the operator reads are named. The API server checks the rest, in a dry run."""

    model_config = ConfigDict(extra="allow")


class KeyToPath(_KubernetesModel):
    key: str
    path: str


class ConfigMapVolume(_KubernetesModel):
    name: Name
    items: list[KeyToPath] = Field(default=[])
    optional: bool = False


class SecretVolume(_KubernetesModel):
    secret_name: Name
    items: list[KeyToPath] = Field(default=[])
    optional: bool = False


class Volume(_KubernetesModel):
    name: Name
    mount_path: str | None = None
    """Where the engine's container has it. It is short for an entry of pod.volumeMounts."""
    config_map: ConfigMapVolume | None = None
    secret: SecretVolume | None = None


class VolumeMount(_KubernetesModel):
    name: Name
    mount_path: str


class ContainerPort(_KubernetesModel):
    container_port: Port
    name: str | None = None


class Sidecar(_KubernetesModel):
    name: Name
    image: str
    ports: list[ContainerPort] = Field(default=[])
    volume_mounts: list[VolumeMount] = Field(default=[])


class ServicePort(_KubernetesModel):
    name: Name
    """A port with the name or the number of one that the Service has anyway replaces it."""
    port: Port
    target_port: int | str | None = Field(None, json_schema_extra={"x-kubernetes-int-or-string": True})
    """Default: where the port that it replaces leads, or else the same number."""


class Service(_SpecModel):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] | None = None
    """Default: ClusterIP, or the type of an adopted Service."""
    ports: list[ServicePort] = Field(default=[])
    """Further ports, beside the engine's."""
    annotations: dict[str, str] = Field(default={})
    """Such as those that keep a load balancer internal."""


class Pod(_SpecModel):
    labels: dict[str, str] = Field(default={})
    annotations: dict[str, str] = Field(default={})
    node_selector: dict[str, str] = Field(default={})
    tolerations: list[dict[str, Any]] = Field(default=[])
    affinity: dict[str, Any] = Field(default={})
    topology_spread_constraints: list[dict[str, Any]] = Field(default=[])
    priority_class_name: Name | None = None
    service_account_name: Name | None = None
    image_pull_secrets: list[dict[str, str]] = Field(default=[])
    security_context: dict[str, Any] = Field(default={})
    """Replaces the default, which meets the restricted Pod Security level as user 65532."""
    volumes: list[Volume] = Field(default=[])
    """Further volumes, also of a migration's Job."""
    volume_mounts: list[VolumeMount] = Field(default=[])
    """Further mounts of the engine's container."""
    sidecars: list[Sidecar] = Field(default=[])
    """Containers that start before the engine and end after it, also in a migration's Job."""
    ports: list[ContainerPort] = Field(default=[])
    """Further ports of the engine's container."""

    @property
    def mounts(self) -> list[VolumeMount]:
        """All that the engine's container mounts of `volumes`."""
        short = [{"name": one.name, "mountPath": one.mount_path} for one in self.volumes if one.mount_path]
        return [*map(VolumeMount.model_validate, short), *self.volume_mounts]


class Timing(_SpecModel):
    start_timeout: Duration = "5m"
    """How long a candidate may take to give its first decision. Default: 5m"""
    watch: Duration = "20s"
    """How long after the switch a failure is rolled back. Default: 20s"""
    drain: Duration = "10s"
    """How long pods are kept once they are no longer needed. Default: 10s"""
    recheck: Duration = "5m"
    """How often the serving revision is asked its requests again. Default: 5m"""


class Migration(_SpecModel):
    secret: Name | None = None
    """A Secret whose datastore_uri only the Job gets. Default: the pods' own."""
    service_account_annotations: dict[str, str] = Field(default={})
    """For the ServiceAccount NAME-migration, which exists only while a migration runs."""
    flags: list[str] = Field(default=[])


class DatastoreSettings(_SpecModel):
    secret: Name
    migration: Migration = Migration()
    scratch_limit: int = Field(1_000_000, ge=1)
    """The most relationships to copy into memory when a schema is tried. Default: 1000000"""


class SpiceDb(DatastoreSettings):
    datastore: Literal["postgres", "cockroachdb", "mysql", "spanner"] = Field(json_schema_extra=_IMMUTABLE)
    secret: Name
    """A Secret with datastore_uri and preshared_key."""
    update_graph: Source
    """One file, in the format of the official operator's update-graph.yaml."""
    channel: str | None = None
    """Default: the graph's default channel for the datastore."""
    dispatch: bool | None = None
    """Whether the pods of a revision share work, which they do without TLS. Default: true, unless tls is set."""


class OpenFga(DatastoreSettings):
    datastore: Literal["postgres", "mysql"] = Field(json_schema_extra=_IMMUTABLE)
    secret: Name
    """A Secret with datastore_uri and preshared_key."""
    store: str = Field(pattern=r"^[A-Za-z0-9 ./^_&@-]+$", min_length=3, max_length=64, json_schema_extra=_IMMUTABLE)
    """The name or id of the store that gets the model. A store that has this name is created if there is none."""
    scratch_limit: int = Field(20_000, ge=1)
    """The most tuples to copy into memory for a new model. Only those that the requests reach count. Default: 20000"""


class ServiceSpec(_SpecModel):
    model_config = ConfigDict(
        title="Spec",
        json_schema_extra={
            "x-kubernetes-validations": [
                {
                    "rule": f"(self.engine == '{name}') == has(self.{name})",
                    "message": f"the engine {name}, and no other, needs spec.{name}",
                }
                for name in ("spicedb", "openfga")
            ]
        },
    )
    engine: EngineName = Field(json_schema_extra=_IMMUTABLE)
    version: str = Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=128)
    image: str | None = Field(None, pattern=r"^\S+$")
    """The version is its tag, unless it has a tag or a digest. Its entrypoint is the engine."""
    replicas: int | None = Field(None, ge=0)
    """If it is not set, the operator leaves the Deployment's count to an autoscaler."""
    policy: Source
    """Rego and data, Cerbos's policies, SpiceDB's schema, or OpenFGA's model."""
    decisions: Source
    """The requests that every change is compared on, as `seatrial authz compare` reads them."""
    promote: str | None = Field(None, max_length=128)
    """Accepts the one set of held differences that has this digest."""
    adopt: bool = False
    """Take over an existing Service of this name, once its decisions are matched."""
    paused: bool = False
    """Neither roll out nor repair."""
    flags: list[str] = Field(default=[])
    """Further flags for the engine, each as --name or --name=value."""
    config: dict[str, Any] = Field(default={})
    """The content of OPA's or Cerbos's configuration file."""
    env: SecretRef | None = None
    """Each key of this Secret becomes an environment variable."""
    token: SecretRef | None = None
    """The key `token` of this Secret is the operator's bearer token, for an OPA that authenticates its clients."""
    tls: Tls | None = None
    resources: dict[str, Any] = Field(default={})
    pod: Pod = Pod()
    service: Service = Service()
    rollout: Timing = Timing()
    spicedb: SpiceDb | None = None
    openfga: OpenFga | None = None

    @property
    def datastore(self) -> SpiceDb | OpenFga | None:
        """The engine's own settings, if it has a datastore."""
        return self.spicedb or self.openfga
