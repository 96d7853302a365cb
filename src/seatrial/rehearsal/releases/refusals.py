"""Says why the server or Helm refused an object of a release, and what to do about it."""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from seatrial.kube import server_errors
from seatrial.kube.causes import Cause, PublicText, causes, is_conversion_failure
from seatrial.kube.response import Response
from seatrial.model import crd as crds
from seatrial.model.document import Document, Json, ObjectRef, as_dict, is_built_in, release_of
from seatrial.model.findings import Finding, Rule, Severity
from seatrial.model.paths import FieldPath, format_path, value_at
from seatrial.model.rules.crds import HELM_CANNOT_ADOPT_CRD, ROLLBACK_BLOCKED
from seatrial.model.rules.releases import UNVERIFIED, UPGRADE_FAILS
from seatrial.model.source import ChartValues
from seatrial.sources.helm_errors import helm_cause

_IS_IMMUTABLE = re.compile(
    r"immutable|cannot change|may not change|updates to statefulset spec|cannot be (?:changed|updated)"
)
_FIXED_IN_STATEFUL_SET = ("selector", "serviceName", "volumeClaimTemplates", "podManagementPolicy")
_VOLUMES = ("PersistentVolumeClaim", "PersistentVolume")
_CORRECT_IT = "Change the value that sets this field. If the chart writes it by itself, report that to its authors."


@dataclass(frozen=True)
class Refusal:
    document: Document
    reply: Response
    # The object as the cluster has it, if it has it.
    live: Json | None = None

    @property
    def ref(self) -> ObjectRef:
        return ObjectRef.of(self.document.data)

    @property
    def causes(self) -> list[Cause]:
        """Their texts quote no value."""
        data = self.document.data
        if self.reply.denier:
            return [Cause((), f"{self.reply.denier} denied the request")]
        if self.reply.status == 409 and self.reply.causes:
            found = causes(self.reply, data, None)
            return [Cause(one.path, server_errors.conflict_without_time(one.text)) for one in found]
        if not is_built_in(data["apiVersion"]):
            return causes(self.reply, data, PublicText([]))
        # A CRD's descriptions would hide every word.
        private = None if data["kind"] == crds.KIND else data
        found = [field for one in causes(self.reply, data, None) for field in self._fields_of(one)]
        return [Cause(one.path, helm_cause(one.text, None, ChartValues(), rendered=private)) for one in found]

    def _fields_of(self, cause: Cause) -> list[Cause]:
        """The server does not say which field of a StatefulSet it means."""
        if "updates to statefulset spec" not in cause.text:
            return [cause]
        wanted, live = as_dict(self.document.data.get("spec")), as_dict(self.live and self.live.get("spec"))
        keys = [key for key in _FIXED_IN_STATEFUL_SET if not _is_part_of(wanted.get(key), live.get(key))]
        return [Cause(("spec", key), "field is immutable") for key in keys] or [Cause(cause.path, "field is immutable")]


def _is_part_of(wanted: object, live: object) -> bool:
    """The live value also has the server's defaults."""
    if isinstance(wanted, dict) and isinstance(live, dict):
        return all(_is_part_of(value, live.get(key)) for key, value in wanted.items())
    if isinstance(wanted, list) and isinstance(live, list):
        return len(wanted) == len(live) and all(map(_is_part_of, wanted, live))
    return not wanted or wanted == live


def about(rule: Rule, document: Document, message: str, fix: str = "", path: FieldPath = (), **more: Any) -> Finding:
    ref = ObjectRef.of(document.data)
    subject: Json = {"crd": ref.name} if ref.kind == crds.KIND else {"object": ref}
    return rule.finding(message, fix=fix, path=path, location=document.origin.locate(path), **subject | more)


def upgrade_findings(refusals: Iterable[Refusal], earlier: Iterable[Refusal] = ()) -> Iterator[Finding]:
    """What the sandbox refused of the old release too is in `earlier`. That is not the upgrade's doing."""
    known = {(one.ref, cause) for one in earlier for cause in one.causes}
    for refusal in refusals:
        document = refusal.document
        if is_conversion_failure(refusal.reply):
            message = "It has to pass through a conversion webhook, and none runs in the sandbox."
            yield about(UNVERIFIED, document, message, "Add --run-operator, or try the upgrade in a spare cluster.")
            continue
        for cause in refusal.causes:
            text = cause.text.rstrip(".")
            if "${" in str(value_at(document.data, cause.path)) and cause.path:
                message = "The server refuses the placeholder here, and the real value is not known."
                yield about(
                    UNVERIFIED, document, message, "Give its value under `variables` in the settings.", cause.path
                )
            elif (refusal.ref, cause) in known:
                message = f"The sandbox refuses it in both releases, so its upgrade was not tried: {text}."
                yield about(UNVERIFIED, document, message, "", cause.path)
            else:
                message = f"The server refuses it, so the upgrade fails: {text}."
                yield about(UPGRADE_FAILS, document, message, _next_step(refusal, cause), cause.path, variant=text)


