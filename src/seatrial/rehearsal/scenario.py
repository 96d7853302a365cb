"""What a rehearsal starts from: the state of one cluster, and the changes to its releases."""

import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from seatrial.kube.target import Target
from seatrial.model.crd import Crd, served_types
from seatrial.model.document import Document
from seatrial.model.release import ChartInstall, Release, SourceSummary
from seatrial.model.source import ManifestSource, SourceForm, SourceOptions
from seatrial.sources.objects import SourceObject, read_objects

_CLUSTER_IP = re.compile(r"""clusterIPs?["']?[:=][\s"'\[{-]*([0-9a-f.:]+)""", re.IGNORECASE)


class ObjectSource(Protocol):
    """Objects are streamed, since a cluster can hold more of them than memory should."""

    def stream(self, scenario: "Scenario") -> AsyncGenerator[SourceObject, None]:
        """Yields the objects of the scenario's CRDs. What cannot be read is added to the `summary` of its state."""


@dataclass(frozen=True)
class ClusterState:
    """A cluster before an upgrade, as far as it was read from the cluster itself or from files."""

    crds: Mapping[str, Crd]
    # None means that nobody said where the objects are. That is not the same as having none.
    objects: ObjectSource | None
    # This is the version of Kubernetes. None stands for the sandbox's default.
    version: str | None = None
    # Only the objects of this namespace are read from the cluster.
    namespace: str | None = None
    # What could not be read among the objects is kept here.
    summary: SourceSummary = field(default_factory=SourceSummary)
    # What else the cluster has, such as other releases' CRDs, Namespaces and Services. It is there, and is not checked.
    existing: Sequence[Document] = field(default=(), kw_only=True, repr=False)
    # Further APIs that it serves, each as GROUP/VERSION or GROUP/VERSION/KIND.
    api_versions: Sequence[str] = field(default=(), kw_only=True)
    # The cluster itself, if the releases start from what is installed there. It is only read.
    cluster: Target | None = field(default=None, kw_only=True)

    @staticmethod
    def from_sources(
        crds: Mapping[str, Crd], sources: Sequence[ManifestSource], options: SourceOptions, version: str | None = None
    ) -> "ClusterState":
        """The objects are read only during the rehearsal. A version in `options` goes before `version`."""
        reads_cluster = any(source.form is SourceForm.CLUSTER for source in sources)
        return ClusterState(
            crds,
            _UserSources(sources, options) if sources else None,
            options.kube_version or version,
            options.cluster.namespace if reads_cluster else None,
        )


@dataclass(frozen=True)
class ReleaseChange:
    """`new` takes the place of `old`, so a CRD that only `old` has goes away.

    The `install` of each says how it gets into the sandbox. If only `new` has one, this is a first install, or the
    upgrade of the release that `ClusterState.cluster` holds. If only `old` has one, this is an uninstall.
    """

    old: Release
    new: Release

    @property
    def is_run(self) -> bool:
        """Says whether an installer is run. Otherwise only the CRDs are tried, on a lighter server."""
        return bool(self.old.install or self.new.install)


@dataclass(frozen=True)
class Scenario:
    """The releases are installed in this order, and then upgraded in this order. A CRD may move between them."""

    state: ClusterState
    changes: Sequence[ReleaseChange]
    # Only the CRDs of these API groups are checked against the objects. None given means all.
    groups: Sequence[str] = ()
    # The user named the releases, so one that cannot be run is bad input. Otherwise it is unverified.
    is_named: bool = False

    @property
    def cluster_ips(self) -> list[str]:
        """Returns the addresses that the releases' Services ask for. A server takes only those of its own range."""
        texts = []
        for install in (release.install for change in self.changes for release in (change.old, change.new)):
            if isinstance(install, ChartInstall):
                values = install.chart.values
                texts += [Path(file).read_text(errors="replace") for file in values.files if Path(file).is_file()]
                texts += [values.installed.decode(), *values.assignments, *values.text_assignments]
            elif install:
                texts += [str(one.data.get("spec")) for one in install.documents if one.data["kind"] == "Service"]
        return _CLUSTER_IP.findall("\n".join(texts))

    @cached_property
    def before(self) -> Release:
        """The cluster's CRDs before the changes, taken as one release."""
        return Release("before", dict(self.state.crds))

    @cached_property
    def after(self) -> Release:
        """The cluster's CRDs after the changes, taken as one release."""
        replaced = {name for change in self.changes for name in change.old.crds}
        crds = {name: crd for name, crd in self.state.crds.items() if name not in replaced}
        for change in self.changes:
            crds |= change.new.crds
        return Release("after", crds)


@dataclass(frozen=True)
class _UserSources:
    """The files, charts and clusters that `--resources` names."""

    sources: Sequence[ManifestSource]
    options: SourceOptions

    async def stream(self, scenario: Scenario) -> AsyncGenerator[SourceObject, None]:
        old, new = scenario.before.crds.values(), scenario.after.crds.values()
        # Charts choose an apiVersion by what the cluster serves, and it is today's objects that are to be checked.
        options = replace(self.options, api_versions=(*self.options.api_versions, *served_types(old)), release=None)
        async for found in read_objects(self.sources, [*old, *new], options, scenario.state.summary):
            yield found
