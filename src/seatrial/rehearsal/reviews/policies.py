"""Tries the user's objects, and the way back, under the admission policies that a release ships.

Every request is a dry run. The old release is the control: what its own policies deny is no fault of the upgrade.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from seatrial.kube import server_errors
from seatrial.kube.admission import AdmissionHook
from seatrial.kube.client import MERGE_PATCH, Client
from seatrial.kube.concurrency import for_each
from seatrial.kube.objects import ObjectClient, as_manifest
from seatrial.kube.resources import CRDS, Resource
from seatrial.kube.response import Response
from seatrial.kube.waiting import SANDBOX_INTERVAL, wait_until
from seatrial.model.crd import Crd
from seatrial.model.document import Document, Json, ObjectRef, as_dict, metadata_of, split_api_version
from seatrial.model.findings import Finding
from seatrial.model.paths import value_at
from seatrial.model.rules.crds import ROLLBACK_BLOCKED
from seatrial.model.rules.releases import OBJECT_DENIED, UNVERIFIED
from seatrial.model.text import shorten
from seatrial.rehearsal.observer import LoadedObject, Observer, ReleaseRun, RunContext
from seatrial.rehearsal.reviews.contents import after_upgrade, before_upgrade, mappings, of_kind, texts
from seatrial.sandbox.session import SandboxSession

POLICIES = "admissionPolicies"
_GROUP, _POLICY, _BINDING = (
    "admissionregistration.k8s.io",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
)
_POLICY_RESOURCE = Resource(_GROUP, "v1", "validatingadmissionpolicies")
_BINDING_RESOURCE = Resource(_GROUP, "v1", "validatingadmissionpolicybindings")
_NAMESPACES = Resource("", "v1", "namespaces")
_DRY_RUN = {"dryRun": "All"}
_NAME_LABEL = "kubernetes.io/metadata.name"


@dataclass(frozen=True)
class _Policy:
    """A policy, with those of its bindings that deny."""

    document: Document
    bindings: list[Json]

    @property
    def name(self) -> str:
        return str(metadata_of(self.document.data).get("name"))

    @property
    def spec(self) -> Json:
        return as_dict(self.document.data.get("spec"))

    def matches(self, resource: Resource) -> bool:
        rules = mappings(value_at(self.spec, ("matchConstraints", "resourceRules")))
        known = [{key: texts(rule.get(key)) for key in ("apiGroups", "resources")} for rule in rules]
        return bool(AdmissionHook(_POLICY, self.name, known).rules_for(resource))

    @property
    def asks_who_writes(self) -> bool:
        return any(word in str(self.spec) for word in ("userInfo", "authorizer"))

    @property
    def reads_namespace(self) -> bool:
        matchings = [self.spec.get("matchConstraints"), *(one.get("matchResources") for one in self.bindings)]
        selectors = [as_dict(as_dict(matching).get("namespaceSelector")) for matching in matchings]
        keys = {key for selector in selectors for key in as_dict(selector.get("matchLabels"))}
        keys |= {str(one.get("key")) for selector in selectors for one in mappings(selector.get("matchExpressions"))}
        return bool(keys - {_NAME_LABEL}) or "namespaceObject" in str(self.spec)

    def reason(self, reply: Response) -> str:
        """A message can be made of the object's values, so only what stands in the policy is shown."""
        for validation in mappings(self.spec.get("validations")):
            for key in ("message", "expression"):
                text = str(validation.get(key) or "").strip()
                if text and text in reply.message:
                    said = shorten(" ".join(text.split()), 300)
                    return f": {said.rstrip('.')}" if key == "message" else f", since this is not true: {said}"
        return ""


@dataclass(frozen=True)
class _Denial:
    reply: Response
    is_update: bool


