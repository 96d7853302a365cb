"""Turns each difference in a cluster into what the engine rehearses: a Helm upgrade, an apply, or CRDs alone."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import orjson

from seatrial.gitops.charts import merged_values
from seatrial.gitops.comparison import Comparison, Identity, NodePair, identity_of
from seatrial.gitops.crd_pairs import CrdPair
from seatrial.gitops.deletions import DATA_KINDS, Deletions
from seatrial.gitops.deployable import fingerprint, text_at
from seatrial.gitops.desired_state import Node
from seatrial.model.crd import KIND, CrdDelivery
from seatrial.model.document import Document, Location, canonical, is_built_in
from seatrial.model.release import ChartInstall, CrdPolicy, Install, ManifestInstall, Release, SourceSummary
from seatrial.model.source import ChartValues
from seatrial.rehearsal.operators.options import is_operator_release
from seatrial.rehearsal.scenario import ReleaseChange
from seatrial.sources.manifests import is_encrypted

# It is a valid name, host and label, so that the server takes most objects that hold a variable.
_STAND_IN = b"unknown-variable"
_VARIABLE = re.compile(rb"\$\{(\w+)\}")
# The settings of kustomize, Skaffold or Talos look like manifests, in groups that no server has.
_IS_OF_ANOTHER_TOOL = re.compile(
    r"kustomize\.config\.k8s\.io/.*|(?!v1$|(apps|autoscaling|batch|extensions|policy)/)[^.]*"
).fullmatch
# An object that is edited may refer to these, in the same overlay.
_CONTEXT_KINDS = ("Service", "ServiceAccount", "Role", "ClusterRole", "RoleBinding", "ClusterRoleBinding")


@dataclass(eq=False)
class Upgrade:
    """It is one piece of work for the sandbox. Clusters that get the same one share it."""

    key: Hashable
    pairs: list[CrdPair]
    # It has none if it only holds edited objects against a CRD that stays.
    change: ReleaseChange | None = None
    where: Location | None = None
    # Two upgrades cannot share a sandbox if they claim one thing in two ways.
    claims: dict[Hashable, Hashable] = field(default_factory=dict)
    # These stay as they are, and the release may refer to them.
    existing: list[Document] = field(default_factory=list)
    # These are the deployables that it stands for, in each of `clusters`.
    sources: list[NodePair] = field(default_factory=list)
    clusters: list[str] = field(default_factory=list)


def upgrades_of(
    comparison: Comparison, cluster: str, pairs: list[CrdPair], places: dict[NodePair, Location], runs_operators: bool
) -> Iterator[Upgrade]:
    """`places` has each deployable that changed."""
    deletions = Deletions(comparison, cluster)
    own: dict[NodePair, list[CrdPair]] = defaultdict(list)
    givers = {id(crd.data): node for node in comparison.before.in_cluster(cluster) for crd in node.crds.values()}
    for pair in pairs:
        giver = givers.get(id(pair.old.data)) if pair.old else None
        for node in dict.fromkeys([pair.node, giver or pair.node]):
            if pair not in own[comparison.pair_of(node)]:
                own[comparison.pair_of(node)].append(pair)
    for source in (source for source in places if source.node.is_in(cluster)):
        crds = own[source]
        is_run = comparison.is_known(source) or fails_in_helm(comparison, source)
        installs: tuple[Install | None, Install | None] = None, None
        if is_run and source.node.deployable.policy.runs_helm:
            is_reinstalled = deletions.reinstall_cause(source) or _is_renamed(source)
            installs = (None, None) if is_reinstalled else _chart_installs(source, crds, places[source])
        elif is_run:
            installs = _manifest_installs(source, crds, places[source], runs_operators)
        if crds or any(installs):
            yield _upgrade(source, crds, installs, places[source], cluster)


def edit_upgrade(pair: CrdPair) -> Upgrade:
    """Returns the work of holding edited objects against the CRD of their cluster."""
    change = None
    if pair.is_change:
        old, new = ({pair.name: crd} if crd else {} for crd in (pair.old, pair.new))
        change = ReleaseChange(Release("before", old), Release("after", new, is_chart=True))
    return Upgrade(("edits", pair.name, pair.content), [pair], change, claims={pair.name: pair.content})


def fails_in_helm(comparison: Comparison, source: NodePair) -> bool:
    """Helm has the new chart and all of its values, and refuses them. The run says why."""
    new = source.new
    if not (new and new.deployable.policy.runs_helm and new.rendering.failure and new.rendering.install):
        return False
    is_whole = not (new.deployable.missing_values or new.unknown_variables)
    return is_whole and all(one is new for above in new.lineage for one in comparison.pair_of(above).failed)


def batches(upgrades: list[Upgrade]) -> list[list[Upgrade]]:
    """Those of one batch go to the same clusters, and share a sandbox."""
    found: list[tuple[list[Upgrade], dict[Hashable, Hashable]]] = []
    # A release that brings a CRD comes before those that may use it.
    for upgrade in sorted(upgrades, key=lambda one: not one.pairs):
        for batch, claims in found:
            fits = all(claims.get(thing, way) == way for thing, way in upgrade.claims.items())
            if fits and batch[0].clusters == upgrade.clusters:
                batch.append(upgrade)
                claims.update(upgrade.claims)
                break
        else:
            found.append(([upgrade], dict(upgrade.claims)))
    return [batch for batch, _ in found]


def _upgrade(
    source: NodePair,
    pairs: list[CrdPair],
    installs: tuple[Install | None, Install | None],
    where: Location,
    cluster: str,
) -> Upgrade:
    had = {id(crd.data) for crd in source.old.crds.values()} if source.old else set()
    old = {pair.name: pair.old for pair in pairs if pair.old and id(pair.old.data) in had}
    new = {pair.name: pair.new for pair in pairs if pair.new and pair.node is source.node}
    is_helm = isinstance(installs[0] or installs[1], ChartInstall)
    if is_helm:
        old, new = (dict(node.crds) if node else {} for node in (source.old, source.new))
    on_server = all(source.node.deployable.policy.applies_on_server(crd.data) for crd in new.values())
    releases = (
        Release(source.node.name, crds, is_helm, summary=_summary(node), install=install, applies_on_server=on_server)
        for node, crds, install in zip((source.old, source.new), (old, new), installs, strict=True)
    )
    contents = [(pair.name, pair.content) for pair in pairs]
    written = [one for install in installs if isinstance(install, ManifestInstall) for one in install.documents]
    inputs: list[object] = [canonical(one.data) for one in written]
    if is_helm:
        inputs = [(node.deployable.fingerprint, node.deployable.policy.crds) for node in source.nodes]
    key = fingerprint(contents, inputs, source.node.name if any(installs) else "")
    claims: dict[Hashable, Hashable] = dict(contents)
    if not cluster and any(installs):
        # Nothing says that they are in one cluster, so two that hold the same object must not meet.
        held = (one for node in source.nodes for one in node.documents) if is_helm else written
        claims |= {_identity(one, source.node): key for one in held if one.data["kind"] not in (KIND, "Namespace")}
    if isinstance(chart := installs[1] or installs[0], ChartInstall):
        claims[chart.namespace, chart.name] = key
    upgrade = Upgrade(key, pairs, ReleaseChange(*releases), where, claims, sources=[source])
    if written and source.new:
        applied = {_identity(one, source.node) for one in written}
        context = (one for one in source.new.documents if one.data["kind"] in _CONTEXT_KINDS)
        upgrade.existing = [one for one in context if _identity(one, source.node) not in applied]
    return upgrade


def _summary(node: Node | None) -> SourceSummary:
    versions = node.deployable.versions if node else ()
    return SourceSummary(chart=versions[0] if len(versions) == 1 else None)


def _is_renamed(source: NodePair) -> bool:
    """The old release is left behind, so the new one does not upgrade it."""
    names = {(one.namespace, one.name) for node in source.nodes if (one := node.rendering.install)}
    return len(names) > 1


def _chart_installs(source: NodePair, pairs: list[CrdPair], where: Location) -> tuple[Install | None, Install | None]:
    if source.new is None and not any(pair.old and pair.old.delivery is CrdDelivery.TEMPLATE for pair in pairs):
        return None, None
    old = _chart_install(source.old, 0, where) if source.old else None
    if old and old.crds is CrdPolicy.SKIP and source.old and source.old.deployable.policy.may_replace_crds[1]:
        # The cluster has the old release's CRDs, from somewhere else or from an earlier upgrade.
        old = replace(old, crds=CrdPolicy.CREATE)
    new = _chart_install(source.new, 1 if source.old else 0, where) if source.new else None
    return (old, new) if len(source.nodes) == len([one for one in (old, new) if one]) else (None, None)


def _chart_install(node: Node, step: int, where: Location) -> ChartInstall | None:
    """`step` is 0 for an install, and 1 for an upgrade."""
    install = node.rendering.install
    if install is None:
        return None
    files = []
    for file in map(Path, install.chart.values.files):
        filled = _with_stand_ins(file.read_bytes(), node)
        files.append(file.with_suffix(f".{fingerprint(filled)[:12]}.yaml"))
        files[-1].write_bytes(filled)
    chart = replace(install.chart, values=replace(install.chart.values, files=tuple(map(str, files))))
    return replace(install, chart=chart, crds=install.crds or node.deployable.policy.crds[step], location=where)


def _manifest_installs(
    source: NodePair, pairs: list[CrdPair], where: Location, runs_operators: bool
) -> tuple[Install | None, Install | None]:
    """Of the repository's own files only what differs is applied. A download, or an operator to run, goes whole."""
    if source.new is None or source.new.bootstraps:
        return None, None
    changed = {pair.name for pair in pairs if pair.new and pair.node is source.new}
    is_operator = runs_operators and is_operator_release(one.data for one in source.new.documents)
    # An overlay of the repository's own files may name a download too, which did not change.
    is_whole = bool(is_operator or source.versions or (source.new.deployable.versions and source.new.rendering.chart))
    old = _applied(source.old, changed, is_whole) if source.old else {}
    new = _applied(source.new, changed, is_whole)
    if all(identity in old and old[identity].data == one.data for identity, one in new.items()) and len(old) == len(
        new
    ):
        return None, None
    if not is_whole:
        # What the author removes by hand is meant to go. The loss of data and of CRDs is reported apart.
        new = {identity: one for identity, one in new.items() if identity not in old or old[identity].data != one.data}
        old = {identity: one for identity, one in old.items() if identity in new}
    # What is deleted among these is known without a run, as is whether another deployable takes it over.
    old = {identity: one for identity, one in old.items() if identity in new or identity[1] not in DATA_KINDS}
    if not new:
        return None, None
    deployable = source.new.deployable
    policy, spares = deployable.policy, (source.old or source.new).deployable.policy.spares_from_pruning
    install = ManifestInstall(
        [],
        deployable.namespace or "default",
        (lambda data: not spares(data)) if policy.prunes else None,
        policy.recreates,
        where,
    )
    before, after = (
        replace(install, documents=list(documents.values()), rendered_from=_rendered_from(node, where))
        for node, documents in ((source.old, old), (source.new, new))
    )
    return before if old else None, after


