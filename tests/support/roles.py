"""Users who have a command's documented role and nothing else, for --as."""

import hashlib
import time

from seatrial.kube.roles import RBAC, role_manifests

_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
# Bound last, so that its taking effect shows that the rest has.
_LAST = {"apiGroups": ["roles.test"], "resources": ["markers"], "verbs": ["get"]}


def user_with_role(server, command, *resources, rules=()):
    """`rules` are further ones, in the namespace shop."""
    user = f"{command}-{hashlib.sha256(repr(resources).encode()).hexdigest()[:10]}"
    question = {
        "user": user,
        "resourceAttributes": {"group": "roles.test", "resource": "markers", "verb": "get", "namespace": "shop"},
    }

    def is_in_force():
        return server.request("POST", _REVIEWS, {"spec": question}).require("review")["status"]["allowed"]

    if not is_in_force():
        subject = {"kind": "User", "apiGroup": RBAC, "name": user}
        head = {"apiVersion": f"{RBAC}/v1", "kind": "Role", "metadata": {"name": user, "namespace": "shop"}}
        binding = {
            "kind": "RoleBinding",
            "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": user},
            "subjects": [subject],
        }
        for data in (
            *role_manifests(command, resources, user, subject),
            head | {"rules": [*rules, _LAST]},
            head | binding,
        ):
            server.apply(data)
        deadline = time.monotonic() + 60
        while not is_in_force():
            assert time.monotonic() < deadline, "the role did not take effect"
    return user
