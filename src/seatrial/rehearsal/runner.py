"""Where a rehearsal's operator runs: the interface, and the two runners that use a sandbox.

`image_runner` runs the releases' own images in a sandbox, and `cluster_runner` uses a disposable cluster.
"""

import abc
import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from seatrial.installers.installer import Installer
from seatrial.installers.manifests import apply_manifest
from seatrial.kube.client import Client
from seatrial.kube.objects import ObjectClient, is_secret, ref_of
from seatrial.kube.resources import Resource
from seatrial.model.crd import Crd
from seatrial.model.document import Json, Location, Origin
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.progress import Progress
from seatrial.programs.group import ProcessGroup
from seatrial.rehearsal.logs import printable
from seatrial.rehearsal.snapshot import ClusterSnapshot
from seatrial.sandbox.control_plane import CUSTOM_RESOURCES_ONLY, EVERY_API
from seatrial.sandbox.session import open_sandbox
from seatrial.sandbox.webhook_proxy import Webhook, WebhookProxy, open_webhook_proxy

_NAMESPACES = Resource("", "v1", "namespaces")
_LOG_BYTES = 256 * 1024


class OperatorRunner(abc.ABC):
    """An API server to rehearse on, and the life cycle of the operator there.

    Releases are numbered: 0 is the installed one, and hop N leads from release N to release N + 1.
    """

    place: Literal["sandbox", "cluster"]
    # It changes with each `reset`.
    client: Client
    runs_operator: bool
    # A CRD's conversion webhook can be called here.
    can_convert: bool
    # The operator's own admission and conversion webhooks run here.
    runs_webhooks = False
    # The operator is given a Secret or a setting, which anything that it prints could hold.
    has_secrets: bool
    # The operator may make no progress for this many seconds, unless the Upgrade file says otherwise.
    default_timeout: float

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @abc.abstractmethod
    async def reset(self, release: int) -> None:
        """Leaves no CRD and no object, and that release's operator ready to `start`."""

    @abc.abstractmethod
    async def start(self) -> None: ...

    @abc.abstractmethod
    async def close(self) -> None:
        """Stops the operator, and removes what the rehearsal made."""

    @abc.abstractmethod
    def adapt_crd(self, crd: Json, is_initial: bool) -> Json:
        """Returns the CRD as it must be here. It `is_initial` if it is loaded at the start, and not by a step."""

    @abc.abstractmethod
    def installers(self, hops: int, run: str) -> list[Installer]:
        """Returns what the steps of each hop use to stop, replace and restore the operator here."""

    @abc.abstractmethod
    async def log(self) -> list[str]:
        """Returns the last lines that the operator has printed."""

    def redact(self, line: str) -> str:
        return printable(line)

    def has_exited(self) -> bool:
        return False

    @contextlib.asynccontextmanager
    async def watching(self, state: ClusterSnapshot, findings: list[Finding]) -> AsyncIterator[None]:
        """Wraps the steps of an upgrade, and adds to `findings` what the operator restarts, deletes or is forbidden."""
        yield

    async def keeps_owner(self, reference: Json) -> bool:
        """Whether an object can keep its reference to an owner that is not copied."""
        return True

    async def create_namespaces(self, names: set[str | None]) -> None:
        for name in sorted(filter(None, names)):
            reply = await self.client.request("POST", _NAMESPACES.path(), {"metadata": {"name": name}}, idempotent=True)
            if reply.status != 409:
                reply.require(f"create the namespace {name} for the rehearsal")

    async def _apply_config(self, config: Sequence[Json]) -> None:
        """`config` holds the Secrets and ConfigMaps that the user lets the operator have."""
        await self.create_namespaces({data["metadata"]["namespace"] for data in config})
        for data in config:
            await apply_manifest(ObjectClient(self.client), data)