class PolicyReview(Observer):
    def __init__(self) -> None:
        self._denied_before: dict[ObjectRef, _Denial] = {}

    async def loaded(self, run: RunContext) -> Iterable[Finding]:
        """Waiting here also lets the old policies act on the upgrade, as they do in a cluster."""
        if policies := _policies(before_upgrade(run)):
            await _copy_namespaces(run, policies)
            await _wait_for_policies(run.sandbox)
            self._denied_before, _ = await _denials(run, policies)
        return ()

    async def all_upgraded(self, run: RunContext) -> Iterable[Finding]:
        before, after = _policies(before_upgrade(run)), _policies(after_upgrade(run))
        if not after:
            return ()
        known = [(one.spec, one.bindings) for one in before]
        changed = [one for one in after if (one.spec, one.bindings) not in known]
        if changed:
            await _copy_namespaces(run, changed)
            await _wait_for_policies(run.sandbox)
        findings = await self._denied_objects(run, changed, after)
        for release in (one for one in run.releases if one.upgrades):
            findings += await _denied_rollback(run, release, after)
        return findings

    async def _denied_objects(self, run: RunContext, changed: list[_Policy], policies: list[_Policy]) -> list[Finding]:
        matching = [one for one in changed if _matched(run, [one])]
        unfinished = [one for release in run.releases if not release.upgrades for one in release.new.manifests]
        doubted = {policy.name for policy in policies if _doubt_about(run, policy)}
        for policy in matching:
            reason = "the upgrade fails, and may not have installed it"
            _leave_open(run, policy, reason, "Check again once the upgrade goes through.")
            if policy.name in doubted:
                _leave_open(run, policy, _doubt_about(run, policy))
            elif policy.document not in unfinished:
                run.ledger.close(POLICIES, policy.name)
        denials, unreached = await _denials(run, matching)
        for policy in (one for one in matching if any(one.matches(resource) for resource in unreached)):
            _leave_open(run, policy, "some of them need a conversion webhook, which did not run")
        findings = []
        for loaded in run.objects:
            denial, earlier = denials.get(loaded.ref), self._denied_before.get(loaded.ref)
            denier = _denier(policies, denial.reply) if denial else None
            if not (denial and denier) or (earlier and (earlier.is_update or not denial.is_update)):
                continue
            if server_errors.is_policy_misconfigured(denial.reply.message):
                _leave_open(run, denier, "the sandbox lacks its parameters")
            elif denier.name not in doubted:
                findings.append(_denied_finding(loaded, denier, denial))
        return findings


def _policies(documents: list[Document]) -> list[_Policy]:
    def by_name(kind: str) -> dict[str, Document]:
        return {str(metadata_of(one.data).get("name")): one for one in of_kind(documents, _GROUP, kind)}

    bindings = [as_dict(one.data.get("spec")) for one in by_name(_BINDING).values()]
    denying = [one for one in bindings if "Deny" in texts(one.get("validationActions"))]
    policies = (
        _Policy(document, [one for one in denying if one.get("policyName") == name])
        for name, document in by_name(_POLICY).items()
    )
    return [policy for policy in policies if policy.bindings]


def _denier(policies: Sequence[_Policy], reply: Response) -> _Policy | None:
    return next((one for one in policies if one.name == server_errors.denying_policy(reply.message)), None)


def _leave_open(run: RunContext, policy: _Policy, reason: str, fix: str = "", subject: Hashable = None) -> None:
    finding = UNVERIFIED.finding(
        f"Whether this policy denies any of your objects is not known, since {reason}.",
        fix=fix or "Bind it with the action Warn in a cluster first, or compare its rules with your objects.",
        object=ObjectRef.of(policy.document.data),
        location=policy.document.origin.start,
        variant=POLICIES,
    )
    run.ledger.open(POLICIES, subject or policy.name, finding)


def _doubt_about(run: RunContext, policy: _Policy) -> str:
    if policy.asks_who_writes:
        return "it asks who writes them"
    if policy.reads_namespace and not run.scenario.state.cluster:
        given = {metadata_of(one.data).get("name") for one in of_kind(after_upgrade(run), "", "Namespace")}
        if {loaded.ref.namespace for loaded in _matched(run, [policy])} - given - {None}:
            return "it reads their Namespaces, which only the cluster has"
    parameters = as_dict(policy.spec.get("paramKind"))
    if parameters and not any(one.data["kind"] == parameters.get("kind") for one in after_upgrade(run)):
        return "the sandbox lacks its parameters"
    return ""


async def _copy_namespaces(run: RunContext, policies: Sequence[_Policy]) -> None:
    """A policy that selects Namespaces must see them as the cluster has them."""
    reading = [policy for policy in policies if policy.reads_namespace]
    if not (reading and run.scenario.state.cluster):
        return
    async with Client(run.scenario.state.cluster) as client:
        for name in sorted({loaded.ref.namespace for loaded in _matched(run, reading) if loaded.ref.namespace}):
            if (live := await client.request("GET", _NAMESPACES.path(name=name))).ok:
                patch = {"metadata": as_manifest(live.body)["metadata"]}
                await run.sandbox.request("POST", _NAMESPACES.path(), patch)
                await run.sandbox.request("PATCH", _NAMESPACES.path(name=name), patch, content_type=MERGE_PATCH)
            elif live.status != 404:
                for policy in reading:
                    _leave_open(run, policy, f"the Namespace {name} could not be read", subject=(policy.name, name))


