"""Says why a change to a deployable could not be compared in full, and what would get it checked."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from seatrial.gitops.comparison import COMMON_WORDS, Comparison, NodePair
from seatrial.gitops.deployable import each_of, list_at, sentence, text_at, variables_remedy
from seatrial.gitops.desired_state import Node
from seatrial.gitops.upgrades import fails_in_helm
from seatrial.kube.helm_releases import hook_events
from seatrial.model.document import Document, Json, Location, group_and_kind, is_built_in
from seatrial.model.errors import InputError
from seatrial.model.findings import Finding
from seatrial.model.rules.gitops import UNCHECKED
from seatrial.model.text import join_names


class Cause(NamedTuple):
    text: str
    fix: str = ""
    # It is set if the cause lies in a file of its own, such as one that does not parse.
    where: Location | None = None


def unchecked(names: list[str], cause: Cause, where: Location, variant: str = "") -> Finding:
    name = each_of(names)
    message = sentence(cause.text if cause.where else f"{name} changed, and {cause.text}")
    return UNCHECKED.finding(message, fix=cause.fix, location=cause.where or where, variant=f"{name} {variant}")


def causes_of(comparison: Comparison, pair: NodePair) -> Iterator[Cause]:
    old, new = pair.old, pair.new
    if new and new.rendering.faults:
        for path, error in new.rendering.faults.items():
            line, text = (error.line, error.cause) if isinstance(error, InputError) else (1, str(error))
            yield Cause(f"This file cannot be parsed: {text}", "Correct it.", Location(path, line or 1))
        return
    if fails_in_helm(comparison, pair):
        return
    for node, when in ((new, "after"), (old, "before")):
        if node and node in pair.failed:
            yield Cause(f"it could not be rendered as it is {when} the change: {node.rendering.failure}", node.remedy)
            return
    if new and new.deployable.caveat:
        yield Cause(new.deployable.caveat, new.deployable.remedy)
    if new and has_optional_crds(pair):
        # One value at a named place, as a password is, bears on CRDs only if that place does.
        missing = (one for one in new.deployable.missing_values if not one.target or "crd" in one.target.lower())
        yield from (Cause(one.cause, one.remedy) for one in missing)
    if old and new:
        yield from _of_upgrade(old, new, _may_have_crds(pair))


def _of_upgrade(old: Node, new: Node, may_have_crds: bool) -> Iterator[Cause]:
    before, after = old.deployable, new.deployable
    if before.version != after.version and before.is_floating and may_have_crds:
        yield Cause(f"{before.version or 'an empty version'} does not say what is installed, so the newest was taken")
    if before.follows and after.follows and before.follows != after.follows:
        yield Cause("it follows another branch or repository now, which was not fetched")
    had = old.rendering.unknown_variables
    if names := [name for name, digest in new.rendering.unknown_variables.items() if had.get(name, digest) != digest]:
        yield Cause(f"the new value of {join_names(sorted(names), 3)} is encrypted", variables_remedy(names))


def has_optional_crds(pair: NodePair) -> bool:
    return any(node.rendering.chart and node.rendering.chart.has_optional_crds for node in pair.nodes)


def _may_have_crds(pair: NodePair) -> bool:
    """An application's chart with no CRD in either version is taken to have had none in between."""
    return has_optional_crds(pair) or any(node.crds or not node.rendering.chart for node in pair.nodes)


def self_installed_groups(pair: NodePair, types: Iterable[str]) -> set[str]:
    """Returns the API groups whose CRDs an upgraded operator may write when it starts. The repository has `types`."""
    if not (pair.old and pair.new and (pair.versions or _images(pair.old) != _images(pair.new))):
        return set()
    roles = [one for one in pair.new.documents if one.data["kind"] == "ClusterRole" and not hook_events(one.data)]
    rules = [rule for role in roles for rule in list_at(role.data, "rules")]
    groups: set[str] = set()
    if any(_creates_crds(rule, "apiextensions.k8s.io") for rule in rules):
        groups = {str(group) for rule in rules for group in list_at(rule, "apiGroups")} - {"*"}
    if any(map(_binds_cluster_admin, pair.new.documents)) or any(_creates_crds(rule, "*") for rule in rules):
        # These rights name no group, so only its name tells its own from those of other operators.
        groups |= _named_like(pair.new, {one.partition("/")[0] for one in types})
    return {group for group in groups if not is_built_in(f"{group}/v1")}


def _binds_cluster_admin(document: Document) -> bool:
    is_binding = document.data["kind"] == "ClusterRoleBinding" and not hook_events(document.data)
    return is_binding and text_at(document.data, "roleRef", "name") == "cluster-admin"


def _named_like(node: Node, groups: set[str]) -> set[str]:
    """Returns the groups that share a word with one of its charts or images."""
    images = (image.rpartition("/")[2].partition(":")[0].partition("@")[0] for image in _images(node))
    names = "-".join(["", *(name for name, _ in node.deployable.versions), *images, ""])
    words = {group: set(group.split(".")) - COMMON_WORDS - {"operator"} for group in groups}
    return {group for group in groups if any(f"-{word}-" in names for word in words[group])}


def self_installed(pair: NodePair, objects: list[Document], where: Location) -> Finding:
    kinds = join_names(sorted({group_and_kind(one.data)[1] for one in objects}), 3) or "its objects"
    text = f"its operator may install the CRDs of {kinds} when it starts, so no chart or file shows them"
    return unchecked(
        [pair.node.name], Cause(text, "Add --run-operator, which runs it and sees them."), where, "operator"
    )


def _creates_crds(rule: Json, group: str) -> bool:
    """A rule for all resources counts only if it names `group`."""
    verbs, resources = set(map(str, list_at(rule, "verbs"))), list_at(rule, "resources")
    is_named = "customresourcedefinitions" in resources or ("*" in resources and group in list_at(rule, "apiGroups"))
    return is_named and not verbs.isdisjoint({"create", "*"})


def _images(node: Node) -> set[str]:
    pods = (list_at(one.data, "spec", "template", "spec", "containers") for one in node.documents)
    return {text_at(container, "image") for containers in pods for container in containers}
