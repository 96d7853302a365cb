"""The Helm release that an upgrade starts from: which it is, where it is, and what becomes of its values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from seatrial.installers.pinned_inputs import PinnedInputs, values_of
from seatrial.installers.workloads import WORKLOAD_KINDS
from seatrial.kube.client import Client
from seatrial.kube.helm_releases import ReleaseManifests, manifests_of, revisions
from seatrial.kube.objects import ref_of
from seatrial.kube.response import ApiError
from seatrial.model import crd as crds
from seatrial.model.crd import Crd
from seatrial.model.document import Json, as_dict, release_of
from seatrial.model.findings import Finding, Severity
from seatrial.model.paths import FieldPath, format_path, value_at
from seatrial.model.release import Release
from seatrial.model.rules.crds import HELM_CANNOT_ADOPT_CRD
from seatrial.model.rules.upgrade import HELM_VALUES_DROPPED, HELM_VALUES_KEPT
from seatrial.model.text import join_names
from seatrial.upgrade.formats.upgrade_file import UpgradeFile

_NAME_IT = "set operator.namespace and operator.release, or give --release"


@dataclass(frozen=True)
class InstalledRelease:
    """The Helm release that is being upgraded."""

    # Its records are in this namespace. Flux can keep them apart from its objects.
    storage_namespace: str
    release: str
    record: Json = field(repr=False)

    def __str__(self) -> str:
        return f"{self.storage_namespace}/{self.release}"

    @property
    def namespace(self) -> str:
        return str(self.record.get("namespace") or self.storage_namespace)

    @property
    def chart(self) -> str:
        return str(value_at(self.record, ("chart", "metadata", "name")))

    @cached_property
    def contents(self) -> ReleaseManifests:
        return manifests_of(self.record)

    @property
    def has_workload(self) -> bool:
        return any(data["kind"] in WORKLOAD_KINDS for data in self.contents.manifests)


def with_release(request: UpgradeFile, namespace: str, release: str) -> UpgradeFile:
    """`--release` goes before the names in the Upgrade file."""
    operator = request.spec.operator.model_copy(update={"namespace": namespace, "release": release})
    return replace(request, spec=request.spec.model_copy(update={"operator": operator}))


async def find_installed(client: Client, request: UpgradeFile, chart: str) -> InstalledRelease | None:
    """Goes by the Upgrade file or the chart's name, since a CRD's annotations may name a release of CRDs alone."""
    spec = request.spec.operator

    async def matching(namespace: str | None) -> list[InstalledRelease]:
        found = {}
        for revision in await revisions(client, namespace, spec.release):
            if revision.status == "deployed":
                one = InstalledRelease(revision.namespace, revision.release, await revision.read(client))
                if (spec.release or one.chart == chart) and spec.namespace in (None, one.namespace, revision.namespace):
                    found[str(one)] = one
        return list(found.values())

    found = await matching(spec.namespace) if spec.namespace else []
    try:
        found = found or await matching(None)
    except ApiError as error:
        if error.reply.status != 403:
            raise
        if not spec.namespace:
            cause = "you may not list the Helm releases of every namespace; set operator.namespace"
            raise request.mistake(cause, "to") from None
    # One chart can be installed twice: once for its CRDs, and once for its operator.
    found = [one for one in found if one.has_workload] or found
    if len(found) > 1:
        raise request.mistake(f"several Helm releases fit ({join_names(sorted(map(str, found)))}); {_NAME_IT}", "to")
    if not found and (spec.by == "helm" or (spec.release and spec.by is None)):
        raise request.mistake(f"the cluster has no such deployed Helm release; {_NAME_IT}", "operator")
    return found[0] if found else None


def require_same_purpose(request: UpgradeFile, installed: InstalledRelease, release: Release) -> None:
    """A chart may change its name, but a release of CRDs does not turn into the operator's."""
    brings_workload = any(data["kind"] in WORKLOAD_KINDS for data in release.manifests)
    if brings_workload and not installed.has_workload and installed.chart != release.chart_name:
        cause = f"the release {installed} is of the chart {installed.chart} and runs no operator"
        raise request.mistake(f"{cause}; name the operator's release in operator.release", "operator", "release")


def crds_of_other_releases(installed: InstalledRelease, live: Mapping[str, Crd], release: Release) -> list[Finding]:
    """With a CRD in two releases, either would overwrite it, or delete it."""
    own = {ref_of(data).name for data in installed.contents.manifests if data["kind"] == crds.KIND}
    fix = "Turn the chart's CRDs off in its values, or first take the CRD out of that release."
    findings = []
    for name in sorted(live.keys() & set(release.templated_crds) - own):
        owner = release_of(live[name].data)
        if owner not in (None, (installed.namespace, installed.release)):
            message = f"The chart's templates have this CRD, and it belongs to the release {'/'.join(owner or ())}."
            findings.append(HELM_CANNOT_ADOPT_CRD.finding(message, fix=fix, severity=Severity.ERROR, crd=name))
    return findings


def values_not_given(record: Json, inputs: PinnedInputs) -> list[str]:
    """Returns the paths of the installed values that the Upgrade file neither sets nor replaces."""
    given = values_of(inputs)
    paths = _leaves(as_dict(record.get("config")))
    return [format_path(path) for path in paths if not any(_sets(values, path) for values in given)]


def check_values(request: UpgradeFile, installed: InstalledRelease, inputs: PinnedInputs) -> list[Finding]:
    spec, paths = request.spec.operator, join_names(values_not_given(installed.record, inputs), most=10)
    if not paths:
        return []
    if spec.reset_values:
        return [HELM_VALUES_DROPPED.finding(f"As operator.resetValues says, the upgrade resets these values: {paths}.")]
    if spec.by == "manifests":
        cause = f"manifests cannot keep the values of the Helm release {installed} ({paths})"
        raise request.mistake(f"{cause}; give them here, or set operator.resetValues", "operator", "by")
    return [HELM_VALUES_KEPT.finding(f"The upgrade keeps these values of the installed release: {paths}.")]


def _sets(values: object, path: FieldPath) -> bool:
    """Anything but a mapping, such as null, replaces all that is below it."""
    for key in path:
        if not isinstance(values, dict):
            return True
        if key not in values:
            return False
        values = values[key]
    return True


def _leaves(values: Json, path: FieldPath = ()) -> Iterator[FieldPath]:
    for key, value in values.items():
        yield from _leaves(value, (*path, key)) if isinstance(value, dict) else [(*path, key)]
