"""An operator that is a Helm release."""

import asyncio
import os
import shutil
from pathlib import Path

from seatrial.kube.client import METADATA_LIST
from seatrial.kube.resources import CRDS
from seatrial.model.crd import API_VERSION, KIND
from seatrial.model.document import Json, mapping
from seatrial.model.errors import SeatrialError
from seatrial.model.rules.upgrade import STEP_FAILED
from seatrial.model.text import shorten
from seatrial.programs.group import ProcessGroup
from seatrial.programs.scratch import private_folder
from seatrial.sources.spec import Source
from seatrial.upgrade.formats.plan import Ref
from seatrial.upgrade.halting import HaltError
from seatrial.upgrade.operators.deployed import Deployed
from seatrial.upgrade.operators.helm_records import deployed, release_of, revisions
from seatrial.upgrade.operators.scrubbing import Scrubber

_POLICY = "helm.sh/resource-policy"


def helm_program() -> str:
    if program := shutil.which("helm"):
        return program
    raise SeatrialError("the operator is a Helm release, and helm is not on PATH; install it")


class HelmRelease(Deployed):
    @property
    def _release(self) -> tuple[str, str]:
        return self.delivery.namespace, str(self.delivery.release)

    async def capture(self) -> Json:
        revision = await deployed(self.setting.client, *self._release)
        if revision is None:
            raise HaltError(STEP_FAILED.finding(f"The Helm release {'/'.join(self._release)} is not deployed."))
        return {"revision": revision.number, "crds": list(await self._own_crds())}

    async def upgrade(self, saved: Json) -> None:
        client, description = self.setting.client, f"Seatrial {self.name}"
        *_, last = await revisions(client, *self._release)
        if (
            mapping((await last.read(client)).get("info")).get("description") == description
            and last.status == "deployed"
        ):
            return
        # A killed helm leaves its revision pending, and every later upgrade is refused.
        if last.status == "pending-upgrade" and last.number > saved["revision"]:
            await self.resources.delete(
                Ref(api_version="v1", kind="Secret", namespace=last.namespace, name=last.secret)
            )
        await self._keep_crds_but(self.delivery.templated)
        assert self.materials.chart
        # Pruned history could take the revision to go back to with it.
        flags = ["--reset-values", "--history-max=0", f"--description={description}"]
        await self.deliver("upgrade", self.materials.chart, *flags)

    async def restore(self, saved: Json) -> None:
        await self._keep_crds_but(saved["crds"])
        await self.helm("rollback", "--history-max=0", "--", self._release[1], str(saved["revision"]))

    async def deliver(self, verb: str, chart: Source, *flags: str) -> None:
        values = [f"--values={file}" for file in chart.values.files]
        values += [f"--set={assignment}" for assignment in chart.values.assignments]
        await self.helm(verb, *flags, *values, "--", self._release[1], chart.target)

    async def helm(self, verb: str, *arguments: str) -> None:
        """It ends with Seatrial, so that a resumed run never races it."""
        cluster = self.setting.cluster
        flags = [f"--namespace={self.delivery.namespace}", f"--timeout={self.timeout:.0f}s"]
        flags += [f"--kubeconfig={cluster.kubeconfig}"] if cluster.kubeconfig else []
        flags += [f"--kube-context={cluster.context}"] if cluster.context else []
        flags += [f"--kube-as-user={cluster.impersonate_user}"] if cluster.impersonate_user else []
        flags += [f"--kube-as-group={group}" for group in cluster.impersonate_groups]
        # These would send helm to another cluster, or to other records, than the ones that we have checked.
        env = {key: value for key, value in os.environ.items() if not key.startswith(("HELM_KUBE", "HELM_DRIVER"))}
        with private_folder() as folder, ProcessGroup() as group:
            log = folder / "helm.log"
            process = group.start([helm_program(), verb, *flags, *arguments], cwd=Path.cwd(), log=log, env=env)
            while process.poll() is None:
                await asyncio.sleep(0.05)
            said = log.read_text(errors="replace")
        if process.returncode:
            cause = Scrubber.of(self.materials).scrub(" ".join(said[max(said.find("Error: "), 0) :].split()))
            raise HaltError(STEP_FAILED.finding(f"`helm {verb}` failed. {shorten(cause, 600)}"))

    async def _own_crds(self) -> dict[str, Json]:
        items = self.setting.client.items(CRDS.path(), accept=METADATA_LIST)
        return {item["metadata"]["name"]: item async for item in items if release_of(item) == self._release}

    async def _keep_crds_but(self, staying: list[str]) -> None:
        """Helm deletes a CRD that leaves the templates, and every object with it."""

        def keeping(live: Json) -> Json | None:
            is_kept = live["metadata"]["annotations"].get(_POLICY) == "keep"
            return None if is_kept else {"metadata": {"annotations": {_POLICY: "keep"}}}

        for name in (await self._own_crds()).keys() - set(staying):
            await self.resources.edit(Ref(api_version=API_VERSION, kind=KIND, name=name), keeping)
