"""Rehearses in a disposable cluster, where the releases run as they ship."""

from collections.abc import Sequence
from typing import Self

from seatrial.installers.deletes import NEVER_DELETED
from seatrial.installers.helm import HelmCli
from seatrial.installers.installer import InClusterInstaller, InstallContext, Installer
from seatrial.installers.manifests import apply_manifest, in_apply_order
from seatrial.installers.pinned_inputs import PinnedInputs
from seatrial.installers.selection import installers_for
from seatrial.installers.workloads import PODS
from seatrial.kube.objects import ObjectClient, ref_of
from seatrial.kube.waiting import wait_until
from seatrial.model.crd import API_VERSION, KIND, Crd
from seatrial.model.document import Json, ObjectRef, as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.install_plan import InstallPlan
from seatrial.model.release import Release
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.rehearsal.runner import OperatorRunner
from seatrial.rewrite.crd_install import (
    ca_bundle_of,
    install,
    with_ca_bundle,
    without_server_fields,
    without_validation,
)
from seatrial.rewrite.crds import read_crd
from seatrial.rewrite.objects import collection_of, estimate_count, list_objects

# A CRD with this annotation was left by an earlier rehearsal, so its objects may be deleted.
_REHEARSAL_ANNOTATION = "seatrial.dev/rehearsal"
_LOG_LINES = "500"


class ClusterRunner(OperatorRunner):
    """Entering it refuses a cluster that holds objects of its own for these CRDs."""

    place = "cluster"
    runs_operator = True
    can_convert = True
    runs_webhooks = True
    # The operator gets its release's values, and can read whatever Secrets the cluster has.
    has_secrets = True
    default_timeout = 120

    def __init__(
        self,
        context: InstallContext,
        releases: Sequence[Release],
        install_plans: Sequence[InstallPlan],
        config: Sequence[Json],
    ) -> None:
        """Each release has an install plan, by Helm or by manifests, and has only a chart or only manifests."""
        self._context, self._releases, self._install_plans, self._config = context, releases, install_plans, config
        self.client, self._resources = context.client, ObjectClient(context.client)
        self._crd_names = sorted({name for release in releases for name in release.crds})
        workloads = list(dict.fromkeys(ref for plan in install_plans for ref in plan.workloads))
        with_all_workloads = install_plans[-1].model_copy(update={"workloads": workloads})
        # It stops and resumes the workloads of whichever release is in place.
        self._operator = InClusterInstaller(context, with_all_workloads, PinnedInputs(), "")
        self._installed: int | None = None
        self._ca_bundles: dict[str, str | None] = {}

    async def __aenter__(self) -> Self:
        for name in self._crd_names:
            crd = await read_crd(self.client, name)
            if crd is None or _REHEARSAL_ANNOTATION in crd.annotations:
                continue
            if await estimate_count(collection_of(self.client, crd)):
                cluster = self.client.target.name
                raise SeatrialError(f"cluster {cluster} has objects of {name}, so it is not taken to be disposable")
        return self

    async def reset(self, release: int) -> None:
        if self._installed != release:
            await self._uninstall()
            await self._install(self._releases[release], self._install_plans[release])
            self._installed = release
        await self._delete_crds()

    async def start(self) -> None:
        await self._operator.resume()

    async def close(self) -> None:
        try:
            await self._uninstall()
        except (SeatrialError, UpgradeStoppedError) as error:
            self._context.progress.note(f"The rehearsal's cluster could not be cleaned up: {error}")

    def adapt_crd(self, crd: Json, is_initial: bool) -> Json:
        metadata, spec = crd["metadata"], crd["spec"]
        if is_initial and (ca_bundle := self._ca_bundles.get(metadata["name"])):
            spec = with_ca_bundle(spec, ca_bundle)
        annotations = as_dict(metadata.get("annotations")) | {_REHEARSAL_ANNOTATION: "true"}
        return crd | {"metadata": metadata | {"annotations": annotations}, "spec": spec}

    def installers(self, hops: int, run: str) -> list[Installer]:
        # After the steps, nobody knows which release is in place.
        self._installed = None
        inputs = [PinnedInputs(release.chart, release.manifests) for release in self._releases[1:]]
        return installers_for(self._install_plans[1:], inputs, self._context, run)

    async def log(self) -> list[str]:
        lines = []
        for pod in await self._operator.workloads.pods():
            path = PODS.path(pod["metadata"]["namespace"], pod["metadata"]["name"], "log")
            for container in pod["spec"]["containers"]:
                params = {"container": container["name"], "tailLines": _LOG_LINES}
                reply = await self.client.request("GET", path, params=params, accept="*/*")
                lines += reply.content.decode(errors="replace").splitlines() if reply.ok else [reply.message]
        return lines

    async def keeps_owner(self, reference: Json) -> bool:
        """The garbage collector deletes an object whose owner it can look for and cannot find."""
        return await self._resources.served(reference["apiVersion"], reference["kind"]) is None

    async def _install(self, release: Release, plan: InstallPlan) -> None:
        await self.create_namespaces({plan.namespace, *(ref.namespace for ref in plan.writes)})
        for name in release.crds.keys() - set(release.templated_crds):
            await install(self.client, self.adapt_crd(release.crds[name].data, is_initial=False))
        await self._apply_config(self._config)
        if release.chart:
            await HelmCli(self.client.target, plan).run("install", "--skip-crds", chart=release.chart)
        for data in in_apply_order(release.manifests):
            await apply_manifest(self._resources, data)
        await self._operator.resume()
        present = [await read_crd(self.client, name) for name in release.crds]
        self._ca_bundles = {crd.name: ca_bundle_of(crd.spec) for crd in present if crd}

    async def _uninstall(self) -> None:
        self._installed = None
        await self._delete_crds()
        if self._releases[-1].chart:
            await HelmCli(self.client.target, self._install_plans[-1]).run(
                "uninstall", "--no-hooks", "--ignore-not-found"
            )
        for ref in {*(ref for plan in self._install_plans for ref in plan.writes), *map(ref_of, self._config)}:
            if ref.kind not in NEVER_DELETED:
                await self._resources.delete(ref)

    async def _delete_crds(self) -> None:
        """The operator stops first, so that it takes no deletion for an order to tear something down."""
        await self._operator.stop()
        for name in self._crd_names:
            if crd := await read_crd(self.client, name):
                await self._delete_crd(crd)

    async def _delete_crd(self, crd: Crd) -> None:
        # The CRD's webhook has stopped with the operator, so the objects could not even be listed.
        permissive = without_server_fields(crd) | {"spec": without_validation(crd, crd.storage_version)["spec"]}
        crd = await install(self.client, self.adapt_crd(permissive, is_initial=False))
        identity = {"apiVersion": f"{crd.group}/{crd.storage_version}", "kind": crd.kind}
        async for one in list_objects(collection_of(self.client, crd)):
            if one.metadata.get("finalizers"):
                await self._resources.edit(ref_of(identity | {"metadata": one.metadata}), _remove_finalizers)
        await self._resources.delete(ObjectRef(API_VERSION, KIND, None, crd.name))

        async def is_gone() -> bool:
            return await read_crd(self.client, crd.name) is None

        await wait_until(is_gone, f"the rehearsal's cluster to delete {crd.name}")


def _remove_finalizers(live: Json) -> Json | None:
    return {"metadata": {"finalizers": None}} if live["metadata"].get("finalizers") else None
