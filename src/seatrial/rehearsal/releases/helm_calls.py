"""Calls Helm on one release of the sandbox, and reads from the audit log what each call did."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import orjson

from seatrial.installers.post_renderer import post_renderer
from seatrial.kube import helm_releases as records
from seatrial.kube.response import Response
from seatrial.model.document import Document, Json, ObjectRef, split_api_version
from seatrial.rehearsal.observer import ReleaseRun
from seatrial.rehearsal.releases.chart import LocalChart
from seatrial.rehearsal.releases.hooks import completing_hooks, is_by_helm
from seatrial.rehearsal.releases.refusals import Refusal
from seatrial.rehearsal.releases.store import Store
from seatrial.sandbox.audit import AuditEvent
from seatrial.sources.helm_cli import HelmCommand, HelmError, helm_version

_WRITES = ("create", "update", "patch")
# Helm holds itself back for a shared server, and this one has no other user.
_UNTHROTTLED = {"HELM_QPS": "1000", "HELM_BURST_LIMIT": "1000"}
_FAILED = "UPGRADE FAILED: INSTALLATION FAILED: "
_OF_HELM = "owner%3Dhelm"
_Key = tuple[str, str, str, str]


@dataclass(frozen=True)
class Attempt:
    """One call of Helm."""

    store: Store
    verb: str
    error: HelmError | None
    # These are Helm's own requests.
    events: list[AuditEvent] = field(repr=False)
    # This is the revision that it wrote. Helm writes none if it fails before it changes anything.
    record: Json | None = field(default=None, repr=False)

    @property
    def cause(self) -> str:
        """Says why Helm failed, and quotes no value."""
        return self.error.cause.split("FAILED: ", 1)[-1] if self.error else ""

    @property
    def names_unserved_kind(self) -> bool:
        return bool(self.error and "no matches for kind" in self.error.stderr)

    @property
    def names_unowned_object(self) -> bool:
        return bool(self.error and "cannot be imported into the current release" in self.error.stderr)

    @property
    def reads_secrets(self) -> bool:
        """Helm's own search for its records does not count."""
        reads = (one for one in self.events if one.resource == "secrets" and one.code == 200)
        return any(_OF_HELM not in one.request_uri for one in reads)

    @property
    def misses(self) -> list[AuditEvent]:
        """Returns the reads before its first write that a cluster could have answered otherwise."""
        found = []
        for event in self.events:
            if event.is_write:
                break
            is_history = _OF_HELM in event.request_uri or event.name.startswith("sh.helm.release.")
            if event.resource and not is_history and (event.verb == "list" or event.code == 404):
                found.append(event)
        return found

    async def refusals(self, documents: Sequence[Document]) -> list[Refusal]:
        """Of several writes to one object, the last counts, since Helm retries some."""
        by_key = await self._by_key(documents)
        last = {_key(event): event for event in self.events if event.verb in _WRITES}
        found = []
        for key, event in last.items():
            if event.code >= 400 and key in by_key:
                live = await self.store.get(ObjectRef.of(by_key[key].data))
                found.append(Refusal(by_key[key], Response(event.code, orjson.dumps(event.status)), live))
        return found

    async def later_refusals(self, documents: Sequence[Document]) -> list[Refusal]:
        """Helm stops at the first object that it cannot create, so a dry run asks about those that it never reached."""
        assert self.record
        is_applied = is_server_side(self.record)
        written = {_key(event) for event in self.events if event.verb in _WRITES}
        found = []
        for key, document in (await self._by_key(documents)).items():
            if key in written:
                continue
            live = await self.store.get(ObjectRef.of(document.data))
            if live or is_applied:
                reply = await self.store.apply(document.data, "helm", is_dry_run=True)
            else:
                reply = await self.store.create(document.data, "helm", is_dry_run=True)
            if reply is None or reply.ok:
                continue
            # A client-side patch drops an unknown field, and clears a default that no longer fits.
            if is_applied or (reply.status == 422 and "rollingUpdate" not in reply.message):
                found.append(Refusal(document, reply, live))
        return found

    async def deleted(self, documents: Sequence[Document]) -> list[Document]:
        """Returns those that were there before the call, and that it deleted. A later one of a name counts."""
        first: dict[_Key, AuditEvent] = {}
        for event in (one for one in self.events if one.is_write):
            first.setdefault(_key(event), event)
        by_key = await self._by_key(documents)
        return [by_key[key] for key, event in first.items() if event.is_delete and key in by_key]

    async def _by_key(self, documents: Sequence[Document]) -> dict[_Key, Document]:
        found = {}
        for document in documents:
            ref = ObjectRef.of(document.data)
            if served := await self.store.objects.served(ref.api_version, ref.kind):
                group = split_api_version(ref.api_version)[0]
                found[group, served["name"], ref.namespace or "", ref.name or ""] = document
        return found


def _key(event: AuditEvent) -> _Key:
    return event.group, event.resource, event.namespace, event.name


