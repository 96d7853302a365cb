"""Fills in the variables of a Flux Kustomization, with the `flux` program.

`flux build` could build the whole overlay too, but it would read any file of this machine that a pull request names. So
it gets only the objects that kustomize has built. It drops a variable that it is not given, so one whose value only the
cluster knows is given as itself, and stays a placeholder.
"""

import asyncio
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import orjson

from seatrial.gitops.deployable import RenderResult, fingerprint, list_at, text_at
from seatrial.gitops.lookup import Lookup
from seatrial.gitops.snapshot import rewritten
from seatrial.model.document import Document, Json, ObjectRef, as_dict, metadata_of
from seatrial.model.paths import value_at
from seatrial.model.progress import Progress
from seatrial.programs.conda import find_program
from seatrial.programs.run import run
from seatrial.sources.manifests import is_encrypted

_VARIABLE = re.compile(r"\$\{#?([A-Za-z_]\w*)(:?[-=])?", re.ASCII)
# `flux build` marks each object with the Kustomization that it was given.
_OWNER_LABELS = ("kustomize.toolkit.fluxcd.io/name", "kustomize.toolkit.fluxcd.io/namespace")


@dataclass(frozen=True)
class Variables:
    known: dict[str, str]
    # This holds the ciphertext of each that is encrypted.
    encrypted: dict[str, str]
    # Some ConfigMap or Secret is not in the repository, so any other variable may have a value too.
    has_missing_source: bool
    # Flux substitutes even if there is no variable.
    is_forced: bool

    @classmethod
    def of(cls, spec: Json, ref: ObjectRef, lookup: Lookup) -> "Variables":
        known: dict[str, str] = {}
        encrypted: dict[str, str] = {}
        has_missing_source = False
        for one in list_at(spec, "postBuild", "substituteFrom"):
            kind, name = text_at(one, "kind"), text_at(one, "name")
            if (entries := lookup.entries(kind, name, ref.namespace or "")) is not None:
                known |= entries
                encrypted = {key: text for key, text in encrypted.items() if key not in entries}
            elif found := lookup.find(kind, name, ref.namespace or ""):
                hidden = as_dict(found.data.get("data")) | as_dict(found.data.get("stringData"))
                encrypted |= {key: str(text) for key, text in hidden.items()}
                known = {key: value for key, value in known.items() if key not in hidden}
            else:
                has_missing_source = True
        inline = as_dict(value_at(spec, ("postBuild", "substitute")))
        known |= {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in inline.items()}
        stand_ins = lookup.repository.options.variables
        known = {key: value for key, value in stand_ins.items() if has_missing_source or key in encrypted} | known
        encrypted = {key: text for key, text in encrypted.items() if key not in known}
        return cls(known, encrypted, has_missing_source, text_at(spec, "postBuild", "substituteStrategy") == "Always")

    @property
    def is_active(self) -> bool:
        """With no variable at all, Flux leaves even a default as it is written."""
        return bool(self.known or self.encrypted or self.has_missing_source or self.is_forced)

    def inputs(self, names: Collection[str] | None) -> object:
        """Returns all that the result depends on, for files that use these names. None stands for any name."""
        values = sorted(pair for pair in (self.known | self.encrypted).items() if names is None or pair[0] in names)
        return values, self.has_missing_source, self.is_active

    def substitute(self, rendering: RenderResult) -> RenderResult:
        uses = [_uses(document) for document, _ in rendering.documents]
        chosen = [index for index, own in enumerate(uses) if own]
        if not (chosen and self.is_active):
            return rendering
        used = {pair for own in uses for pair in own}
        with_default = {name for name, default in used if default}
        # A variable with a default is taken to have that, unless the repository shows that the cluster sets it.
        unknown = {
            name
            for name, _ in used
            if name in self.encrypted or (self.has_missing_source and name not in self.known.keys() | with_default)
        }
        values = {name: f"${{{name}}}" if name in unknown else self.known.get(name, "") for name, _ in used}
        documents = list(rendering.documents)
        filled = rewritten([documents[index][0] for index in chosen], lambda folder: _flux_build(folder, values))
        for index, document in zip(chosen, filled, strict=True):
            if document:
                documents[index] = _without_owner(document), documents[index][1]
        # What is stored in a Secret or a ConfigMap is valid whatever it is.
        kept = (index for index in chosen if rendering.documents[index][0].data["kind"] not in ("Secret", "ConfigMap"))
        relevant = unknown.intersection(name for index in kept for name, _ in uses[index])
        unknown_variables = {
            name: fingerprint(self.encrypted.get(name)) if name in relevant else "" for name in unknown
        }
        return replace(rendering, documents=documents, unknown_variables=unknown_variables)


def _uses(document: Document) -> set[tuple[str, str]]:
    """Returns each variable that it names, with the sign of its default if it has one."""
    return set() if is_encrypted(document) else set(_VARIABLE.findall(orjson.dumps(document.data).decode()))


def _flux_build(folder: Path, values: dict[str, str]) -> bytes:
    (folder / "kustomization.yaml").write_bytes(orjson.dumps({"resources": ["objects.yaml"]}))
    own = {"apiVersion": "kustomize.toolkit.fluxcd.io/v1", "kind": "Kustomization", "metadata": {"name": "variables"}}
    (folder / "sync.json").write_bytes(orjson.dumps(own | {"spec": {"postBuild": {"substitute": values}}}))
    flags = "--dry-run", "--path=.", "--kustomization-file=sync.json"
    program, env = asyncio.run(find_program("flux", "flux", Progress())), os.environ | {"KUBECONFIG": os.devnull}
    arguments = "build", "kustomization", "variables", *flags
    return run(str(program), *arguments, doing="fill in its variables", cwd=folder, env=env, cause=_first_line)


def _first_line(message: str) -> str:
    return message.strip().removeprefix("✗ ").partition("\n")[0]


def _without_owner(document: Document) -> Document:
    metadata = metadata_of(document.data)
    labels = {key: value for key, value in as_dict(metadata.pop("labels", None)).items() if key not in _OWNER_LABELS}
    if labels:
        metadata["labels"] = labels
    return document
