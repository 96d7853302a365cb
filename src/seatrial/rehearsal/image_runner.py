"""Rehearses a plan in a sandbox, where each release's operator runs from its own images."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence

from seatrial.installers.installer import Installer
from seatrial.installers.workloads import WORKLOAD_KINDS, bypass_webhooks, end_bypass
from seatrial.kube.objects import ObjectClient
from seatrial.model.document import Document, Json, Origin
from seatrial.model.findings import Finding
from seatrial.model.progress import Progress
from seatrial.model.rules.upgrade import STEP_FAILED
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.rehearsal.logs import LogRedactor
from seatrial.rehearsal.operators.changes import ChangeReview, Noise
from seatrial.rehearsal.operators.failures import FailureReview, of_settling
from seatrial.rehearsal.operators.install import (
    Action,
    OperatorSandbox,
    RenderedRelease,
    Rollout,
    cluster_ips_of,
    open_operator_sandbox,
    shipped_by,
)
from seatrial.rehearsal.operators.objects import UserObject
from seatrial.rehearsal.operators.observation import has_given_up, is_healthy, log_of
from seatrial.rehearsal.operators.settling import OperatorWatch
from seatrial.rehearsal.runner import OperatorRunner
from seatrial.rehearsal.snapshot import ClusterSnapshot
from seatrial.rewrite.crd_install import ca_bundle_of, with_ca_bundle


class ImageRunner(OperatorRunner):
    """Each `reset` starts a new sandbox."""

    place = "sandbox"
    runs_operator = True
    can_convert = True
    runs_webhooks = True
    # Its log is redacted, since it knows every Secret that the operator has.
    has_secrets = False
    default_timeout = 30

    def __init__(
        self,
        releases: Sequence[RenderedRelease],
        config: Sequence[Json],
        version: str | None,
        mirrors: Mapping[str, str],
        progress: Progress,
    ) -> None:
        self._releases, self._config = releases, config
        self._version, self._mirrors, self._progress = version, mirrors, progress
        self._redactor = LogRedactor(config, [data for release in releases for data in release.everything])
        self._stack = contextlib.AsyncExitStack()
        self._release = 0
        # This is set from when a release's objects are in place until its pods start.
        self._pending: tuple[Action, Rollout] | None = None
        self._rollout = Rollout()
        self._is_stopped, self._is_unused = True, False

    async def prepare(self) -> None:
        """Raises CannotRunError if an image cannot be had or run. The first `reset` keeps this sandbox."""
        await self._open()
        self._is_unused = True

    async def reset(self, release: int) -> None:
        self._release = release
        if self._is_unused:
            self._is_unused = False
        else:
            await self._open()

    async def _open(self) -> None:
        await self.close()
        sandbox = open_operator_sandbox(self._version, self._mirrors, self._progress, cluster_ips_of(self._releases))
        self._operators: OperatorSandbox = await self._stack.enter_async_context(sandbox)
        self.client, self._is_stopped = self._operators.client, True
        # If another version had to stand in, the next start need not look for the wanted one again.
        self._version = await self._operators.sandbox.version()
        await self._operators.prepare(self._releases)
        await self._apply_config(self._config)

    async def start(self) -> None:
        """The release is installed only now, so that its webhooks do not meet the objects as they are loaded."""
        await self.switch_to(self._release, "install")
        await self.resume()

    async def close(self) -> None:
        await self._stack.aclose()

    def adapt_crd(self, crd: Json, is_initial: bool) -> Json:
        """A CA bundle from the real cluster is of no use here. The release has its own, or has one injected."""
        shipped = self._releases[self._release].crds.get(crd["metadata"]["name"])
        if not is_initial:
            return crd
        return crd | {"spec": with_ca_bundle(crd["spec"], ca_bundle_of(shipped.spec) if shipped else None)}

    def installers(self, hops: int, run: str) -> list[Installer]:
        return [_ImageInstaller(self, hop) for hop in range(hops)]

    async def log(self) -> list[str]:
        return [line for pod in self._operators.node.pods() for line in log_of(pod)]

    def redact(self, line: str) -> str:
        return self._redactor.text(line)

    def has_exited(self) -> bool:
        return all(map(has_given_up, self._operators.node.pods()))

    async def keeps_owner(self, reference: Json) -> bool:
        """The garbage collector deletes an object whose owner it can look for and cannot find."""
        return await ObjectClient(self.client).served(reference["apiVersion"], reference["kind"]) is None

    @contextlib.asynccontextmanager
    async def watching(self, state: ClusterSnapshot, findings: list[Finding]) -> AsyncIterator[None]:
        watch = OperatorWatch(self._operators)
        origin = Origin(state.objects.location)
        objects = (
            UserObject.of(Document(data, origin), crd)
            for crd in state.crds.values()
            for data in state.objects.of(crd.name)
        )
        watch.checked = {one.key: one for one in objects}
        first = await watch.start(self._rollout)
        control = await watch.observe_old(first)
        yield
        # The steps have seen to it that the objects are reconciled.
        seen = await watch.observe(self._rollout, control, probes=False)
        shipped = [shipped_by([release]) for release in self._releases]
        everything = set().union(*shipped)
        changes = ChangeReview(watch.checked, everything, everything - shipped[-1], Noise.between(first, control))
        findings += FailureReview(watch.checked, first, control, set(), self._redactor).of_rights(seen)
        findings += changes.after_upgrade(control, seen)
        findings += [*of_settling(control, "old"), *of_settling(seen, "new")]

    async def bypass_admission(self) -> None:
        manifests = self._releases[self._release].manifests
        await bypass_webhooks(self._operators.objects, [data for data in manifests if data["kind"] in WORKLOAD_KINDS])

    async def stop(self) -> None:
        await self.bypass_admission()
        await self._operators.node.stop()
        self._is_stopped = True

    async def switch_to(self, release: int, action: Action) -> None:
        """Writes that release's objects, but not its CRDs. Its pods start with the next `resume`."""
        self._release, self._pending = release, (action, Rollout())
        await self._operators.apply([self._releases[release]], *self._pending)

    async def resume(self) -> None:
        await end_bypass(self._operators.objects)
        if self._pending:
            await self._operators.start(*self._pending)
            self._rollout, self._pending = self._pending[1], None
        elif self._is_stopped:
            await self._operators.restart()
        self._is_stopped = False
        if pod := next(
            (one for one in (*self._rollout.hooks, *self._operators.node.pods()) if not is_healthy(one)), None
        ):
            reason = self.redact(pod.cannot_run or pod.waiting)
            message = f"{pod.workload} does not run in the sandbox" + (f": {reason}" if reason else ".")
            raise UpgradeStoppedError(STEP_FAILED.finding(message))


class _ImageInstaller(Installer):
    def __init__(self, runner: ImageRunner, hop: int) -> None:
        self._runner, self._hop = runner, hop

    async def bypass_admission(self) -> None:
        await self._runner.bypass_admission()

    async def stop(self) -> None:
        await self._runner.stop()

    async def upgrade(self, saved: Json) -> None:
        await self._runner.switch_to(self._hop + 1, "upgrade")

    async def restore(self, saved: Json) -> None:
        await self._runner.switch_to(self._hop, "rollback")

    async def resume(self) -> None:
        await self._runner.resume()

    def has_exited(self) -> bool:
        return self._runner.has_exited()
