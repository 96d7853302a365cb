"""Lets Helm's hooks end in a sandbox that runs no pod, and says where their work could have mattered."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import UTC, datetime

from seatrial.installers.helm import UPGRADE_EVENTS
from seatrial.kube.helm_releases import hook_events
from seatrial.kube.resources import CRDS, Resource
from seatrial.kube.waiting import SANDBOX_INTERVAL
from seatrial.model.document import Document, Json, ObjectRef, as_dict
from seatrial.model.ledger import Ledger
from seatrial.model.paths import value_at
from seatrial.model.rules.releases import UNVERIFIED
from seatrial.rehearsal.observer import ReleaseRun
from seatrial.rehearsal.releases.refusals import about
from seatrial.rehearsal.releases.store import Store
from seatrial.sandbox.audit import AuditEvent
from seatrial.schema.compare import has_same_content

# This is the ledger's check. Its subjects are a release and the name of one of its hooks.
HOOKS = "hooks"
_DATA = (Resource("", "v1", "namespaces"), Resource("", "v1", "persistentvolumeclaims"))


def is_by_helm(event: AuditEvent) -> bool:
    return event.user_agent.lower().startswith("helm")


@contextlib.asynccontextmanager
async def completing_hooks(store: Store) -> AsyncIterator[None]:
    """Does what a cluster's controllers would while Helm waits: hooks complete, and deleted objects go."""
    mark = store.sandbox.audit.mark()

    async def catch_up() -> None:
        nonlocal mark
        events, end = store.sandbox.audit.read(mark)
        for event in events:
            is_wanted = event.is_delete or event.resource in ("jobs", "pods")
            if is_wanted and event.is_write and is_by_helm(event) and (ref := await store.ref_of_event(event)):
                await (store.finalize(ref) if event.is_delete else _complete(store, ref))
        mark = end

    async def follow() -> None:
        while True:
            await catch_up()
            await asyncio.sleep(SANDBOX_INTERVAL)

    following = asyncio.create_task(follow())
    try:
        yield
    finally:
        following.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await following
    await catch_up()


async def _complete(store: Store, ref: ObjectRef) -> None:
    live = await store.get(ref)
    if not (live and hook_events(live)):
        return
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    status: Json = {"phase": "Succeeded"}
    if ref.kind == "Job":
        conditions = [{"type": name, "status": "True"} for name in ("SuccessCriteriaMet", "Complete")]
        status = {"startTime": now, "completionTime": now, "succeeded": 1, "conditions": conditions}
    await store.patch(ref, {"status": status}, "status")


def account_for_hooks(release: ReleaseRun, ledger: Ledger) -> set[str]:
    """Leaves open each upgrade hook whose work could change the result. Returns those that may write CRDs."""
    before = {_name(one): _commands(one.data) for one in release.old.hooks}
    write_crds = set()
    for hook in release.new.hooks:
        if hook.data["kind"] not in ("Job", "Pod") or hook_events(hook.data).isdisjoint(UPGRADE_EVENTS):
            continue
        rules, name = list(_rules_of(hook, release)), _name(hook)
        if _changes_crds(release) and _allows(rules, CRDS, ("create", "update", "patch")):
            write_crds.add(name)
            reason = "may write CRDs"
        elif any(_allows(rules, one, ("delete", "deletecollection")) for one in (CRDS, *_DATA, *_own(release))):
            reason = "may delete objects that hold data"
        elif release.upgrades is False and "pre-upgrade" in hook_events(hook.data) and rules:
            reason = "may clear the way for what is refused"
        elif release.old.record and name not in before:
            reason = "is new in this release"
        elif release.old.record and before[name] != _commands(hook.data):
            reason = "runs another command than before"
        else:
            continue
        message = f"This upgrade hook {reason}. No pod runs in the sandbox, so its work was not tried."
        fix = "Read what it does in the chart's upgrade notes, or add --run-operator to run it."
        ledger.open(HOOKS, (str(release), name), about(UNVERIFIED, hook, message, fix))
    return write_crds


def _name(hook: Document) -> str:
    return str(ObjectRef.of(hook.data).name)


def _pod_spec(data: Json) -> Json:
    return as_dict(value_at(data, ("spec", "template", "spec")) or data.get("spec"))


def _commands(data: Json) -> list[object]:
    return [(one.get("command"), one.get("args")) for one in map(as_dict, _pod_spec(data).get("containers") or [])]


def _own(release: ReleaseRun) -> list[Resource]:
    return [Resource.of(crd, crd.storage_version) for crd in release.old.crds.values()]


def _changes_crds(release: ReleaseRun) -> bool:
    old = release.old.crds
    return any(name not in old or not has_same_content(old[name], crd) for name, crd in release.new.crds.items())


def _rules_of(hook: Document, release: ReleaseRun) -> Iterator[Json]:
    """Reads them from the chart, since a hook's roles are often gone once it has run."""
    account = _pod_spec(hook.data).get("serviceAccountName", "default")
    shipped = [one.data for one in (*release.new.hooks, *release.new.manifests)]
    roles = {(one["kind"], ObjectRef.of(one).name): one.get("rules") or [] for one in shipped}
    roles["ClusterRole", "cluster-admin"] = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]
    for binding in (one for one in shipped if one["kind"].endswith("RoleBinding")):
        if any(as_dict(subject).get("name") == account for subject in binding.get("subjects") or []):
            role = as_dict(binding.get("roleRef"))
            yield from map(as_dict, roles.get((role.get("kind"), role.get("name")), []))


def _allows(rules: Sequence[Json], resource: Resource, verbs: Sequence[str]) -> bool:
    wanted = {"apiGroups": {resource.group}, "resources": {resource.plural}, "verbs": set(verbs)}
    return any(all((own | {"*"}) & set(rule.get(key) or ()) for key, own in wanted.items()) for rule in rules)
