"""Sets up the operator's runner that the Upgrade file asks for, once the user has agreed to it."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import orjson

from seatrial.installers.installer import InstallContext
from seatrial.kube.client import Client
from seatrial.kube.kubeconfig import resolve_target
from seatrial.kube.objects import ObjectClient, as_manifest, in_namespace, is_secret, ref_of, with_namespaces
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.crd import KIND, Crd, CrdDelivery
from seatrial.model.document import Json, Location, ObjectRef, Origin
from seatrial.model.install_plan import InstallPlan
from seatrial.model.progress import Progress
from seatrial.model.release import Release
from seatrial.model.source import ManifestSource, SourceForm
from seatrial.rehearsal.cluster_runner import ClusterRunner
from seatrial.rehearsal.image_runner import ImageRunner
from seatrial.rehearsal.operators.install import RenderedRelease
from seatrial.rehearsal.runner import CommandRunner, OperatorCommand, OperatorRunner
from seatrial.sandbox.webhook_proxy import Webhook
from seatrial.upgrade.formats.plan import Plan
from seatrial.upgrade.formats.upgrade_file import Rehearsal, UpgradeFile
from seatrial.upgrade.planning.inputs import PlanInputs, identify_cluster

_CONSENT = (
    "The rehearsal will run each release's operator {}. It gets copies of your objects, can reach the "
    "network, and may act on what they describe."
)
_INSTALLED = "the installed release"


@dataclass(frozen=True)
class RunnerFactory:
    request: UpgradeFile
    inputs: PlanInputs
    # These two are of the cluster that is to be upgraded, which is only read.
    resources: ObjectClient
    cluster: ClusterOptions
    webhook: Webhook | None
    ask: Callable[[str], Awaitable[None]]
    scratch: Path
    progress: Progress

    @contextlib.asynccontextmanager
    async def open(self, rehearsal: Rehearsal, plan: Plan) -> AsyncIterator[OperatorRunner]:
        if rehearsal.operator:
            async with await self._command_runner(rehearsal) as runner:
                yield runner
            return
        if rehearsal.images:
            async with await self._image_runner(rehearsal) as runner:
                await runner.prepare()
                yield runner
            return
        cluster = ClusterOptions(context=rehearsal.context, kubeconfigs=self.cluster.kubeconfigs)
        async with (
            Client(resolve_target(cluster)) as client,
            await self._cluster_runner(client, rehearsal, plan) as runner,
        ):
            yield runner

    async def _command_runner(self, rehearsal: Rehearsal) -> OperatorRunner:
        commands = [OperatorCommand(one.command, one.env, self.request.path.parent) for one in self.request.commands]
        await self.ask(_CONSENT.format("on this machine, as you"))
        config = await self._read_config(rehearsal)
        return CommandRunner(commands, config, self.inputs.state.version, self.webhook, self.progress)

    async def _image_runner(self, rehearsal: Rehearsal) -> ImageRunner:
        """Nobody is asked to agree, since a confined image can reach nothing but the sandbox."""
        inputs, plan = self.inputs, self._install_plans("images")[0]
        if inputs.installed and plan.by == "helm":
            contents = inputs.installed.contents
            crds = {
                one["metadata"]["name"]: Crd(one, Origin(Location()))
                for one in contents.manifests
                if one["kind"] == KIND
            }
            first = Release(_INSTALLED, crds, manifests=contents.manifests, hooks=contents.hooks)
        elif inputs.before and inputs.before.manifests:
            first = inputs.before
        else:
            first, _ = await self._installed_release(plan, ())
        releases = []
        for release in (first, *inputs.releases):
            coming = [*inputs.state.crds.values(), *release.crds.values()]
            manifests = await with_namespaces(self.resources, release.manifests, plan.namespace, coming)
            hooks = await with_namespaces(self.resources, release.hooks, plan.namespace, coming)
            rendered = RenderedRelease(
                plan.namespace, plan.release or self.request.name, release.crds, manifests, hooks
            )
            releases.append(rendered.with_secrets_withheld(is_live=True, named=rehearsal.secrets))
        config = await self._read_config(rehearsal)
        return ImageRunner(releases, config, inputs.state.version, inputs.options.mirrors, self.progress)

    def _install_plans(self, key: str) -> list[InstallPlan]:
        """`key` is the one of `rehearsal` that needs an operator in each release."""
        plans = [one for one in self.inputs.install_plans if one and one.by != "hand"]
        if len(plans) < len(self.inputs.install_plans):
            cause = "a release has no operator to install; give commands in rehearsal.operator, or leave rehearsal out"
            raise self.request.mistake(cause, "rehearsal", key)
        return plans

    async def _cluster_runner(self, client: Client, rehearsal: Rehearsal, plan: Plan) -> OperatorRunner:
        request, inputs = self.request, self.inputs
        if (await identify_cluster(client)).uid == inputs.cluster.uid:
            raise request.mistake("this is the cluster to be upgraded; name a disposable one", "rehearsal", "context")
        real_plans = self._install_plans("context")
        secrets = {name.partition("/")[2] for name in rehearsal.secrets}
        first, templated = await self._installed_release(real_plans[0], secrets)
        releases = [_with_crds(first, plan, {one.crd: one.old for one in plan.hops[0].routes}, templated)]
        for hop, real_plan, release in zip(plan.hops, real_plans, inputs.releases, strict=True):
            keys = {route.crd: route.new for route in hop.routes}
            if real_plan.by == "helm":
                releases.append(_with_crds(replace(release, manifests=[]), plan, keys, real_plan.templated))
            else:
                pairs = zip(release.manifests, real_plan.writes, strict=True)
                manifests = [in_namespace(data, ref.namespace) for data, ref in pairs]
                releases.append(_with_crds(replace(release, chart=None, manifests=manifests), plan, keys, ()))
        install_plans = list(map(_rehearsed_install, releases, [real_plans[0], *real_plans]))
        await self.ask(_CONSENT.format(f"in cluster {client.target.name}, in place of any that is there"))
        context = InstallContext(client, self.progress, self.ask, is_disposable=True)
        return ClusterRunner(context, releases, install_plans, await self._read_config(rehearsal))

    async def _installed_release(self, plan: InstallPlan, secrets: Collection[str]) -> tuple[Release, list[str]]:
        """Returns it without CRDs, and the names of the CRDs that Helm brings with it.

        It comes from the source that `from` names, or else from the cluster, less the Secrets not in `secrets`.
        """
        before, installed = self.inputs.before, self.inputs.installed
        if plan.by == "helm" and before and before.chart:
            return Release(_INSTALLED, {}, chart=before.chart), before.templated_crds
        if plan.by == "helm" and installed:
            manifests = [
                one for one in installed.contents.manifests if not is_secret(ref_of(one)) or ref_of(one).name in secrets
            ]
            templated = [str(ref_of(one).name) for one in manifests if one["kind"] == KIND]
            return Release(_INSTALLED, {}, chart=_chart_of(manifests, self.scratch / "installed")), templated
        if before and before.manifests:
            manifests = await with_namespaces(self.resources, before.manifests, plan.namespace, before.crds.values())
        else:
            refs = dict.fromkeys(ref for ref in (*plan.writes, *plan.removes, *plan.workloads) if not is_secret(ref))
            manifests = [as_manifest(live) for ref in refs if (live := await self.resources.get(ref))]
        return Release(_INSTALLED, {}, manifests=manifests), []

    async def _read_config(self, rehearsal: Rehearsal) -> list[Json]:
        """Reads the Secrets and ConfigMaps that the Upgrade file lets the operator have."""
        found = []
        wanted = (("Secret", "secrets", rehearsal.secrets), ("ConfigMap", "configMaps", rehearsal.config_maps))
        for kind, key, names in wanted:
            for index, written in enumerate(names):
                namespace, name = written.split("/")
                live = await self.resources.get(ObjectRef("v1", kind, namespace, name))
                if live is None:
                    raise self.request.mistake(f"the cluster has no {kind} {written}", "rehearsal", key, index)
                found.append(as_manifest(live))
        return found


def _with_crds(release: Release, plan: Plan, keys: Mapping[str, str | None], templated: Collection[str]) -> Release:
    """The release gets the CRDs as the plan embeds them under `keys`."""
    crds = {
        name: replace(plan.crd(key), delivery=CrdDelivery.TEMPLATE if name in templated else CrdDelivery.UNKNOWN)
        for name, key in keys.items()
        if key
    }
    return replace(release, crds=crds)


def _rehearsed_install(release: Release, real: InstallPlan) -> InstallPlan:
    """What Helm does not install in the real cluster is applied as manifests here, also where a GitOps tool would."""
    if release.chart:
        return real
    return real.model_copy(update={"by": "manifests", "writes": list(map(ref_of, release.manifests)), "timeout": "5m"})


def _chart_of(manifests: list[Json], folder: Path) -> ManifestSource:
    """Helm's record holds what a chart rendered, and not its subcharts. This chart renders the same again."""
    (folder / "templates").mkdir(parents=True)
    (folder / "Chart.yaml").write_text("apiVersion: v2\nname: installed\nversion: 0.0.0\n")
    for index, data in enumerate(manifests):
        (folder / f"{index}.json").write_bytes(orjson.dumps(data))
        template = f'{{{{ .Files.Get "{index}.json" | fromJson | toYaml }}}}\n'
        (folder / "templates" / f"{index}.yaml").write_text(template)
    return ManifestSource(SourceForm.HELM, _INSTALLED, str(folder))
