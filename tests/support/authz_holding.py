"""Makes the API server refuse the status that would end a phase, so that a test can act at exactly that moment."""

from seatrial.kube.client import APPLY_PATCH

_ALLOWED = "test/may-leave"
_PATH = "/apis/admissionregistration.k8s.io/v1"
_RULE = f"""
    !has(oldObject.status) || !('{_ALLOWED}' in object.metadata.?annotations.orValue({{}})) ||
    object.status.phase == oldObject.status.phase ||
    oldObject.status.phase in object.metadata.annotations['{_ALLOWED}'].split(' ')
"""


class Phases:
    """Once it is made, the service leaves only the phases that `allow` names."""

    def __init__(self, tenant):
        self._tenant = tenant
        resources = {"apiGroups": ["seatrial.dev"], "apiVersions": ["*"], "resources": ["authorizationservices/status"]}
        policy = {
            "matchConstraints": {"resourceRules": [resources | {"operations": ["UPDATE"]}]},
            "validations": [{"expression": _RULE, "messageExpression": "'kept in ' + oldObject.status.phase"}],
        }
        self._apply("validatingadmissionpolicies", "ValidatingAdmissionPolicy", policy)
        binding = {"policyName": "phases", "validationActions": ["Deny"]}
        self._apply("validatingadmissionpolicybindings", "ValidatingAdmissionPolicyBinding", binding)
        self.allow()
        tenant.until(self._is_enforced, "the admission policy")

    def allow(self, *phases):
        self._tenant.patch("authz", "authz", {"metadata": {"annotations": {_ALLOWED: " ".join(phases)}}}, "test")

    def release(self):
        self._tenant.patch("authz", "authz", {"metadata": {"annotations": {_ALLOWED: None}}}, "test")

    def until_done_with(self, phase):
        """The newest operator has done all the work of `phase`, and could not record that."""
        self._tenant.operators[-1].await_log(f"kept in {phase}")

    def _is_enforced(self):
        tenant, data = self._tenant, self._tenant.get()
        data["status"]["phase"] = "Elsewhere"
        reply = tenant.cluster.request("PUT", tenant.path(subresource="status"), data, params={"dryRun": "All"})
        return "kept in" in reply.message

    def _apply(self, plural, kind, spec):
        data = {"apiVersion": _PATH.removeprefix("/apis/"), "kind": kind, "metadata": {"name": "phases"}, "spec": spec}
        options = {"params": {"fieldManager": "test"}, "content_type": APPLY_PATCH}
        self._tenant.cluster.request("PATCH", f"{_PATH}/{plural}/phases", data, **options).require(f"apply {kind}")


def kill_at_each(tenant, phases, *names):
    """Kills the leader at the worst moment of each phase: its work is done, and the status does not say so."""
    for name in names:
        phases.until_done_with(name)
        tenant.operators[-1].kill()
        tenant.forget_leader()
        phases.allow(name)
        tenant.start()
