"""Writes a first Upgrade file from what `check` was given, for an upgrade that has no plain way back."""

import os
import re
from pathlib import Path

from seatrial.conversion import yaml_text
from seatrial.model.addresses import redact_url
from seatrial.model.document import Json
from seatrial.model.errors import InputError
from seatrial.model.source import ManifestSource, SourceForm

_HEAD = """\
# Name the real owners: each is a principal of your allowed_signers file. Then run `seatrial plan` on this file.
"""
_LEFT_OUT = "# Values of --set, and a login in an address, may be secrets and are left out. Add what you need.\n"


def require_writable(path: Path, new: ManifestSource) -> None:
    if path.exists() or not path.absolute().parent.is_dir():
        raise InputError(str(path), None, "exists already, or its folder does not; name a new file")
    if new.form in (SourceForm.STDIN, SourceForm.CLUSTER):
        raise InputError(str(path), None, f"cannot name {new} as its release; give NEW as files or a chart")


def write_upgrade(
    path: Path, title: str, new: ManifestSource, release: tuple[str, str] | None, conversion: Path | None
) -> None:
    """A plan always starts from the cluster, whatever OLD was."""
    spec: Json = {"from": "cluster:", "to": _as_written(new, path.parent)}
    if conversion:
        spec["conversion"] = os.path.relpath(conversion, path.parent)
    if release:
        spec["operator"] = {"namespace": release[0], "release": release[1]}
    spec["owners"] = {"operator": "platform", "schema": "platform", "resources": "platform"}
    words = re.findall(r"[a-z0-9]+(?:\.[0-9]+)*", title.lower())
    name = "-".join(dict.fromkeys(words[:1] + words[-1:])) or "upgrade"
    data = {"apiVersion": "seatrial.dev/v1", "kind": "Upgrade", "metadata": {"name": name}, "spec": spec}
    has_secrets = new.values.assignments or new.values.text_assignments or redact_url(new.target) != new.target
    with path.open("x") as file:
        file.write(_HEAD + (_LEFT_OUT if has_secrets else "") + yaml_text.document(data))


def _as_written(source: ManifestSource, folder: Path) -> str | Json:
    is_local = source.form in (SourceForm.PATH, SourceForm.KUSTOMIZE, SourceForm.HELM) and Path(source.target).exists()
    target = os.path.relpath(source.target, folder) if is_local else redact_url(source.target)
    if source.form is SourceForm.HELM:
        files = [os.path.relpath(file, folder) for file in source.values.files]
        chart = {"helm": target, "version": source.version, "values": files}
        return {key: value for key, value in chart.items() if value}
    if source.form is SourceForm.KUSTOMIZE:
        return f"kustomize:{target}"
    return target if is_local else source.name
