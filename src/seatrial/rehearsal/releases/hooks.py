"""Lets Helm's hooks end in a sandbox that runs no pod, and says where their work could have mattered."""

import asyncio
import contextlib
import re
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
from seatrial.pods.release import pod_spec
from seatrial.rehearsal.observer import ReleaseContents, ReleaseRun
from seatrial.rehearsal.releases.refusals import about
from seatrial.rehearsal.releases.store import Store
from seatrial.rehearsal.reviews.contents import mappings, of_kind, texts
from seatrial.sandbox.audit import AuditEvent
from seatrial.schema.compare import has_same_content

# This is the ledger's check. Its subjects are a release and the name of one of its hooks.
HOOKS = "hooks"
_DATA = (Resource("", "v1", "namespaces"), Resource("", "v1", "persistentvolumeclaims"))
_IS_SCRIPT = re.compile(r"\.(sh|bash|py|sql)$").search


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
    before = {_name(one): _work(one, release.old) for one in _upgrade_hooks(release.old)}
    coming = _upgrade_hooks(release.new)
    # A hook's name often holds the revision or the version.
    renamed = [work for name, work in before.items() if name not in map(_name, coming)]
    write_crds = set()
    for hook in coming:
        rules, name, work = list(_rules_of(hook, release)), _name(hook), _work(hook, release.new)
        if _changes_crds(release) and _allows(rules, CRDS, ("create", "update", "patch")):
            write_crds.add(name)
            reason = "may write CRDs"
        elif any(_allows(rules, one, ("delete", "deletecollection")) for one in (CRDS, *_DATA, *_own(release))):
            reason = "may delete objects that hold data"
        elif release.upgrades is False and "pre-upgrade" in hook_events(hook.data) and rules:
            reason = "may clear the way for what is refused"
        elif release.old.record and name not in before and work not in renamed:
            reason = "is new in this release"
        elif release.old.record and before.get(name, work) != work:
            reason = "runs another command or script than before"
        else:
            continue
        message = f"This upgrade hook {reason}. No pod runs in the sandbox, so its work was not tried."
        fix = "Read what it does in the chart's upgrade notes, or add --run-operator to run it."
        ledger.open(HOOKS, (str(release), name), about(UNVERIFIED, hook, message, fix))
    return write_crds


def _name(hook: Document) -> str:
    return str(ObjectRef.of(hook.data).name)


def _upgrade_hooks(side: ReleaseContents) -> list[Document]:
    pods = (one for one in side.hooks if one.data["kind"] in ("Job", "Pod"))
    return [one for one in pods if not hook_events(one.data).isdisjoint(UPGRADE_EVENTS)]


def _work(hook: Document, side: ReleaseContents) -> list[object]:
    """Returns what each container runs, and the scripts that the hook mounts from a ConfigMap of the release."""
    spec, work = pod_spec(hook.data), list[object]()
    for one in (*mappings(spec.get("initContainers")), *mappings(spec.get("containers"))):
        # With no command, the image says what runs. Its tag and its registry change all the time.
        image = re.split("[:@]", str(one.get("image")).rpartition("/")[2])[0]
        work.append((one.get("command") or image, one.get("args")))
    mounted = [value_at(volume, ("configMap", "name")) for volume in mappings(spec.get("volumes"))]
    for config in of_kind([*side.hooks, *side.manifests], "", "ConfigMap"):
        if _name(config) in mounted:
            files = as_dict(config.data.get("data"))
            work += [text for key, text in files.items() if _IS_SCRIPT(key) or str(text).startswith("#!")]
    return work


def _own(release: ReleaseRun) -> list[Resource]:
    return [Resource.of(crd, crd.storage_version) for crd in release.old.crds.values()]


def _changes_crds(release: ReleaseRun) -> bool:
    old = release.old.crds
    return any(name not in old or not has_same_content(old[name], crd) for name, crd in release.new.crds.items())


def _rules_of(hook: Document, release: ReleaseRun) -> Iterator[Json]:
    """Reads them from the chart, since a hook's roles are often gone once it has run."""
    account = pod_spec(hook.data).get("serviceAccountName", "default")
    shipped = [one.data for one in (*release.new.hooks, *release.new.manifests)]
    roles = {(one["kind"], ObjectRef.of(one).name): mappings(one.get("rules")) for one in shipped}
    roles["ClusterRole", "cluster-admin"] = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]
    for name in ("admin", "edit"):
        roles["ClusterRole", name] = [{"apiGroups": [""], "resources": ["persistentvolumeclaims"], "verbs": ["*"]}]
    for binding in (one for one in shipped if one["kind"].endswith("RoleBinding")):
        if any(subject.get("name") == account for subject in mappings(binding.get("subjects"))):
            role = as_dict(binding.get("roleRef"))
            yield from roles.get((str(role.get("kind")), str(role.get("name"))), [])


def _allows(rules: Sequence[Json], resource: Resource, verbs: Sequence[str]) -> bool:
    wanted = {"apiGroups": {resource.group}, "resources": {resource.plural}, "verbs": set(verbs)}
    return any(all((own | {"*"}) & set(texts(rule.get(key))) for key, own in wanted.items()) for rule in rules)
