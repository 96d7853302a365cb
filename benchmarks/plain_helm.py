"""A plain `helm install`, `helm upgrade` and `helm rollback`, on an API server of their own.

It shares no code with the release run of `check`, so that the one can be held against the other.
"""

import contextlib
import subprocess
from dataclasses import dataclass, field

from seatrial.kube.client import METADATA_LIST
from tests.support.servers import Server, running_site
from tests.support.tools import tool
from tests.support.waiting import eventually

NAMESPACE = RELEASE = "trial"
# No pod runs, so no webhook could answer. With this routing, a Service that has no endpoints is never dialled.
_FLAGS = [
    "--allow-privileged=true",
    "--enable-aggregator-routing=true",
    "--disable-admission-plugins=MutatingAdmissionWebhook,ValidatingAdmissionWebhook,ServiceAccount",
]
# The server makes these for itself, or for other objects.
_DERIVED = {"Event", "IPAddress", "Lease", "Endpoints", "EndpointSlice", "ComponentStatus"}


@dataclass
class Outcome:
    # Each is what Helm said if that step failed, and is empty if it worked.
    install: str = ""
    upgrade: str = ""
    rollback: str = ""
    # These hold pairs of a kind and a name.
    added: list = field(default_factory=list)
    written: list = field(default_factory=list)
    removed: list = field(default_factory=list)


@contextlib.contextmanager
def helm_on_new_server(major=None, values=None):
    """Yields the server, and a function that runs a step and returns Helm's error, if any."""
    with running_site() as site:
        server = Server(site, _FLAGS)
        server.add_namespace(NAMESPACE)

        def helm(verb, *arguments):
            flags = [f"--values={values}"] if values and verb != "rollback" else []
            command = [tool("helm", major), verb, RELEASE, *arguments, *flags, "--no-hooks", f"--namespace={NAMESPACE}"]
            environment = {"KUBECONFIG": str(server.kubeconfig), "HOME": str(site.folder)}
            result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
            return result.stderr.partition("Error: ")[2].strip() or result.stderr if result.returncode else ""

        yield server, helm


def outcome_of(old, new, major=None, values=None):
    with helm_on_new_server(major, values) as (server, helm):
        if error := helm("install", old):
            return Outcome(install=error)
        before = _objects(server)
        outcome = Outcome(upgrade=helm("upgrade", new))
        after = _objects(server)
        outcome.added, outcome.removed = sorted(after.keys() - before), sorted(before.keys() - after)
        outcome.written = sorted(key for key in before.keys() & after if before[key] != after[key])
        outcome.rollback = helm("rollback", "1")
        return outcome


def _objects(server):
    """Returns the resourceVersion of each object that is not on its way out."""

    def items(path):
        return server.request("GET", path, accept=METADATA_LIST).body.get("items") or []

    crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    eventually(lambda: not any("deletionTimestamp" in one["metadata"] for one in items(crds)), "deleted CRDs to go")
    groups = server.request("GET", "/apis").body["groups"]
    found = {}
    for base in ["/api/v1", *(f"/apis/{group['preferredVersion']['groupVersion']}" for group in groups)]:
        for resource in server.request("GET", base).body.get("resources") or []:
            if "list" not in resource["verbs"] or resource["kind"] in _DERIVED:
                continue
            for metadata in (one["metadata"] for one in items(f"{base}/{resource['name']}")):
                labels = metadata.get("labels") or {}
                is_derived = labels.get("owner") == "helm" or "kube-aggregator.kubernetes.io/automanaged" in labels
                if not (is_derived or "deletionTimestamp" in metadata):
                    key = resource["kind"], metadata["name"]
                    found[key] = found.get(key, "") + " " + metadata["resourceVersion"]
    return found
