"""What SpiceDB says about its migrations: their order, and where a datastore is."""

import re
from dataclasses import dataclass

from seatrial.authz_operator.engines.datastore import job_template
from seatrial.authz_operator.engines.pods import PodBuilder
from seatrial.authz_operator.revision import Release
from seatrial.authz_operator.status import Inspection
from seatrial.model.document import Json

# The flags of `serve` that say how to reach the datastore. `migrate` takes the same, and refuses most others.
_CONNECTION_FLAG = re.compile(
    r"--datastore-(credentials-provider-name|mysql-table-prefix|spanner-credentials|spanner-emulator-host)(=|$)"
).match
# The first releases that have these below `datastore`.
_DATASTORE_COMMANDS = {"migrate": (1, 16), "head": (1, 30)}
_FIRST_THAT_TELLS = (1, 19)
_SCHEMA_TABLES = ("add-expiration-support", "add-schema-tables", "populate-schema-tables")
# The program cannot list its migrations, and a graph names only those at which a release ends. These are all from
# v1.39, whose pods can first be told to start on another one, to v1.56. Later ones are read from the Job's log.
MIGRATIONS = {
    "postgres": (
        "add-watch-api-index-to-relation-tuple-table",
        "add-expiration-support",
        "add-expiration-cleanup-index",
        "add-index-for-transaction-gc",
        "add-schema-tables",
        "populate-schema-tables",
    ),
    "cockroachdb": ("add-transaction-metadata-table", *_SCHEMA_TABLES),
    "spanner": ("add-transaction-metadata-table", *_SCHEMA_TABLES),
    "mysql": (
        "add_metadata_to_transaction_table",
        "add_expiration_to_relation_tuple",
        "add_schema_tables",
        "populate_schema_tables",
        "identifiers_case_sensitive",
    ),
}
_BEGUN = re.compile(r'(?:"to":"|\bto=)([\w-]+)').findall
# The name is in backticks up to v1.38, and then in quotes, which JSON escapes.
_NOT_MIGRATED = re.compile(r'currently at revision \\?["`]([\w-]*)\\?["`], but requires \\?["`]([\w-]+)').findall
_HEAD = re.compile(r"^[\w-]+$", re.MULTILINE).search


def release_number(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall("[0-9]+", version)[:3])


def states_between(datastore: str, start: str, end: str) -> tuple[str, ...]:
    """Each step of a migration commits, so a Job that stops can leave the datastore in any of these."""
    known = MIGRATIONS[datastore]
    if start not in known:
        return (end,)
    return (*known[known.index(start) + 1 : known.index(end) if end in known else None], end)


def migrations_begun(log: str) -> list[str]:
    return _BEGUN(log)


def command(name: str, release: Release) -> list[str]:
    return ["datastore", name] if release_number(release.tag or release.id) >= _DATASTORE_COMMANDS[name] else [name]


def tells_state(release: Release) -> bool:
    return release_number(release.tag or release.id) >= _FIRST_THAT_TELLS


def connection_flags(flags: list[str]) -> list[str]:
    return [flag for flag in flags if _CONNECTION_FLAG(flag)]


@dataclass(frozen=True)
class SpiceDbInspector:
    """`head` prints the migration that a release needs. `serve` is ready at that one, and else says where it is."""

    datastore: str
    release: Release

    @property
    def advice(self) -> str:
        if tells_state(self.release):
            return ""
        return (
            "A release before v1.19 tells only that a datastore is at its own migration. Declare the version that "
            f"the datastore is at, or migrate an empty one yourself with `spicedb migrate {self.release.migration}`."
        )

    def template(self, builder: PodBuilder, name: str) -> Json:
        flags = [f"--datastore-engine={self.datastore}", "--skip-release-check"]
        serve = [
            "serve",
            *flags,
            *connection_flags(builder.spec.flags),
            "--datastore-readonly",
            "--telemetry-endpoint=",
        ]
        probe = {"grpc": {"port": 50051}, "periodSeconds": 1, "timeoutSeconds": 5}
        template = job_template(builder, name, {"args": serve, "readinessProbe": probe})
        pod = template["spec"]
        head = {key: value for key, value in pod["containers"][0].items() if key != "readinessProbe"}
        head |= {"name": f"{head['name']}-head", "args": [*command("head", self.release), *flags]}
        pod |= {"restartPolicy": "OnFailure", "initContainers": [*pod.get("initContainers", []), head]}
        return template

    def read(self, log: str, is_ready: bool) -> Inspection | None:
        if is_ready:
            head = _HEAD(log)
            return Inspection(migration=head[0], head=head[0]) if head else None
        said = _NOT_MIGRATED(log)
        return Inspection(migration=said[-1][0], head=said[-1][1]) if said else None