@dataclass(frozen=True)
class SandboxHelm:
    store: Store
    namespace: str
    name: str

    async def conflict_flags(self) -> list[str]:
        """Helm 4 applies on the server, unless Helm 3 wrote the last revision. Only then are there conflicts."""
        if _is_helm_3():
            return []
        last = await self._last_revision()
        return ["--force-conflicts"] if last is None or is_server_side(await last.read(self.store.client)) else []

    @property
    def replace_flags(self) -> list[str]:
        return ["--force"] if _is_helm_3() else ["--force-replace", "--server-side=false"]

    async def change(
        self, verb: str, chart: LocalChart, flags: Sequence[str], forces_conflicts: bool = False
    ) -> Attempt:
        """`verb` is install or upgrade."""
        before = await self._last_revision()
        if forces_conflicts and "--force-replace" not in flags:
            flags = [*flags, *await self.conflict_flags()]
        attempt, _ = await self._with_chart(verb, chart, flags)
        last = await self._last_revision()
        if last is None or (before and before.number == last.number):
            return attempt
        return replace(attempt, record=await last.read(self.store.client))

    async def dry_run(self, verb: str, chart: LocalChart, flags: Sequence[str]) -> Attempt:
        attempt, output = await self._with_chart(verb, chart, [*flags, "--dry-run=server", "--output=json"])
        return attempt if attempt.error else replace(attempt, record=orjson.loads(output))

    async def roll_back(self, record: Json, chart: LocalChart, private: object) -> Attempt:
        command = command_on_record("rollback", [self.name, str(record.get("version", 1))], chart, private)
        if chart.install.forces_conflicts and is_server_side(record) and not _is_helm_3():
            command = replace(command, flags=[*command.flags, "--force-conflicts"])
        return (await self._call(command))[0]

    async def uninstall(self, chart: LocalChart, private: object) -> Attempt:
        return (await self._call(command_on_record("uninstall", [self.name], chart, private)))[0]

    async def has_record(self) -> bool:
        return await self._last_revision() is not None

    async def write_record(self, manifests: Sequence[Json]) -> None:
        """Makes these the deployed first revision, in place of one that has failed."""
        if last := await self._last_revision():
            await self.store.delete(last.ref)
        record = {
            "name": self.name,
            "namespace": self.namespace,
            "version": 1,
            "info": {"status": "deployed"},
            "chart": {"metadata": {"apiVersion": "v2", "name": self.name, "version": "0.0.0"}},
            "manifest": "".join(f"---\n{orjson.dumps(data).decode()}\n" for data in manifests),
        }
        labels = {"owner": "helm", "name": self.name, "status": "deployed", "version": "1"}
        metadata = {"name": f"sh.helm.release.v1.{self.name}.v1", "namespace": self.namespace, "labels": labels}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "helm.sh/release.v1"}
        await self.store.restore(records.encode_release(secret, record))

    async def _last_revision(self) -> records.Revision | None:
        history = await records.revisions(self.store.client, self.namespace, self.name)
        return history[-1] if history else None

    async def _with_chart(self, verb: str, chart: LocalChart, flags: Sequence[str]) -> tuple[Attempt, bytes]:
        command = HelmCommand(verb, [*flags, *_hook_flags(chart)], [self.name], chart.path, chart.values)
        if chart.install.post_renderer is None:
            return await self._call(command)
        async with post_renderer(chart.install.post_renderer, _is_helm_3()) as (flag, env):
            return await self._call(replace(command, flags=[*command.flags, flag], env=env))

    async def _call(self, command: HelmCommand) -> tuple[Attempt, bytes]:
        sandbox, error, output = self.store.sandbox, None, b""
        # Each call gets a discovery cache of its own, since the APIs change from one call to the next.
        env = {**command.env, **_UNTHROTTLED, "KUBECACHEDIR": str(sandbox.plane.folder / sandbox.unique_name())}
        flags = [*command.flags, f"--namespace={self.namespace}"]
        command = replace(command, public=[*command.public, _FAILED])
        mark = sandbox.audit.mark()
        async with completing_hooks(self.store):
            try:
                output = await replace(command, flags=flags, env=env, target=sandbox.plane.target).run_async()
            except HelmError as failure:
                error = failure
        return Attempt(self.store, command.verb, error, list(filter(is_by_helm, sandbox.audit.since(mark)))), output


def command_on_record(verb: str, arguments: Sequence[str], chart: LocalChart, private: object) -> HelmCommand:
    """Helm takes no values here, but its error can quote those that its records hold. They are in `private`."""
    return HelmCommand(verb, _hook_flags(chart), arguments, public=[chart.templates], private=private)


def _is_helm_3() -> bool:
    return helm_version().startswith("3.")


def is_server_side(record: Json) -> bool:
    return record.get("apply_method") == "ssa"


def _hook_flags(chart: LocalChart) -> list[str]:
    return [] if chart.install.runs_hooks else ["--no-hooks"]


def next_step(stderr: str, release: ReleaseRun, has_cluster: bool) -> str:
    """Returns what to do about a failure that names no object."""
    if "specifications of the schema" in stderr:
        return "Change those values so that they fit the new chart's values.schema.json."
    if "requires kubeVersion" in stderr:
        return "Upgrade Kubernetes first." + ("" if has_cluster else " If yours is newer, say so with --kube-version.")
    if "another operation" in stderr:
        command = f"helm rollback {release.name} --namespace {release.namespace}"
        return f"Wait for that operation to end. If it was killed, run `{command}` first."
    if "sh.helm.release" in stderr and ("Too long" in stderr or "too large" in stderr):
        return "The release outgrows the 1 MiB of Helm's record. Turn parts of it off, or install its CRDs apart."
    fix = "Change your values as that says. The chart's upgrade notes often explain it."
    if "execution error" in stderr and not has_cluster:
        return f"{fix} If it asks for an API that your cluster serves, name that with --api-versions."
    return fix