class SandboxRunner(OperatorRunner):
    """Runs no operator. Each `reset` starts a new sandbox."""

    place = "sandbox"
    runs_operator = False
    has_secrets = False
    default_timeout = 15

    def __init__(self, version: str | None, webhook: Webhook | None, progress: Progress) -> None:
        self._version, self._webhook, self._progress = version, webhook, progress
        self.can_convert = webhook is not None
        self._stack = contextlib.AsyncExitStack()
        self._proxy: WebhookProxy | None = None

    async def reset(self, release: int) -> None:
        await self.close()
        flags = EVERY_API if self.runs_operator else CUSTOM_RESOURCES_ONLY
        sandbox = await self._stack.enter_async_context(open_sandbox(self._version, self._progress, flags))
        self.sandbox, self._plane = sandbox, sandbox.plane
        self.client = await self._plane.client()
        # If another version had to stand in, the next start need not look for the wanted one again.
        self._version = await sandbox.version()
        if self._webhook:
            self._proxy = await self._stack.enter_async_context(open_webhook_proxy(self._plane, self._webhook))

    async def start(self) -> None:
        pass

    async def close(self) -> None:
        await self._stack.aclose()

    def adapt_crd(self, crd: Json, is_initial: bool) -> Json:
        """The sandbox never calls an address that it found in a manifest."""
        parsed, conversion = Crd(crd, Origin(Location())), {"strategy": "None"}
        if parsed.has_webhook and self._proxy:
            webhook = parsed.conversion["webhook"] | {"clientConfig": self._proxy.client_config(parsed)}
            conversion = parsed.conversion | {"webhook": webhook}
        return crd | {"spec": crd["spec"] | {"conversion": conversion}}

    def installers(self, hops: int, run: str) -> list[Installer]:
        return [Installer() for _ in range(hops)]

    async def log(self) -> list[str]:
        return []


@dataclass(frozen=True)
class OperatorCommand:
    arguments: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    folder: Path

    def find_program(self) -> str:
        name = self.arguments[0]
        if program := shutil.which(str(self.folder.absolute() / name) if "/" in name else name):
            return program
        raise SeatrialError(f"{name} is not a program that can be run from {self.folder}")


class CommandRunner(SandboxRunner):
    """Runs each release's operator as a local command, against a sandbox."""

    runs_operator = True

    def __init__(
        self,
        commands: Sequence[OperatorCommand],
        config: Sequence[Json],
        version: str | None,
        webhook: Webhook | None,
        progress: Progress,
    ) -> None:
        """There is one command for each release."""
        super().__init__(version, webhook, progress)
        self._commands, self._config = commands, config
        self.has_secrets = any(is_secret(ref_of(data)) for data in config) or any(one.env for one in commands)
        self._running = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._release = 0

    async def reset(self, release: int) -> None:
        await super().reset(release)
        self._release = release
        self._log = self._plane.folder / "operator.log"
        self._log.touch()
        await self._apply_config(self._config)

    async def start(self) -> None:
        if self._process is not None:
            return
        command, home = self._commands[self._release], tempfile.mkdtemp(dir=self._plane.folder)
        env = {**command.env, "HOME": home, "KUBECONFIG": str(self._plane.write_kubeconfig())}
        arguments = [command.find_program(), *command.arguments[1:]]
        group = self._running.enter_context(ProcessGroup())
        self._process = group.start(arguments, cwd=command.folder, log=self._log, env=env)

    def stop(self) -> None:
        self._running.close()
        self._process = None

    def switch_to(self, release: int) -> None:
        """Stops the operator. The next `start` runs the command of `release`."""
        self.stop()
        self._release = release

    async def close(self) -> None:
        self.stop()
        await super().close()

    def has_exited(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def installers(self, hops: int, run: str) -> list[Installer]:
        return [_CommandInstaller(self, hop) for hop in range(hops)]

    async def log(self) -> list[str]:
        with self._log.open("rb") as file:
            file.seek(max(self._log.stat().st_size - _LOG_BYTES, 0))
            lines = file.read().decode(errors="replace").splitlines()
        if self._process and self.has_exited():
            lines.append(f"(exited with status {self._process.poll()})")
        return lines


class _CommandInstaller(Installer):
    def __init__(self, runner: CommandRunner, hop: int) -> None:
        self._runner, self._hop = runner, hop

    async def stop(self) -> None:
        self._runner.stop()

    async def upgrade(self, saved: Json) -> None:
        self._runner.switch_to(self._hop + 1)

    async def restore(self, saved: Json) -> None:
        self._runner.switch_to(self._hop)

    async def resume(self) -> None:
        await self._runner.start()

    def has_exited(self) -> bool:
        return self._runner.has_exited()
