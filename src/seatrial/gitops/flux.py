"""Finds what Flux deploys for a Kustomization."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import orjson

from seatrial.gitops.deployable import Deployable, RenderResult, SyncPolicy, fingerprint, list_at, text_at
from seatrial.gitops.flux_sources import behind_artifact, folder_named, from_source
from seatrial.gitops.flux_variables import Variables
from seatrial.gitops.folders import overlay
from seatrial.gitops.kustomize import inline_patches
from seatrial.gitops.lookup import Lookup
from seatrial.gitops.snapshot import Snapshot, join
from seatrial.model.document import Document, Json, ObjectRef, as_dict

KUSTOMIZE_GROUP = "kustomize.toolkit.fluxcd.io"
# An object with one of these marks is neither pruned nor deleted with its Kustomization.
_SPARING_MARKS = {"prune": "disabled", "reconcile": "disabled", "ssa": "ignore"}
_VARIABLE = re.compile(rb"\$\{#?(\w+)")


def kustomization(document: Document, lookup: Lookup) -> Iterator[Deployable]:
    spec, ref, repository = as_dict(document.data.get("spec")), ObjectRef.of(document.data), lookup.repository
    reference, folder = behind_artifact(spec.get("sourceRef"), folder_named(spec), lookup)
    where = document.origin.locate(("spec", "path"))

    def deployable_in(snapshot: Snapshot) -> Deployable:
        deployable = overlay(snapshot, repository.remotes, str(ref), where, folder, _additions(spec, folder, snapshot))
        return replace(deployable, syncs_repository=True)

    settings = folder, _additions(spec, folder, None), spec.get("ignoreMissingComponents")
    deployable = from_source(reference, ref, where, folder, deployable_in, settings, lookup)
    if "postBuild" in spec:
        deployable = _with_variables(deployable, spec, Variables.of(spec, ref, lookup), lookup)
    yield replace(deployable, policy=_policy(spec), destination=destination_of(spec))


def destination_of(spec: Json) -> str:
    """The name of the kubeconfig is all that the repository says about another cluster."""
    return text_at(spec, "kubeConfig", "secretRef", "name") or text_at(spec, "kubeConfig", "configMapRef", "name")


def _additions(spec: Json, folder: str, snapshot: Snapshot | None) -> Json:
    components = [join(folder, str(one)) for one in list_at(spec, "components")]
    if snapshot and spec.get("ignoreMissingComponents") is True:
        components = [one for one in components if snapshot.below(one)]
    additions = {key: spec.get(key) for key in ("images", "namePrefix", "nameSuffix")}
    additions |= {"patches": inline_patches(spec), "components": components, "namespace": spec.get("targetNamespace")}
    return {key: value for key, value in additions.items() if value}


def _with_variables(deployable: Deployable, spec: Json, variables: Variables, lookup: Lookup) -> Deployable:
    repository = lookup.repository

    def render(served: tuple[str, ...]) -> RenderResult:
        return variables.substitute(deployable.render_once(repository.remotes, served))

    # Only the variables that its files name can change it. What is downloaded may name any.
    names = None
    if deployable.files and not deployable.versions:
        texts = [orjson.dumps(spec), *map(repository.snapshot.read, deployable.files)]
        names = {name.decode() for text in texts for name in _VARIABLE.findall(text)}
    inputs = fingerprint(deployable.fingerprint, variables.inputs(names))
    return replace(deployable, fingerprint=inputs, render=render)


def _policy(spec: Json) -> SyncPolicy:
    prunes, on_deletion = spec.get("prune") is True, text_at(spec, "deletionPolicy") or "MirrorPrune"
    cascades = prunes if on_deletion == "MirrorPrune" else on_deletion != "Orphan"
    return SyncPolicy(
        tool="Flux",
        prunes=prunes,
        cascades=cascades and spec.get("suspend") is not True,
        races=True,
        spares_from_pruning=_is_spared,
        spares_from_cascade=_is_spared,
        never_updates=_is_never_updated,
        recreates=partial(_is_forced, spec.get("force") is True),
    )


def _is_spared(data: Json) -> bool:
    return any(_has_mark(data, key, value) for key, value in _SPARING_MARKS.items())


def _is_never_updated(data: Json) -> bool:
    marks = ("ssa", "ifnotpresent"), ("ssa", "ignore"), ("reconcile", "disabled")
    return any(_has_mark(data, key, value) for key, value in marks)


def _is_forced(for_all: bool, data: Json) -> bool:
    return for_all or _has_mark(data, "force", "enabled")


def _has_mark(data: Any, key: str, value: str) -> bool:
    marks = (text_at(data, "metadata", where, f"{KUSTOMIZE_GROUP}/{key}") for where in ("labels", "annotations"))
    return value in map(str.lower, marks)
