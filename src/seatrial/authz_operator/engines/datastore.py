"""The interface of an engine that keeps its schema and relationships in a datastore, and what such engines share.

The planner and the steps of a rollout know such an engine only through these protocols.
"""

import re
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from seatrial.authz.datastore import DatastoreService
from seatrial.authz.engine import Endpoint
from seatrial.authz_operator.engines import pods
from seatrial.authz_operator.engines.pods import PodBuilder
from seatrial.authz_operator.names import job_label
from seatrial.authz_operator.revision import Release, RevisionData, ServiceRevision
from seatrial.authz_operator.sources import DeclaredSources, Files
from seatrial.authz_operator.spec import DatastoreSettings
from seatrial.authz_operator.status import Datastore, Inspection
from seatrial.model.document import Json

# The key of the pods' Secret that holds the datastore's URI.
DATASTORE_URI = "datastore"


@dataclass(frozen=True, repr=False)
class UpgradeInput:
    sources: DeclaredSources
    serving: RevisionData | None
    # What is known of the datastore that serves.
    datastore: Datastore
    # What an Inspector found, once a step of this rollout has asked for one.
    inspection: Inspection | None = None
    # Pods that the operator did not make serve from the datastore.
    is_adopting: bool = False

    @property
    def has_other_uri(self) -> bool:
        """Tells whether the declared URI names another datastore than the one that serves."""
        settings = self.sources.spec.datastore
        if not (self.serving and settings):
            return False
        declared = self.sources.value(settings.secret, "datastore_uri")
        return not is_same_datastore(declared, self.serving.files[DATASTORE_URI])


class Inspector(Protocol):
    """Asks the engine's program about the datastore, in a pod that migrates nothing."""

    @property
    def advice(self) -> str:
        """What to do if it never tells."""

    def template(self, builder: PodBuilder, name: str) -> Json: ...

    def read(self, log: str, is_ready: bool) -> Inspection | None:
        """Takes the output of all the engine's containers. Returns None while that does not tell."""


class UpgradeStep(NamedTuple):
    """The next pods on the way to the declared version."""

    release: Release
    image: str
    # False for a release on the way there.
    is_last: bool = True
    # The states that the Job takes the datastore through, ending with `release.migration`. If empty, no Job runs.
    migrations: tuple[str, ...] = ()
    # The pods use another datastore than those that serve.
    is_moved: bool = False
    # If set, nothing is rolled out yet: it runs in `image`, and `next_step` is called again with what it found.
    inspector: Inspector | None = None


class DatastorePods(Protocol):
    """`name` is that of the Deployment, and of the Secret that holds the builder's files."""

    def template(self, name: str) -> Json: ...

    def companions(self, name: str) -> list[Json]:
        """Returns whole objects, without metadata, that the pods need beside them."""

    def job(self, name: str) -> Json:
        """Returns what `migration_job` returns."""

    def scratch(self, name: str) -> Json:
        """Returns pods labelled `scratch_name(name)`, with the same engine on a datastore in memory."""


class DatastoreEngine(Protocol):
    IMAGE: str
    PORTS: dict[str, int]
    # What messages call the schema.
    SCHEMA: str
    # What to know before a failed migration is tried again.
    AFTER_FAILED_MIGRATION: str

    def schema_of(self, files: Files) -> str:
        """Returns the text that `write_schema` takes, from the files of spec.policy."""

    def next_step(self, inputs: UpgradeInput) -> UpgradeStep:
        """Raises RefusedError unless the whole way to the declared version is open."""

    def pods_of(self, builder: PodBuilder, release: Release) -> DatastorePods:
        """Checks the spec, and adds the credentials to `builder`: DATASTORE_URI, and TOKEN for the operator."""

    def startup_objects(self, revision: ServiceRevision, datastore: Datastore, is_unconfirmed: bool) -> list[Json]:
        """Returns objects, without metadata, that let pods restart in any state that `datastore` may be in.

        Pods that `is_unconfirmed` must prove their migration, and should start on nothing else.
        """

    def migrations_begun(self, log: str) -> list[str]:
        """Returns the states that the Job's log says it has set out for, if pods must know them to restart."""

    def why_not_back(self, target: ServiceRevision, serving: ServiceRevision, datastore: Datastore) -> str:
        """Says why `target` cannot serve from this datastore again, and what to do. It is empty if it can."""

    def connect(self, endpoint: Endpoint, revision: ServiceRevision) -> AbstractAsyncContextManager[DatastoreService]:
        """`revision.settings` holds the engine's part of the spec."""


def migration_job(
    builder: PodBuilder, name: str, settings: DatastoreSettings, args: list[str], uri: str, without: Iterable[str]
) -> Json:
    """Returns the pod's template, and the annotations of its ServiceAccount if it has one of its own.

    `uri` is the variable for the datastore's URI. The Job does not get the variables in `without`.
    """
    migration, pod = settings.migration, builder.spec.pod
    variables = builder.variables(name, without=[*without, uri] if migration.secret else without)
    if migration.secret:
        variables.append(pods.from_secret(uri, migration.secret, "datastore_uri"))
    template = job_template(builder, name, {"args": args, "env": variables})
    if pod.service_account_name and not (migration.secret or migration.service_account_annotations):
        return {"template": template}
    template["spec"]["serviceAccountName"] = job_label(builder.service)
    return {"template": template, "account": migration.service_account_annotations}


def job_template(builder: PodBuilder, name: str, container: Json) -> Json:
    template = builder.template(job_label(builder.service), name, container, has_files=False)
    template["spec"]["restartPolicy"] = "Never"
    # A mesh's proxy would keep the pod, and its credentials, alive.
    template["metadata"]["labels"]["sidecar.istio.io/inject"] = "false"
    template["metadata"]["annotations"] = builder.spec.pod.annotations | {"linkerd.io/inject": "disabled"}
    return template


def is_same_datastore(first_uri: bytes, second_uri: bytes) -> bool:
    return _without_credentials(first_uri) == _without_credentials(second_uri)


def _without_credentials(uri: bytes) -> list[bytes]:
    """Takes a URL, MySQL's DSN or PostgreSQL's keywords. Of the options, only those that select a database stay."""
    address = b"" if re.match(rb"\s*\w+=", uri) else uri.strip().rpartition(b"@")[2].partition(b"?")[0]
    # The scheme is still there if the URL has no user.
    return [address.rpartition(b"://")[2], *sorted(re.findall(rb"\b(?:host|port|dbname|search_path)=[^\s&]+", uri))]
