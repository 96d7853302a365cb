"""The life of one pod, as the kubelet leads it: volumes, init containers, containers, probes and restarts."""

import asyncio
import contextlib
import posixpath
import shutil
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from seatrial.kube.client import Client
from seatrial.kube.pod_settings import is_sidecar
from seatrial.model.document import Json, ObjectRef
from seatrial.model.errors import SeatrialError, first_of
from seatrial.model.limits import MIB
from seatrial.pods.container import Log, Mount, bwrap_options, command_of, run_process
from seatrial.pods.images import Image
from seatrial.pods.inputs import TOKEN_FOLDER, TOKEN_VOLUME, MissingInputError, PodInputs, expand
from seatrial.pods.namespaces import Namespaces, Usage, open_namespaces
from seatrial.pods.network import Network, connect
from seatrial.pods.probes import Prober
from seatrial.pods.status import CannotRunError, ContainerStatus, Limits, PodStatus
from seatrial.sandbox.egress import Streams

_WATCH_INTERVAL = 0.1
_LONGEST_BACKOFF = 8
# A container that has failed this often in a row is in a crash loop, until it has stayed up for a while.
_CRASH_LOOP, _STABLE_SECONDS = 4, 10
# A pod with no readiness probe is ready before it listens, so a call in its first seconds waits for it.
_STARTING_SECONDS, _CONNECT_SECONDS = 30, 5
_KILLED = 137
_EMPTY_DIRS = "/scratch/volumes"

Result = TypeVar("Result")


@dataclass(frozen=True)
class Runtime:
    """This is what all pods of a node share."""

    client: Client
    network: Network
    bwrap: Path
    limits: Limits
    folder: Path
    ca_bundle: bytes
    api_address: str


@dataclass
class _Container:
    spec: Json
    image: Image
    log: Log = field(default_factory=Log)
    exit_codes: list[int] = field(default_factory=list)
    failures: int = 0
    running_since: float | None = None
    has_started: asyncio.Event = field(default_factory=asyncio.Event)
    is_ready: bool = False

    @property
    def uptime(self) -> float:
        return 0 if self.running_since is None else time.monotonic() - self.running_since

    def status(self) -> ContainerStatus:
        return ContainerStatus(
            self.spec["name"],
            self.spec["image"],
            running=self.running_since is not None,
            ready=self.is_ready,
            exit_codes=tuple(self.exit_codes),
            log=tuple(self.log.lines),
            is_crash_looping=self.failures >= _CRASH_LOOP and self.uptime < _STABLE_SECONDS,
        )


