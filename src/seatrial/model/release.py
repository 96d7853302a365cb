"""One release of an operator, and what was skipped while a source was read."""

import enum
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from seatrial.model.crd import Crd, CrdDelivery
from seatrial.model.document import Document, Json, Location, ObjectRef
from seatrial.model.findings import Finding
from seatrial.model.rules.objects import UNRENDERED
from seatrial.model.source import ManifestSource
from seatrial.model.text import join_names


@dataclass(frozen=True)
class Unrendered:
    """A template or a patch: part of a manifest, which cannot be checked as it is written."""

    location: Location
    kinds: frozenset[str]
    what: str
    remedy: str
    # The one object that it gives, where its apiVersion and kind are written plainly. The name may be unknown.
    ref: ObjectRef | None = None
    # It gives `ref` only under a condition, or in a loop.
    is_conditional: bool = False
    # It may hold objects of any kind, as a chart that could not be rendered may.
    is_any_kind: bool = False
    # This is reported for it, in place of the usual `source-unrendered`.
    finding: Finding | None = None
    # It lies inside an object of Flux or Argo CD, so whoever renders what that deploys has seen its effect.
    is_in_deployer: bool = False
    # It is a whole manifest, but for a slip in its apiVersion or kind.
    is_misspelt: bool = False
    # A kustomization names its whole file as a patch.
    is_patch_file: bool = False


@dataclass
class SourceSummary:
    """What a reader learns about a source besides its manifests. It is filled in while the source is read."""

    skipped: Counter[str] = field(default_factory=Counter)
    unrendered: list[Unrendered] = field(default_factory=list)
    # The name and the version of the chart, if the source is one.
    chart: tuple[str, str] | None = None


class CrdPolicy(enum.Enum):
    """What an installer does with a chart's crds/ folder. These are Flux's three words."""

    SKIP = enum.auto()
    CREATE = enum.auto()
    REPLACE = enum.auto()


@dataclass(frozen=True)
class ChartInstall:
    """Helm installs the release."""

    # It carries the values. A chart that is not on disk is fetched.
    chart: ManifestSource
    namespace: str
    name: str
    # None is what Helm does by itself: an install creates them, and an upgrade skips them.
    crds: CrdPolicy | None = None
    # Helm takes over objects that the release does not own, as it does under Flux.
    takes_ownership: bool = False
    # Helm takes over fields that another manager owns, as it does under Flux.
    forces_conflicts: bool = False
    # Helm replaces objects, as with --force.
    replaces: bool = False
    runs_hooks: bool = True
    # It gets the rendered manifests as YAML, and returns them changed. It may block, and raise SeatrialError.
    post_renderer: Callable[[bytes], bytes] | None = None
    # Findings about the release as a whole point here, such as at a HelmRelease.
    location: Location | None = None
    # Nobody named the release, and no cluster showed it.
    is_name_assumed: bool = False
    # Flux can keep the records of a live release here, apart from its objects.
    storage_namespace: str | None = None


@dataclass(frozen=True)
class ManifestInstall:
    """The release is applied on the server, as kubectl, Argo CD and Flux's Kustomizations do."""

    # They include the CRDs.
    documents: Sequence[Document] = field(repr=False)
    # Objects that name no namespace go here.
    namespace: str = "default"
    # Says whether the installer deletes an object, given as it is installed, once it leaves. None deletes nothing.
    prunes: Callable[[Json], bool] | None = None
    # Says whether the installer deletes an object and creates it again if it cannot be updated. None never does.
    recreates: Callable[[Json], bool] | None = None
    location: Location | None = None
    # False means that nobody said what applies them, so an object that leaves may be pruned after all.
    is_pruning_known: bool = True
    # The documents were rendered from this chart. All of its values are in `values.installed`.
    rendered_from: ChartInstall | None = None


Install = ChartInstall | ManifestInstall


@dataclass(frozen=True)
class Release:
    """All that a release ships. Only a command that installs it keeps `manifests`, `hooks` and `pins`."""

    name: str
    crds: dict[str, Crd]
    # Helm installs it, so Helm decides which of its CRDs are created, skipped or deleted.
    is_chart: bool = False
    # The chart with its values, where the release was read from one.
    chart: ManifestSource | None = None
    # These are all objects but the CRDs and a chart's hooks. They may be Secrets.
    manifests: list[Json] = field(default_factory=list, repr=False)
    hooks: list[Json] = field(default_factory=list, repr=False)
    # A plan signs these digests of the chart, the values and the manifests, since it cannot embed them.
    pins: dict[str, str] = field(default_factory=dict)
    # The server's version, when the release was read from a cluster.
    cluster_version: str | None = None
    summary: SourceSummary = field(default_factory=SourceSummary)
    # How a rehearsal installs it. Without this, only its CRDs are tried.
    install: Install | None = None
    # Its installer is known not to use client-side apply, which takes no large CRD.
    applies_on_server: bool = False

    @property
    def groups(self) -> tuple[str, ...]:
        return tuple(sorted({crd.group for crd in self.crds.values()}))

    @property
    def templated_crds(self) -> list[str]:
        """Returns the names of the CRDs that are in the chart's templates, which Helm therefore manages."""
        return [name for name, crd in self.crds.items() if crd.delivery is CrdDelivery.TEMPLATE]

    @property
    def chart_name(self) -> str | None:
        return self.summary.chart[0] if self.summary.chart else None

    @property
    def chart_version(self) -> str | None:
        return self.summary.chart[1] if self.summary.chart else None


def unrendered_finding(part: Unrendered, kinds: Sequence[str], number: int) -> Finding:
    """`number` counts the parts of one file."""
    if part.finding:
        return part.finding
    if part.ref and part.is_conditional:
        holds = f"gives a {part.ref.kind} of {part.ref.api_version} under a condition"
    elif part.kinds.issuperset(kinds):
        holds = f"names the kind {join_names(kinds)}"
    else:
        holds = "may hold objects of any kind"
    message = f"{part.what} {holds}, and cannot be judged as it is written."
    return UNRENDERED.finding(message, fix=part.remedy, location=part.location, variant=str(number))