def rollback_findings(refusals: Iterable[Refusal]) -> Iterator[Finding]:
    for refusal in refusals:
        for cause in refusal.causes[:1]:
            where = f" at {format_path(cause.path)}" if cause.path else ""
            message = f"The rollback fails. The server refuses the old one{where}: {cause.text.rstrip('.')}."
            fix = "" if refusal.ref.kind == crds.KIND else _next_step(refusal, cause, "roll back")
            if policy := server_errors.denying_policy(refusal.reply.message):
                fix = f"Before you roll back: kubectl delete validatingadmissionpolicy {policy}"
            yield about(ROLLBACK_BLOCKED, refusal.document, message, fix)


def _next_step(refusal: Refusal, cause: Cause, action: str = "upgrade") -> str:
    ref = refusal.ref
    if refusal.reply.status == 409:
        return (
            "Give the field its present value in the chart's values, or let Helm take it back with --force-conflicts."
        )
    if refusal.reply.denier:
        return f"Change the object so that the policy allows it, or remove the policy's binding before you {action}."
    if cause.path[:3] == ("spec", "strategy", "rollingUpdate") and refusal.live:
        patch = '{"spec":{"strategy":{"type":"Recreate","rollingUpdate":null}}}'
        return f"Before you {action}: kubectl patch {kubectl_name(ref)} --type merge --patch '{patch}'"
    is_fixed = bool(_IS_IMMUTABLE.search(cause.text))
    if refusal.live and (ref.kind in _VOLUMES or (is_fixed and ref.kind == crds.KIND)):
        return "Set the value that keeps this field as it is. Do not delete the object: its data would go with it."
    if not (is_fixed and refusal.live):
        return _CORRECT_IT
    keep = f"Set the value that keeps this field, or delete the object just before you {action}"
    if ref.kind == "StatefulSet" and cause.path != ("spec", "selector"):
        return f"{keep}. Its pods and claims stay: kubectl delete {kubectl_name(ref)} --cascade=orphan"
    stops = ", which stops its pods" if ref.kind in ("Deployment", "DaemonSet", "StatefulSet") else ""
    return f"{keep}{stops}: kubectl delete {kubectl_name(ref)}"


def kubectl_name(ref: ObjectRef) -> str:
    group = "" if is_built_in(ref.api_version) else f".{ref.api_version.partition('/')[0]}"
    kind = "crd" if ref.kind == crds.KIND else ref.kind.lower() + group
    return shlex.join([kind, str(ref.name), *(["--namespace", ref.namespace] if ref.namespace else [])])


def unowned_finding(document: Document, live: Json, flags: str, is_certain: bool) -> Finding:
    """`flags` make Helm take it over. Unless it `is_certain`, the release's name is a guess."""
    owner = release_of(live)
    whose = f"belongs to the release {'/'.join(owner)}" if owner else "exists, and belongs to no Helm release"
    message = f"The chart now has it, and it {whose}. `helm upgrade` refuses what its release does not own."
    fix = f"Upgrade with {flags}, or turn it off in the chart's values."
    if owner:
        fix = f"Turn it off in the chart's values. To move it, take it out of that release, and upgrade with {flags}."
    if document.data["kind"] != crds.KIND:
        return about(UPGRADE_FAILS, document, message, fix, variant="ownership")
    return about(HELM_CANNOT_ADOPT_CRD, document, message, fix, severity=Severity.ERROR if is_certain else None)


def unserved_finding(document: Document, is_installed: bool, version: str) -> Finding:
    """`version` is that of Kubernetes."""
    api_version, kind = document.data["apiVersion"], document.data["kind"]
    if is_installed:
        message = (
            f"The installed release has it at {api_version}, which is no longer served. Helm cannot read that release."
        )
        fix = "Rewrite Helm's record with the mapkubeapis plugin before you upgrade: helm mapkubeapis RELEASE"
        if not is_built_in(api_version):
            fix = "Move Helm's record to a version that is served, with `seatrial repair`, before you upgrade."
    elif is_built_in(api_version):
        message = f"Kubernetes {version} does not serve {kind} at {api_version}, so the upgrade fails."
        fix = "Turn it off in the chart's values, or use a release for this version of Kubernetes."
    else:
        message = f"The cluster does not serve {kind} at {api_version} when the upgrade starts, so it fails."
        fix = "Apply its CRD before you upgrade, or turn the object off in the chart's values."
    return about(UPGRADE_FAILS, document, message, fix, variant=f"unserved {api_version}")


def namespace_finding(document: Document) -> Finding:
    namespace = str(ObjectRef.of(document.data).namespace)
    message = f"The cluster has no namespace {namespace}, so the upgrade fails."
    return about(
        UPGRADE_FAILS, document, message, f"Before you upgrade: kubectl create namespace {shlex.quote(namespace)}"
    )


def assumed_finding(document: Document) -> Finding:
    kind = f"{document.data['apiVersion']}/{document.data['kind']}"
    message = f"The upgrade newly needs {kind}, and fails unless the cluster serves it."
    return about(UNVERIFIED, document, message, f"If the cluster serves it, say so with --api-versions {kind}.")