async def _wait_for_policies(sandbox: SandboxSession) -> None:
    """The server loads all policies at once, each second. So they are in force when one that is made now is."""
    name = sandbox.unique_name()
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["podtemplates"]}
    constraints = {"resourceRules": [rule | {"resourceNames": [name]}]}
    specs = {
        _POLICY_RESOURCE: {"matchConstraints": constraints, "validations": [{"expression": "false"}]},
        # A warning comes even if another policy denies the request.
        _BINDING_RESOURCE: {"policyName": name, "validationActions": ["Warn"]},
    }
    for resource, spec in specs.items():
        reply = await sandbox.request("POST", resource.path(), {"metadata": {"name": name}, "spec": spec})
        # Before Kubernetes 1.30 the server has no policies, and the release could not install one.
        if reply.status == 404:
            return
        reply.require("make a policy in the sandbox")
    probe = {"metadata": {"name": name}, "template": {"spec": {"containers": [{"name": "a", "image": "a"}]}}}

    async def is_in_force() -> bool:
        reply = await sandbox.request("POST", "/api/v1/namespaces/default/podtemplates", probe, params=_DRY_RUN)
        return any(name in warning for warning in reply.warnings) or "failed calling webhook" in reply.message

    await wait_until(is_in_force, "the sandbox to act on the release's policies", interval=SANDBOX_INTERVAL)
    for resource in specs:
        await sandbox.request("DELETE", resource.path(name=name))


def _resource_of(loaded: LoadedObject) -> Resource:
    return Resource(*split_api_version(loaded.ref.api_version), loaded.crd.partition(".")[0])


def _matched(run: RunContext, policies: Sequence[_Policy]) -> list[LoadedObject]:
    resources = {
        resource for resource in set(map(_resource_of, run.objects)) for one in policies if one.matches(resource)
    }
    return [loaded for loaded in run.objects if _resource_of(loaded) in resources]


async def _denials(run: RunContext, policies: Sequence[_Policy]) -> tuple[dict[ObjectRef, _Denial], set[Resource]]:
    """Also returns the resources of which some object never got as far as the policies."""
    denials: dict[ObjectRef, _Denial] = {}
    unreached: set[Resource] = set()

    async def attempt(loaded: LoadedObject) -> None:
        resource, ref = _resource_of(loaded), loaded.ref
        path = resource.path(ref.namespace, ref.name)
        reply = await run.sandbox.request("PATCH", path, {}, params=_DRY_RUN, content_type=MERGE_PATCH)
        is_update = not reply.ok
        if reply.ok:
            # Admission comes before the server notices that the name is taken.
            manifest = as_manifest(reply.body)
            reply = await run.sandbox.request("POST", resource.path(ref.namespace), manifest, params=_DRY_RUN)
        if reply.denier:
            denials[ref] = _Denial(reply, is_update)
        elif reply.status == 500:
            unreached.add(resource)

    await for_each(_matched(run, policies), attempt)
    return denials, unreached


def _denied_finding(loaded: LoadedObject, policy: _Policy, denial: _Denial) -> Finding:
    what = "every update of it" if denial.is_update else "creating it again, as in a restore or a new cluster"
    document = loaded.document
    return OBJECT_DENIED.finding(
        f"The release's policy {policy.name} denies {what}{policy.reason(denial.reply)}.",
        crd=loaded.crd,
        version=split_api_version(loaded.ref.api_version)[1],
        object=ObjectRef.of(document.data),
        location=document.origin.start,
        variant=policy.name,
    )


async def _denied_rollback(run: RunContext, release: ReleaseRun, policies: Sequence[_Policy]) -> list[Finding]:
    if not any(policy.matches(CRDS) for policy in policies):
        return []
    objects, findings = ObjectClient(await run.sandbox.plane.client()), []
    # The run itself takes back what an installer has put there. That leaves a chart's crds/, and live manifests.
    is_rolled_back = bool(release.old.install or release.is_live)
    managed = {ObjectRef.of(one.data) for one in release.old.manifests if is_rolled_back}
    for crd in release.old.crds.values():
        new = release.new.crds.get(crd.name)
        if ObjectRef.of(crd.data) in managed or (new and new.data == crd.data):
            continue
        reply = await _put_back(run.sandbox, crd, await objects.get(ObjectRef.of(crd.data)))
        policy = _denier(policies, reply)
        if policy and not policy.asks_who_writes:
            message = f"The release's policy {policy.name} denies the old CRD{policy.reason(reply)}."
            fix = f"Before you roll back: kubectl delete validatingadmissionpolicy {policy.name}"
            location = policy.document.origin.start
            findings.append(
                ROLLBACK_BLOCKED.finding(message, fix=fix, crd=crd.name, location=location, variant=POLICIES)
            )
    return findings


async def _put_back(sandbox: SandboxSession, crd: Crd, live: Json | None) -> Response:
    """Without a resourceVersion the server takes no update of a CRD."""
    manifest, params = as_manifest(crd.data), _DRY_RUN | {"fieldValidation": "Ignore"}
    if live is None:
        return await sandbox.request("POST", CRDS.path(), manifest, params=params)
    metadata = manifest["metadata"] | {"resourceVersion": live["metadata"]["resourceVersion"]}
    return await sandbox.request("PUT", CRDS.path(name=crd.name), manifest | {"metadata": metadata}, params=params)
