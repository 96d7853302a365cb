"""A deployable is one thing that a repository deploys, such as a file, an overlay or a chart with its values."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from seatrial.gitops.remotes import Remotes
from seatrial.gitops.snapshot import Snapshot
from seatrial.model.addresses import without_credentials
from seatrial.model.change_summary import VersionChange
from seatrial.model.crd import CrdDelivery
from seatrial.model.document import Document, Json, Location, Origin
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import value_at
from seatrial.model.release import ChartInstall, CrdPolicy, SourceSummary
from seatrial.model.text import join_names, shorten

# An object that no file of the repository spells out has this origin, until it gets that of its deployable.
UNKNOWN_ORIGIN = Origin(Location(""))
# A deployable with this destination goes to a cluster that the repository does not name, which may be any of them.
ANY_CLUSTER = "*"
# Each source of Argo CD has this key, also where a chart makes an Application of its values.
NAMES_SOURCE = "repoURL"
_IS_PINNED = re.compile(r"v?[0-9]+\.[0-9]+\.[0-9]+([-+][\w.+-]*)?|(sha256:)?[0-9a-f]{7,}").fullmatch


@dataclass(frozen=True)
class ChartContents:
    """This says what a chart could give with other values."""

    # It is the name in its Chart.yaml, which its address need not have.
    name: str = ""
    # Its templates name these kinds.
    kinds: frozenset[str] = frozenset()
    # A template prints objects that the values spell out.
    is_any_kind: bool = False
    # It has CRDs in its templates or its subcharts.
    has_optional_crds: bool = False
    # It asks whether the cluster serves these types.
    asked_types: frozenset[str] = frozenset()
    # It asks about others too, which its templates do not spell out.
    asks_any_type: bool = False


@dataclass(frozen=True)
class MissingValues:
    """Only the cluster has these values."""

    cause: str
    # They set this key, if they are a single value.
    target: str = ""
    # This names the setting that would stand in for them.
    remedy: str = ""


def _always(_: Json) -> bool:
    return True


def _never(_: Json) -> bool:
    return False


@dataclass(frozen=True)
class SyncPolicy:
    """This says how a tool applies a deployable, and what it deletes. The default is that of a tool that prunes."""

    # Messages call the tool by this name.
    tool: str = ""
    # It runs `helm upgrade`. Otherwise it applies what was rendered, even if that came from a chart.
    runs_helm: bool = False
    # If this changes, the tool removes what it installed and installs it again. It completes "its ... changes".
    identity: tuple[tuple[str, str], ...] = ()
    # A chart of another name counts as such a change too.
    is_tied_to_chart: bool = False
    # These say what an install and an upgrade do with a chart's crds/ folder. None is what Helm does by itself.
    crds: tuple[CrdPolicy | None, CrdPolicy | None] = (None, None)
    # These say whether each may write that folder over a CRD that is there, whatever `crds` says.
    may_replace_crds: tuple[bool, bool] = (False, False)
    # It deletes an object that the deployable no longer gives.
    prunes: bool = True
    # It deletes all the objects when the deployable itself is removed.
    cascades: bool = True
    # It may delete an object that moves to another deployable, before that one takes it over.
    races: bool = False
    # These say whether an object asks to be spared in each of those two cases, as by an annotation.
    spares_from_pruning: Callable[[Json], bool] = _never
    spares_from_cascade: Callable[[Json], bool] = _never
    # This says whether it deletes an object and creates it again, when the server refuses the update.
    recreates: Callable[[Json], bool] = _never
    # This says whether it leaves alone an object that is there already.
    never_updates: Callable[[Json], bool] = _never
    # This says whether it applies an object on the server, and so takes one of any size.
    applies_on_server: Callable[[Json], bool] = _always


@dataclass
class RenderResult:
    documents: list[tuple[Document, CrdDelivery]] = field(default_factory=list)
    summary: SourceSummary = field(default_factory=SourceSummary)
    # This says why the documents are not all that the deployable deploys.
    failure: str = ""
    # Objects of these kinds are missing for that reason. None means any.
    failed_kinds: frozenset[str] | None = None
    # These files could not be parsed.
    faults: dict[str, SeatrialError] = field(default_factory=dict)
    # These remote resources could not be downloaded, and all else was built.
    missed: frozenset[str] = frozenset()
    # The documents are as their files have them, since their overlay did not build.
    is_unbuilt: bool = False
    chart: ChartContents | None = None
    # This is the chart on disk, with its values. It is there even if Helm could not render it.
    install: ChartInstall | None = None
    # These variables were left as they are written. Each has a digest of its ciphertext, if its value matters.
    unknown_variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Deployable:
    name: str
    where: Location
    # It is equal for deployables that are bound to render alike.
    fingerprint: str
    # It takes the API versions that a chart is told the cluster serves, and may raise SeatrialError.
    render: Callable[[tuple[str, ...]], RenderResult]
    files: frozenset[str] = frozenset()
    # These are the name and the version of each chart, repository or file that it downloads.
    versions: tuple[tuple[str, str], ...] = ()
    # The version is a range or a branch, so it does not say what is installed.
    is_floating: bool = False
    # This address and branch were taken to mean this very repository.
    follows: str = ""
    # It needs a download, so it is rendered only if it changed or its objects are needed.
    is_remote: bool = False
    has_chart: bool = False
    missing_values: tuple[MissingValues, ...] = ()
    # This is false if a failure to render hides no object, as with an OLM Subscription, which installs an operator.
    may_hold_objects: bool = True
    # It goes to the cluster of this name. With none, it goes to the cluster that its deployer is in.
    destination: str = ""
    policy: SyncPolicy = SyncPolicy()
    # It deploys the manifests of this very repository. Once one does, a manifest that none reaches is not deployed.
    syncs_repository: bool = False
    # If it changes, this is why the change is not checked, although it renders.
    caveat: str = ""
    # Objects that name no namespace go here.
    namespace: str = ""
    # This is the next step if it cannot be rendered, such as a setting to add.
    remedy: str = ""

    @property
    def version(self) -> str:
        return ", ".join(version for _, version in self.versions)

    def render_once(self, remotes: Remotes, served: tuple[str, ...]) -> RenderResult:
        """Deployables that are bound to render alike share one result, on both sides of a change."""
        served = tuple(sorted(set(served))) if self.has_chart else ()
        return remotes.once((self.fingerprint, served), lambda: self.render(served))


def version_changes(old: Deployable, new: Deployable) -> list[VersionChange]:
    gone = {name: version for name, version in old.versions if (name, version) not in new.versions}
    added = [pair for pair in new.versions if pair not in old.versions]
    return [VersionChange(name, gone[name], version) for name, version in added if name in gone]


def unrenderable(name: str, where: Location, cause: str, *inputs: object) -> Deployable:
    return Deployable(name, where, fingerprint(cause, inputs), lambda _: RenderResult(failure=cause))


def fingerprint(*inputs: object) -> str:
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()


def file_ids(snapshot: Snapshot, files: Iterable[str]) -> list[tuple[str, str]]:
    return [(path, snapshot.files[path].id) for path in sorted(files)]


def is_pinned(version: str) -> bool:
    return bool(_IS_PINNED(version))


def is_branch(revision: str) -> bool:
    """As far as a name tells: a tag has a version in it, and a commit is hexadecimal."""
    return not (is_pinned(revision) or re.search(r"[0-9]\.[0-9]+\.[0-9]|^v[0-9.]+$", revision))


def is_kept_by_helm(data: Json) -> bool:
    return text_at(data, "metadata", "annotations", "helm.sh/resource-policy").strip().lower() == "keep"


def names_deployers(content: bytes) -> bool:
    return b"toolkit.fluxcd.io/" in content or b"argoproj.io/v1" in content or NAMES_SOURCE.encode() in content


def variables_remedy(names: Iterable[str]) -> str:
    return f"Give a stand-in for {join_names(sorted(names), 3)} under `variables` in the settings."


def each_of(names: Iterable[str]) -> str:
    """Returns the subject of a sentence about one deployable, or about several."""
    distinct = list(dict.fromkeys(names))
    return f"Each of {join_names(distinct, 3)}" if len(distinct) > 1 else distinct[0]


def sentence(message: str) -> str:
    """Turns what a program printed into one short sentence for a finding."""
    return shorten(" ".join(without_credentials(message).split()), 700).rstrip(".") + "."


def text_at(data: Any, *path: str) -> str:
    value = value_at(data, path)
    return "" if value is None or isinstance(value, dict | list) else str(value)


def list_at(data: Any, *path: str) -> list[Any]:
    value = value_at(data, path)
    return value if isinstance(value, list) else []
