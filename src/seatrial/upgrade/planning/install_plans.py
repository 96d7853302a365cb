"""Works out how each release's operator gets into the cluster, and what that deletes."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

from seatrial.installers.deletes import KEEP_POLICY, finding_about, has_keep_policy, holds_data, without
from seatrial.installers.helm import UPGRADE_EVENTS
from seatrial.installers.workloads import WORKLOAD_KINDS, images_of
from seatrial.kube.helm_releases import ReleaseManifests, fingerprint
from seatrial.kube.objects import ObjectClient, ref_of, with_namespaces
from seatrial.kube.owners import OwnerIndex
from seatrial.model import crd as crds
from seatrial.model.crd import Crd
from seatrial.model.document import Json, ObjectRef, as_dict, is_built_in
from seatrial.model.findings import Finding, Severity
from seatrial.model.install_plan import InstallPlan, digest_of_images
from seatrial.model.release import Release
from seatrial.model.rules.crds import HELM_DELETES_CRD
from seatrial.model.rules.upgrade import DATA_KEPT, DELETES_DATA
from seatrial.model.source import SourceOptions
from seatrial.model.text import join_names
from seatrial.sources.helm_cli import helm_version
from seatrial.upgrade.formats.upgrade_file import UpgradeFile
from seatrial.upgrade.planning.helm_release import InstalledRelease
from seatrial.upgrade.planning.release_run import by_helm, by_manifests

InstallerKind = Literal["helm", "manifests", "gitops", "hand"]
_PRUNE_OPT_OUTS = {"kustomize.toolkit.fluxcd.io/prune": "disabled", "argocd.argoproj.io/sync-options": "Prune=false"}


class InstallPlanner:
    """Call `add` for each release in turn."""

    def __init__(
        self,
        resources: ObjectClient,
        request: UpgradeFile,
        before: Release | None,
        installed: InstalledRelease | None,
        options: SourceOptions,
        namespace: str,
        coming: Collection[Crd],
    ) -> None:
        """`options` are those that the charts were rendered with, which name the release and its namespace.

        `coming` are the CRDs that the upgrade's other releases bring.
        """
        self._resources, self._request, self._installed = resources, request, installed
        self._options, self._namespace, self._coming = options, namespace, coming
        # This is the release before the next hop, as far as it is known.
        self._before = _contents_of(before) if before else ReleaseManifests()
        if installed:
            self._before = installed.contents
        # A release of CRDs alone has None.
        self.plans: list[InstallPlan | None] = []
        self.findings: list[Finding] = []

    async def for_sandbox(self, release: Release) -> Release:
        """Returns the release with the `install` by which the sandbox runs it, if it can."""
        by, installed = await self._choose_installer(release), self._installed
        is_by_helm = by in ("helm", "gitops") and installed is not None
        if installed and is_by_helm and release.chart:
            return by_helm(installed, release, is_flux=by == "gitops")
        if by == "manifests" and any(is_built_in(data["apiVersion"]) for data in release.manifests):
            return by_manifests(release, self._namespace)
        return replace(release, install=None)

    async def add(self, release: Release, rendered: ReleaseManifests | None = None) -> None:
        """`rendered` is what the real installer has made of the release in the sandbox."""
        by, after, plan = await self._choose_installer(release), rendered or _contents_of(release), None
        if by:
            plan = await self._with_deletes(await self._plan_writes(by, release, after), release, after)
        self.plans.append(plan)
        self._before = after

    async def _choose_installer(self, release: Release) -> InstallerKind | None:
        """Returns None for a release of CRDs alone."""
        request, installed, is_chart = self._request, self._installed, bool(release.chart)
        spec = request.spec
        if spec.operator.by == "helm" and not is_chart:
            raise request.mistake(f"{release.name} is not a chart", "operator", "by")
        if spec.operator.by not in (None, "helm"):
            return spec.operator.by
        if is_chart and installed and installed.storage_namespace == installed.namespace:
            return "helm"
        if not is_chart and release.manifests:
            return "manifests"
        if not (release.manifests or spec.operator.by):
            return "hand" if spec.operator.workloads or spec.rehearsal else None
        if spec.operator.by is None and await self._is_run_by_gitops(release):
            return "gitops"
        if installed:
            cause = (
                f"the Helm release {installed} has its objects in {installed.namespace}, and the helm command would "
                f"put them in {installed.storage_namespace}; set operator.by to gitops, and let Flux upgrade it"
            )
        else:
            cause = "the cluster has no Helm release of this chart; set operator.namespace and operator.release, "
            cause += "or operator.by"
        raise request.mistake(cause, "to")

    async def _is_run_by_gitops(self, release: Release) -> bool:
        owners = await OwnerIndex.read(self._resources.client)
        for ref in map(ref_of, await self._with_namespaces(release.manifests, release)):
            live = await self._resources.get(ref) if ref.kind in WORKLOAD_KINDS else None
            if live and any(one.is_gitops for one in owners.of(live)):
                return True
        return False

    async def _plan_writes(self, by: InstallerKind, release: Release, after: ReleaseManifests) -> InstallPlan:
        request, spec = self._request, self._request.spec.operator
        shipped = [data for data in after.manifests if data["kind"] != crds.KIND]
        manifests = await self._with_namespaces(shipped, release)
        writes = list(map(ref_of, manifests))
        served = {(ref.api_version, ref.kind) for ref in writes}
        if unserved := {(data["apiVersion"], data["kind"]) for data in shipped} - served:
            kinds = join_names(sorted(map(" ".join, unserved)))
            raise request.mistake(f"{release.name} has a kind that the cluster does not serve: {kinds}", "to")
        named = [
            ObjectRef("apps/v1", kind, space, name) for kind, space, name in (one.split("/") for one in spec.workloads)
        ]
        for index, ref in enumerate(named):
            if ref not in writes and not await self._resources.get(ref):
                raise request.mistake(f"neither the cluster nor the release has {ref}", "operator", "workloads", index)
        if by == "gitops" and not any(ref.kind in WORKLOAD_KINDS for ref in writes):
            cause = f"{release.name} has no workload, so nothing shows when it has arrived"
            raise request.mistake(cause, "operator", "by")
        installed = self._installed if by in ("helm", "gitops") else None
        is_stored_apart = installed and installed.storage_namespace != installed.namespace
        return InstallPlan(
            by=by,
            namespace=self._namespace,
            release=self._options.release[1] if self._options.release else None,
            storage_namespace=installed.storage_namespace if installed and is_stored_apart else None,
            installed=fingerprint(installed.record) if installed else None,
            reset_values=spec.reset_values if by == "helm" else None,
            helm=helm_version() if release.chart else None,
            timeout=spec.timeout or ("30m" if by == "gitops" else "5m"),
            workloads=named,
            writes=writes,
            image_pins={
                str(ref_of(one)): digest_of_images(images_of(one)) for one in manifests if one["kind"] in WORKLOAD_KINDS
            },
            pins=release.pins if by in ("helm", "manifests") else {},
            api_versions=list(self._options.api_versions) if by == "manifests" and release.chart else None,
            templated=release.templated_crds if by in ("helm", "gitops") else [],
        )

    async def _with_deletes(self, plan: InstallPlan, release: Release, after: ReleaseManifests) -> InstallPlan:
        before = await self._refs(self._before.manifests, release)
        is_by_helm = bool(plan.installed)
        removes, keeps = [], []
        for ref in without(before, await self._refs(after.manifests, release)):
            # The steps for CRDs never delete one. Only Helm does.
            if ref.kind == crds.KIND and not is_by_helm:
                continue
            live = await self._resources.get(ref)
            if live and _is_protected(live, plan):
                keeps.append(ref)
            elif not await holds_data(self._resources, ref):
                removes.append(ref)
            elif plan.by == "gitops":
                removes.append(ref)
                if live:
                    self.findings.append(_pruned_finding(ref, is_by_helm))
            else:
                keeps.append(ref)
                if live:
                    message = "It leaves the release. It stays in the cluster, since deleting it could lose data."
                    self.findings.append(finding_about(DATA_KEPT, ref, message))
        hooks = await self._hooks(release, after) if is_by_helm else []
        workloads = plan.workloads or [ref for ref in (*plan.writes, *removes, *keeps) if ref.kind in WORKLOAD_KINDS]
        changes = {"removes": removes, "keeps": keeps or None, "hooks": hooks or None, "workloads": workloads}
        return plan.model_copy(update=changes)

    async def _hooks(self, release: Release, after: ReleaseManifests) -> list[ObjectRef]:
        """A hook that holds data is named only with an error, so that it takes an exception to delete it."""
        hooks = []
        for ref in await self._refs(after.hooks_at(*UPGRADE_EVENTS), release):
            if not await holds_data(self._resources, ref):
                hooks.append(ref)
            elif await self._resources.get(ref):
                hooks.append(ref)
                message = "The chart has it as an upgrade hook, so Helm deletes it and creates it again."
                fix = "Turn the hook off in the chart's values, or add an exception if it may go."
                self.findings.append(finding_about(DELETES_DATA, ref, message, fix))
        return hooks

    async def _with_namespaces(self, manifests: Sequence[Json], release: Release) -> list[Json]:
        return await with_namespaces(
            self._resources, manifests, self._namespace, [*self._coming, *release.crds.values()]
        )

    async def _refs(self, manifests: Sequence[Json], release: Release) -> list[ObjectRef]:
        return list(map(ref_of, await self._with_namespaces(manifests, release)))


def _contents_of(release: Release) -> ReleaseManifests:
    templated = [release.crds[name].data for name in release.templated_crds]
    return ReleaseManifests([*release.manifests, *templated], release.hooks)


def _is_protected(live: Json, plan: InstallPlan) -> bool:
    """Whether the installer leaves it alone by itself."""
    if plan.installed:
        return has_keep_policy(live)
    metadata = as_dict(live["metadata"].get("labels")) | as_dict(live["metadata"].get("annotations"))
    return plan.by == "gitops" and any(word in metadata.get(key, "") for key, word in _PRUNE_OPT_OUTS.items())


def _pruned_finding(ref: ObjectRef, is_by_helm: bool) -> Finding:
    """Seatrial does not write what a GitOps tool manages, so the user must protect it."""
    if is_by_helm:
        rule = HELM_DELETES_CRD if ref.kind == crds.KIND else DELETES_DATA
        where = f" --namespace {ref.namespace}" if ref.namespace else ""
        fix = f"Run `kubectl annotate {ref.kind.lower()} {ref.name}{where} {KEEP_POLICY}=keep`, and plan again."
        return finding_about(rule, ref, "It leaves the chart, so the GitOps tool's `helm upgrade` deletes it.", fix)
    opt_outs = " or ".join(f"{key}={word}" for key, word in _PRUNE_OPT_OUTS.items())
    message = "It leaves the release, so the GitOps tool deletes it if it prunes."
    finding = finding_about(DELETES_DATA, ref, message, f"Annotate it with {opt_outs}, and plan again.")
    return replace(finding, severity=Severity.WARNING)


def usual_namespace(manifests: Sequence[Json]) -> str | None:
    named = Counter(ref.namespace for ref in map(ref_of, manifests) if ref.namespace and ref.kind in WORKLOAD_KINDS)
    return next((name for name, _ in named.most_common(1)), None)
