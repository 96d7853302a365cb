"""Expands an ApplicationSet to the Applications that Argo CD's controller makes of it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from seatrial.gitops import argo
from seatrial.gitops.argo_clusters import REMEDY, UNKNOWN
from seatrial.gitops.argo_generators import (
    Generators,
    Params,
    UnknownClustersError,
    UnknownInputError,
    kind_of,
)
from seatrial.gitops.argo_sync import FINALIZER, has_finalizer
from seatrial.gitops.argo_templates import NO_VALUE
from seatrial.gitops.deployable import ANY_CLUSTER, Deployable, MissingValues, list_at, text_at, unrenderable
from seatrial.gitops.lookup import Lookup
from seatrial.model.document import Document, Json, ObjectRef, as_dict, metadata_of
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import value_at
from seatrial.model.reading import parse
from seatrial.rehearsal.reviews.value_keys import merged


def application_set(document: Document, lookup: Lookup) -> Iterator[Deployable]:
    """A generator whose input is out of sight is one deployable that cannot be rendered. The others still count."""
    spec, name = as_dict(document.data.get("spec")), str(ObjectRef.of(document.data))
    generators = Generators(spec, lookup)
    for index, generator in enumerate(list_at(spec, "generators")):
        try:
            found = applications(document.data, generator, generators)
        except UnknownInputError as error:
            where = document.origin.locate(("spec", "generators", index))
            inputs = generator, spec.get("template"), spec.get("templatePatch")
            yield replace(unrenderable(name, where, str(error), inputs), destination=ANY_CLUSTER, remedy=error.remedy)
            continue
        for application, params in found:
            title = f"{name} ({text_at(application, 'metadata', 'name')})"
            for deployable in argo.deployables(application, title, document, ("spec", "template"), lookup):
                yield _with_doubts(replace(deployable, files=deployable.files | params.files), application)


def applications(application_set: Json, generator: Any, generators: Generators) -> list[tuple[Json, Params]]:
    spec, found = as_dict(application_set.get("spec")), generators.run(generator)
    own = value_at(as_dict(generator).get(kind_of(generator)), ("template",))
    template = merged(as_dict(spec.get("template")), _without_blanks(as_dict(own)))
    filled = generators.templates.fill([template, text_at(spec, "templatePatch")], [one.values for one in found])
    return [
        (_application(application_set, body, patch), params)
        for (body, patch), params in zip(filled, found, strict=True)
    ]


def _application(application_set: Json, body: Json, patch: str) -> Json:
    policy = as_dict(value_at(application_set, ("spec", "syncPolicy")))
    finalizers = list_at(body, "metadata", "finalizers")
    if not finalizers and not policy.get("preserveResourcesOnDeletion"):
        finalizers = [FINALIZER]
    for document in parse(patch, "templatePatch"):
        if not isinstance(document.data, dict):
            raise SeatrialError("its templatePatch is not a mapping")
        finalizers = [*finalizers, *list_at(document.data, "metadata", "finalizers")]
        body = argo.merge_patch(body, document.data)
    # The policy keeps an Application that is no longer generated. The finalizer keeps it when the set itself goes.
    if policy.get("applicationsSync") in ("create-only", "create-update") and has_finalizer(application_set):
        finalizers = []
    metadata = {"namespace": text_at(application_set, "metadata", "namespace"), "finalizers": finalizers}
    return {"metadata": metadata_of(body) | metadata, "spec": body.get("spec")}


def _with_doubts(deployable: Deployable, application: Json) -> Deployable:
    """Says so where a source holds the name of a cluster that is only a guess, or a parameter that has no value."""
    sources = [source for _, source in argo.sources_of(application)]
    settings = str([source.get(key) for source in sources for key in ("helm", "kustomize", "directory")])
    places = str([source.get(key) for source in sources for key in ("repoURL", "path", "chart", "targetRevision")])
    helms = (as_dict(source.get("helm")) for source in sources)
    places += str([helm.get("valueFiles") for helm in helms if not helm.get("ignoreMissingValueFiles")])
    places += text_at(application, "metadata", "name").replace(UNKNOWN, "")
    if UNKNOWN in places or "{{" in places or NO_VALUE in places:
        cause = (
            str(UnknownClustersError()) if UNKNOWN in places else "its name or its source has a parameter with no value"
        )
        failed = unrenderable(deployable.name, deployable.where, cause, sources)
        remedy = REMEDY if UNKNOWN in places else ""
        return replace(failed, destination=deployable.destination, policy=deployable.policy, remedy=remedy)
    if UNKNOWN in settings:
        missing = MissingValues("its values depend on clusters that are not in the repository", remedy=REMEDY)
        return replace(deployable, missing_values=(*deployable.missing_values, missing), remedy=REMEDY)
    return deployable


def _without_blanks(template: Json) -> Json:
    """A generator's own template must name every required key, and leaves blank those that it does not change."""
    inner = {key: _without_blanks(value) if isinstance(value, dict) else value for key, value in template.items()}
    return {key: value for key, value in inner.items() if value}