def _rendered_from(node: Node | None, where: Location) -> ChartInstall | None:
    """Returns the chart that a tool renders by itself, to look for values that it no longer reads."""
    install = node.rendering.install if node else None
    # What a parameter switches on would look unread without it.
    if install is None or install.chart.values.assignments or install.chart.values.text_assignments:
        return None
    values = merged_values([Path(file).read_bytes() for file in install.chart.values.files])
    return replace(
        install, chart=replace(install.chart, values=ChartValues(installed=orjson.dumps(values))), location=where
    )


def _applied(node: Node, changed_crds: set[str], is_whole: bool) -> dict[Identity, Document]:
    """Leaves out what cannot be applied here. A custom object of the repository is held against its CRD instead."""
    found = {}
    for document in node.documents:
        data = document.data
        is_left_alone = node.deployable.policy.never_updates(data) or _IS_OF_ANOTHER_TOOL(data["apiVersion"])
        if is_encrypted(document) or is_left_alone or not text_at(data, "metadata", "name"):
            continue
        if data["kind"] == KIND:
            if is_whole or data["metadata"]["name"] in changed_crds:
                found[_identity(document, node)] = document
        elif is_built_in(data["apiVersion"]) or is_whole:
            filled = orjson.loads(_with_stand_ins(orjson.dumps(data), node)) if node.unknown_variables else data
            found[_identity(document, node)] = Document(filled, document.origin)
    return found


def _identity(document: Document, node: Node) -> Identity:
    install = node.rendering.install
    return identity_of(document.data, node.deployable.namespace or (install.namespace if install else ""))


def _with_stand_ins(text: bytes, node: Node) -> bytes:
    unknown = node.unknown_variables
    return _VARIABLE.sub(lambda match: _STAND_IN if match[1].decode() in unknown else match[0], text)
