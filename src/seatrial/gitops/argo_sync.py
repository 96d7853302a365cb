"""Says what a sync of Argo CD applies, prunes and creates again, and what goes when the Application does."""

from dataclasses import dataclass, replace
from typing import Any

from seatrial.gitops.deployable import (
    Deployable,
    RenderResult,
    SyncPolicy,
    fingerprint,
    is_kept_by_helm,
    list_at,
    text_at,
)
from seatrial.model.crd import KIND
from seatrial.model.document import Document, Json, is_built_in
from seatrial.model.paths import value_at

FINALIZER = "resources-finalizer.argocd.argoproj.io"
_SYNC_OPTIONS = "argocd.argoproj.io/sync-options"
_HELD_BACK = ("false", "confirm")
# A sync runs hooks of these types. Argo CD reads Helm's types only where it finds none of its own.
_SYNC_HOOKS = frozenset({"PreSync", "Sync", "PostSync", "pre-install", "pre-upgrade", "post-install", "post-upgrade"})


def sync_policy(application: Json) -> SyncPolicy:
    name = text_at(application, "metadata", "name")
    automated = value_at(application, ("spec", "syncPolicy", "automated"))
    rules = _Rules(name, _options(application))
    return SyncPolicy(
        tool="Argo CD",
        identity=(("name", name),),
        prunes=value_at(automated, ("prune",)) is True and value_at(automated, ("enabled",)) is not False,
        cascades=has_finalizer(application),
        races=True,
        spares_from_pruning=rules.spares_from_pruning,
        spares_from_cascade=rules.spares_from_cascade,
        recreates=rules.recreates,
        applies_on_server=rules.applies_on_server,
    )


def has_finalizer(data: Json) -> bool:
    """It may end in /foreground or /background."""
    return any(str(one).partition("/")[0] == FINALIZER for one in list_at(data, "metadata", "finalizers"))


def without_passing_hooks(deployable: Deployable) -> Deployable:
    """Leaves out the hooks that do a job and go. A CRD or a custom object is meant to stay, even if it is a hook."""

    def render(served: tuple[str, ...]) -> RenderResult:
        rendering = deployable.render(served)
        return replace(rendering, documents=[pair for pair in rendering.documents if _stays(pair[0].data)])

    return replace(deployable, fingerprint=fingerprint(deployable.fingerprint, "without hooks"), render=render)


def without_nulls(deployable: Deployable, application: Json) -> Deployable:
    """A client-side apply takes a null for an absent field. The sandbox applies on the server, which refuses one."""
    is_on_server = deployable.policy.applies_on_server

    def applied(document: Document) -> Document:
        # The values of an Application keep their nulls, which remove a chart's defaults.
        api_version = document.data["apiVersion"]
        is_as_written = (
            is_built_in(api_version) or api_version.startswith("argoproj.io/") or is_on_server(document.data)
        )
        return document if is_as_written else Document(_without_nulls(document.data), document.origin)

    def render(served: tuple[str, ...]) -> RenderResult:
        rendering = deployable.render(served)
        return replace(rendering, documents=[(applied(one), delivery) for one, delivery in rendering.documents])

    inputs = fingerprint(deployable.fingerprint, "ServerSideApply=true" in _options(application))
    return replace(deployable, fingerprint=inputs, render=render)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(member) for key, member in value.items() if member is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _options(application: Json) -> tuple[str, ...]:
    return tuple(map(str, list_at(application, "spec", "syncPolicy", "syncOptions")))


def _stays(data: Json) -> bool:
    is_custom = data["kind"] == KIND or not is_built_in(data["apiVersion"])
    types = _hook_types(data)
    return not types or (is_custom and not types.isdisjoint(_SYNC_HOOKS))


def _hook_types(data: Json) -> set[str]:
    return _listed(data, "argocd.argoproj.io/hook") or _listed(data, "helm.sh/hook") - {"crd-install"}


def _listed(data: Json, annotation: str) -> set[str]:
    return {word.strip() for word in text_at(data, "metadata", "annotations", annotation).split(",")} - {""}


@dataclass(frozen=True)
class _Rules:
    application: str
    options: tuple[str, ...]

    def spares_from_pruning(self, data: Json) -> bool:
        """`confirm` waits for a person, as an Application without automated pruning does."""
        return bool(_hook_types(data)) or not self._is_tracked(data) or self._value(data, "Prune") in _HELD_BACK

    def spares_from_cascade(self, data: Json) -> bool:
        return data["kind"] == KIND or is_kept_by_helm(data) or self._value(data, "Delete") in _HELD_BACK

    def recreates(self, data: Json) -> bool:
        """Only an object's annotation can ask for Force, and a server-side apply ignores it."""
        if data["kind"] == KIND:
            return False
        is_forced = "Force=true" in _listed(data, _SYNC_OPTIONS)
        is_replaced, is_on_server = (self._value(data, option) == "true" for option in ("Replace", "ServerSideApply"))
        return bool(_hook_types(data)) or (is_forced and (is_replaced or not is_on_server))

    def applies_on_server(self, data: Json) -> bool:
        """Neither way writes the whole object into an annotation, as a client-side apply does."""
        return "true" in (self._value(data, "ServerSideApply"), self._value(data, "Replace"))

    def _is_tracked(self, data: Json) -> bool:
        """Argo CD marks a CRD only if it has a namespace. Where it tracks by label, a chart's own label counts."""
        if data["kind"] != KIND:
            return True
        instance = text_at(data, "metadata", "labels", "app.kubernetes.io/instance")
        return instance == self.application or bool(text_at(data, "metadata", "namespace"))

    def _value(self, data: Json, option: str) -> str:
        """An object's annotation outranks the Application's option."""
        given = (one.partition("=") for one in (*sorted(_listed(data, _SYNC_OPTIONS)), *self.options))
        return next((value for name, _, value in given if name == option), "")