class Pod:
    """`manifest` is its Pod object. With `attempts` it runs to an end, as a Job's does; without, for ever."""

    def __init__(
        self,
        runtime: Runtime,
        release: str,
        workload: ObjectRef,
        manifest: Json,
        images: Mapping[str, Image],
        attempts: int | None,
        on_change: Callable[["Pod"], None],
    ) -> None:
        self.release, self.workload, self.manifest, self.attempts = release, workload, manifest, attempts
        self.name: str = manifest["metadata"]["name"]
        self.namespace: str = manifest["metadata"]["namespace"]
        self.address: str = manifest["status"]["podIP"]
        self.phase, self.is_stopped, self.cpu_seconds = "Pending", False, 0.0
        self._runtime, self._on_change, self._folder = runtime, on_change, runtime.folder / self.address
        self.inputs = PodInputs(runtime.client, manifest, self._folder / "volumes", runtime.ca_bundle, runtime.limits)
        self._init = [_Container(one, images[one["image"]]) for one in manifest["spec"].get("initContainers", [])]
        self._main = [_Container(one, images[one["image"]]) for one in manifest["spec"]["containers"]]
        self._waiting = self._cannot_run = ""
        self._namespaces: Namespaces | None = None
        self._writing_volumes, self._inputs_changed = asyncio.Lock(), asyncio.Event()
        self._folder.mkdir()
        (self._folder / "hosts").touch()
        # No name server answers there, so a name that is not in the hosts file fails at once.
        (self._folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")

    @property
    def is_ready(self) -> bool:
        sidecars = [one for one in self._init if is_sidecar(one.spec)]
        return all(container.is_ready for container in (*sidecars, *self._main))

    def status(self) -> PodStatus:
        return PodStatus(
            self.workload,
            self.name,
            self.namespace,
            self.inputs.service_account,
            self.phase,
            self.is_ready,
            self._waiting,
            self._cannot_run,
            tuple(container.status() for container in (*self._init, *self._main)),
        )

    def write_hosts(self, lines: Sequence[str]) -> None:
        own = ["127.0.0.1 localhost", "::1 localhost", f"{self.address} {self.name}"]
        # The file is mounted, so it must stay the same file, and it must never be empty.
        with contextlib.suppress(FileNotFoundError), (self._folder / "hosts").open("r+") as file:
            file.write("\n".join([*own, *lines, ""]))
            file.truncate()

    async def connect(self, port: int) -> Streams | None:
        is_starting = min(container.uptime for container in self._main) < _STARTING_SECONDS
        deadline = time.monotonic() + (_CONNECT_SECONDS if is_starting else 0)
        while self._namespaces:
            with contextlib.suppress(ConnectionRefusedError):
                return await connect(self._namespaces, self.address, port)
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(_WATCH_INTERVAL)
        return None

    async def refresh_volumes(self) -> None:
        """A volume keeps its files when its Secret is deleted, as on a node."""
        self._inputs_changed.set()
        with contextlib.suppress(MissingInputError):
            if self._namespaces and await self._write_volumes():
                for container in (*self._init, *self._main):
                    container.failures = 0

    async def run(self) -> None:
        """Returns when the pod has ended. Cancelling it kills the pod."""
        runtime, containers = self._runtime, (*self._init, *self._main)
        folders = {"/pod": self._folder} | {_image_path(one.image): one.image.root for one in containers}
        try:
            async with (
                open_namespaces(runtime.bwrap, runtime.limits, folders) as namespaces,
                runtime.network.attach(namespaces, self.address, self.release),
            ):
                self._namespaces = namespaces
                await namespaces.mount_disk(_EMPTY_DIRS)
                has_succeeded = await _first_to_end(self._run_containers(namespaces), self._watch_limits(namespaces))
            self.phase = "Succeeded" if has_succeeded else "Failed"
        except* (SeatrialError, OSError) as errors:
            self.phase, self._cannot_run = "Failed", str(first_of(errors))
        finally:
            self._namespaces = None
            shutil.rmtree(self._folder, ignore_errors=True)
            self._on_change(self)

    async def _run_containers(self, namespaces: Namespaces) -> bool:
        await self._when_available(self._write_volumes)
        async with asyncio.TaskGroup() as tasks:
            sidecars, has_succeeded = [], True
            for container in self._init:
                if is_sidecar(container.spec):
                    sidecars.append(tasks.create_task(self._keep_running(namespaces, container, for_ever=True)))
                    await container.has_started.wait()
                elif not await self._keep_running(namespaces, container, for_ever=False):
                    has_succeeded = False
                    break
            if has_succeeded:
                self.phase, for_ever = "Running", self.attempts is None
                running = [tasks.create_task(self._keep_running(namespaces, one, for_ever)) for one in self._main]
                has_succeeded = all([await one for one in running])
            for sidecar in sidecars:
                sidecar.cancel()
        return has_succeeded

    async def _keep_running(self, namespaces: Namespaces, container: _Container, for_ever: bool) -> bool:
        """Starts the container again after each exit. Unless it runs `for_ever`, it says whether it succeeded."""
        while True:
            code = await self._run_once(namespaces, container)
            if not for_ever and (code == 0 or len(container.exit_codes) == self.attempts):
                return code == 0
            container.failures += 1
            await asyncio.sleep(min(2 ** min(container.failures - 1, _CRASH_LOOP), _LONGEST_BACKOFF))

    async def _run_once(self, namespaces: Namespaces, container: _Container) -> int:
        options, command, variables = await self._when_available(lambda: self._set_up(namespaces, container))

        async def execute(probe: Sequence[str]) -> int:
            return await run_process(namespaces, options, [expand(word, variables) for word in probe], Log())

        prober = Prober(container.spec, namespaces, self.address, execute)
        container.running_since = time.monotonic()
        try:
            code = await _first_to_end(
                run_process(namespaces, options, command, container.log), self._probe(container, prober)
            )
            # A container that our limit has made fail must not pass for one that crashed.
            self._check_limits(namespaces.usage())
            container.exit_codes.append(code)
            if container.uptime > _STABLE_SECONDS:
                container.failures = 0
            return code
        finally:
            container.running_since = None
            self._set_ready(container, False)

    async def _set_up(
        self, namespaces: Namespaces, container: _Container
    ) -> tuple[list[str], list[str], dict[str, str]]:
        """Returns bubblewrap's options, the command and the variables. Each start gets a fresh root."""
        variables = await self.inputs.variables(container.spec, _api_variables(self._runtime.api_address))
        mounts = [Mount(f"/pod/{name}", f"/etc/{name}", True) for name in ("hosts", "resolv.conf")]
        mounts.append(await self._empty_dir(namespaces, ".shm", "/dev/shm", False))
        if TOKEN_VOLUME in self.inputs.written:
            mounts.append(Mount(f"/pod/volumes/{TOKEN_VOLUME}", TOKEN_FOLDER, True))
        for mount in container.spec.get("volumeMounts", []):
            below = mount.get("subPath") or expand(mount.get("subPathExpr", ""), variables)
            if below.startswith("/") or ".." in below.split("/") or "\0" in below:
                raise MissingInputError(f"the subPath of the volume {mount['name']} leaves the volume")
            path = posixpath.normpath(f"{mount['name']}/{below}")
            if mount["name"] in self.inputs.written and (self._folder / "volumes" / path).exists():
                mounts.append(Mount(f"/pod/volumes/{path}", mount["mountPath"], True))
            else:
                mounts.append(await self._empty_dir(namespaces, path, mount["mountPath"], bool(mount.get("readOnly"))))
        disk = f"/scratch/containers/{container.spec['name']}"
        options = bwrap_options(f"{disk}/root", container.spec, self.manifest, container.image, variables, mounts)
        command = command_of(container.spec, container.image, variables)
        await namespaces.mount_disk(disk, _image_path(container.image))
        return options, command, variables

    async def _empty_dir(self, namespaces: Namespaces, path: str, target: str, is_read_only: bool) -> Mount:
        """It also stands for a claim, a hostPath and every other volume that only a real node has."""
        try:
            await namespaces.request("make_folder", path=f"{_EMPTY_DIRS}/{path}")
        except OSError as error:
            raise CannotRunError(f"the volume at {target} cannot be mounted: {error}") from None
        return Mount(f"{_EMPTY_DIRS}/{path}", target, is_read_only)

    async def _probe(self, container: _Container, prober: Prober) -> int:
        """Returns only when a probe has killed the container."""

        async def follow_readiness() -> int:
            while True:
                await prober.until_passing("readinessProbe")
                self._set_ready(container, True)
                await prober.until_failing("readinessProbe")
                self._set_ready(container, False)

        async def killed_by(kind: str) -> int:
            await prober.until_failing(kind)
            container.log.end_line()
            container.log.write(f"(killed, because its {kind} failed)\n".encode())
            return _KILLED

        async def start_up() -> int:
            await prober.until_passing("startupProbe")
            return 0

        if await _first_to_end(start_up(), killed_by("startupProbe")):
            return _KILLED
        container.has_started.set()
        return await _first_to_end(follow_readiness(), killed_by("livenessProbe"))

    def _set_ready(self, container: _Container, is_ready: bool) -> None:
        container.is_ready = is_ready
        self._on_change(self)

    async def _write_volumes(self) -> bool:
        async with self._writing_volumes:
            return await self.inputs.write_volumes()

    async def _when_available(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        while True:
            self._inputs_changed.clear()
            try:
                result = await attempt()
            except MissingInputError as error:
                self._waiting = str(error)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await self._inputs_changed.wait()
            else:
                self._waiting = ""
                return result

    async def _watch_limits(self, namespaces: Namespaces) -> bool:
        seconds = self._runtime.limits.seconds
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._check_limits(namespaces.usage())
            await asyncio.sleep(_WATCH_INTERVAL)
        raise CannotRunError(f"it ran for longer than the limit of {seconds:,.0f} s")

    def _check_limits(self, usage: Usage) -> None:
        limits = self._runtime.limits
        self.cpu_seconds = max(self.cpu_seconds, usage.cpu_seconds)
        if usage.is_disk_full:
            raise CannotRunError(f"it wrote more files than the limit of {limits.disk_bytes // MIB:,} MiB")
        if usage.processes > limits.processes:
            raise CannotRunError(f"it started more processes and threads than the limit of {limits.processes:,}")
        if usage.memory_bytes > limits.memory_bytes:
            raise CannotRunError(f"it used more memory than the limit of {limits.memory_bytes // MIB:,} MiB")
        if usage.sent_bytes > limits.sent_bytes:
            raise CannotRunError(f"it sent more than the limit of {limits.sent_bytes // MIB:,} MiB")
        if sum(container.log.bytes_written for container in (*self._init, *self._main)) > limits.output_bytes:
            raise CannotRunError(f"it printed more than the limit of {limits.output_bytes // MIB:,} MiB")


def _image_path(image: Image) -> str:
    return f"/images/{image.root.parent.name}"


def _api_variables(address: str) -> dict[str, str]:
    url = f"tcp://{address}:443"
    variables = {"SERVICE_HOST": address, "SERVICE_PORT": "443", "SERVICE_PORT_HTTPS": "443", "PORT": url}
    variables |= {"PORT_443_TCP": url, "PORT_443_TCP_ADDR": address, "PORT_443_TCP_PORT": "443"}
    return {f"KUBERNETES_{name}": value for name, value in (variables | {"PORT_443_TCP_PROTO": "tcp"}).items()}


async def _first_to_end(*work: Awaitable[Result]) -> Result:
    """Returns the result of the first to end, once the others are cancelled."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
