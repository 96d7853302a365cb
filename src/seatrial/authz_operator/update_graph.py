"""SpiceDB's legal upgrades, in the format of the official operator. Nodes are listed newest first."""

from typing import NamedTuple

from pydantic import Field

from seatrial.authz_operator.engines.spicedb_migrations import release_number
from seatrial.authz_operator.errors import RefusedError
from seatrial.authz_operator.names import RETRY
from seatrial.authz_operator.revision import Release
from seatrial.authz_operator.status import Datastore, StoredModel
from seatrial.model.errors import InputError
from seatrial.model.reading import decode, parse
from seatrial.model.user_files import validate


class Channel(StoredModel):
    name: str
    metadata: dict[str, str | bool] = Field(default={})
    nodes: list[Release]
    edges: dict[str, list[str] | None] = Field(default={})

    def find(self, version: str) -> Release | None:
        return next((node for node in self.nodes if node.id.removeprefix("v") == version.removeprefix("v")), None)

    def node(self, version: str) -> Release:
        if (node := self.find(version)) is None:
            raise RefusedError("NotInGraph", f"{version} is not in channel {self.name} of the update graph.")
        return node

    def ends_before(self, version: str) -> bool:
        return all(release_number(node.id) < release_number(version) for node in self.nodes)

    def including(self, release: Release) -> "Channel":
        """A release that the graph lacks follows the one before it, and leads wherever that one leads."""
        if self.find(release.id):
            return self
        newer = [node for node in self.nodes if release_number(node.id) > release_number(release.id)]
        older, edges = [node for node in self.nodes if node not in newer], dict(self.edges)
        if older:
            onward = edges.get(older[0].id) or []
            edges |= {older[0].id: [*onward, release.id], release.id: onward}
        return self.replace(nodes=[*newer, release, *older], edges=edges)


class UpdateGraph(StoredModel):
    image_name: str = ""
    channels: list[Channel]

    def channel(self, datastore: str, name: str | None) -> Channel:
        for channel in self.channels:
            is_default = str(channel.metadata.get("default")).lower() == "true"
            is_named = channel.name.lower() == name.lower() if name else is_default
            if is_named and str(channel.metadata.get("datastore")).lower() == datastore:
                if lacking := [node.id for node in channel.nodes if not node.migration]:
                    raise RefusedError("InvalidSource", f"The update graph names no migration for {lacking[0]}.")
                return channel
        raise RefusedError("NotInGraph", f"The update graph has no {name or 'default'} channel for {datastore}.")


class GraphStep(NamedTuple):
    node: Release
    needs_migration: bool


def read_graph(files: dict[str, bytes]) -> UpdateGraph:
    documents = [document for name, content in files.items() for document in parse(decode(content, name), name)]
    if len(documents) != 1:
        raise InputError("spec.spicedb.updateGraph", None, f"expected one document, found {len(documents)}")
    return validate(documents[0], UpdateGraph)


def next_step(channel: Channel, serving: Release | None, version: str, datastore: Datastore) -> GraphStep:
    """Returns the next step from `serving` towards `version`. Raises RefusedError unless the whole way is open.

    `serving` is None if no revision uses this datastore yet.
    """
    target = channel.node(version)
    if serving and serving.id == target.id:
        return GraphStep(target, needs_migration=False)
    order = {node.id: index for index, node in enumerate(channel.nodes)}
    if serving is None:
        step = _release_at(channel, datastore, target)
        if step != target:
            _first_step(channel, step, target, order)
    elif order[channel.node(serving.id).id] < order[target.id]:
        if (target.migration, target.phase) != (datastore.migration, serving.phase) or datastore.attempted:
            raise _cannot_serve(target, datastore)
        step = target
    else:
        step = _first_step(channel, serving, target, order)
    migrations = [node.migration for node in channel.nodes]
    if datastore.migration and datastore.migration not in migrations[migrations.index(step.migration) :]:
        raise _cannot_serve(step, datastore)
    return GraphStep(step, step.migration != datastore.migration)


def _release_at(channel: Channel, datastore: Datastore, target: Release) -> Release:
    """Only an empty datastore is migrated at once. One in use first gets a release that needs no migration."""
    if datastore.migration in ("", target.migration):
        return target
    for node in channel.nodes:
        if node.migration == datastore.migration:
            return target if channel.nodes.index(node) < channel.nodes.index(target) else node
    raise RefusedError(
        "NotInGraph",
        f"The datastore is at the migration {datastore.migration}, which no release in channel {channel.name} has. "
        "Add the release that uses the datastore to the update graph. If a migration stopped there, finish it with "
        f"`spicedb datastore migrate`, and change the annotation {RETRY}.",
    )


def _first_step(channel: Channel, serving: Release, target: Release, order: dict[str, int]) -> Release:
    """Of the neighbours that lead to `target`, returns the one that goes furthest."""
    leading = {target.id}
    for node in channel.nodes[order[target.id] + 1 : order[serving.id]]:
        if not leading.isdisjoint(channel.edges.get(node.id) or ()):
            leading.add(node.id)
    if not (steps := leading.intersection(channel.edges.get(serving.id) or ())):
        raise RefusedError("NoUpgradePath", f"The update graph has no path from {serving.id} to {target.id}.")
    return channel.nodes[min(order[step] for step in steps)]


def restore_advice(node: Release) -> str:
    return (
        f"To go back, restore a backup from the time of {node.id} into another database. Then declare {node.id} and "
        "that datastore_uri. Writes since the backup are lost."
    )


def _cannot_serve(node: Release, datastore: Datastore) -> RefusedError:
    state = " or ".join(filter(None, [datastore.migration, *datastore.attempted]))
    return RefusedError(
        "DowngradeRefused",
        f"{node.id} needs the datastore at {node.migration}{node.phase and ', phase ' + node.phase}. It is at {state}, "
        f"and migrations only go forward. {restore_advice(node)}",
    )
