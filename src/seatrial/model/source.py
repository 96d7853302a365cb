"""Parses the forms in which a user names a source."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from seatrial.model.addresses import mirrored, redact_url
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.errors import SeatrialError


class SourceForm(enum.Enum):
    PATH = enum.auto()
    STDIN = enum.auto()
    URL = enum.auto()
    GIT = enum.auto()
    HELM = enum.auto()
    KUSTOMIZE = enum.auto()
    CLUSTER = enum.auto()


@dataclass(frozen=True)
class ChartValues:
    files: tuple[str, ...] = ()
    assignments: tuple[str, ...] = ()
    # Their values stay text, as with --set-string.
    text_assignments: tuple[str, ...] = ()
    # These are the values of the installed release, as JSON. All the others go over them.
    installed: bytes = b""

    def __bool__(self) -> bool:
        return bool(self.files or self.assignments or self.text_assignments)


@dataclass(frozen=True)
class ManifestSource:
    form: SourceForm
    # The name is as the user typed it, less any credentials.
    name: str
    # This is the path, URL, chart or context.
    target: str = ""
    # This is a git revision, or a chart's version or digest.
    version: str = ""
    values: ChartValues = field(default_factory=ChartValues, repr=False)
    # `through` sets these, for the addresses that show only on the way, such as those in a repository's index.
    mirrors: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name

    def through(self, mirrors: Mapping[str, str]) -> "ManifestSource":
        """Returns the source as it is fetched. It keeps its name, so reports say what the user wrote."""
        if self.mirrors:
            return self
        is_remote = self.form in (SourceForm.URL, SourceForm.HELM) and "://" in self.target
        return replace(self, target=mirrored(self.target, mirrors) if is_remote else self.target, mirrors=mirrors)


@dataclass(frozen=True)
class ArgoCluster:
    """Argo CD knows this much of a cluster that is registered with it."""

    name: str
    server: str
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    annotations: Mapping[str, str] = field(default_factory=dict, hash=False)
    project: str = ""


@dataclass(frozen=True)
class HelmfileOptions:
    # None given means all that each helmfile defines.
    environments: tuple[str, ...] = ()
    allows_exec: bool = False
    allows_secrets: bool = False


@dataclass(frozen=True)
class SourceOptions:
    cluster: ClusterOptions = field(default_factory=ClusterOptions)
    # An API group may hold `*`. None given means all.
    groups: tuple[str, ...] = ()
    # A chart is told these about the cluster that it is rendered for.
    kube_version: str | None = None
    api_versions: tuple[str, ...] = ()
    # These are the namespace and the name of the Helm release.
    release: tuple[str, str] | None = None
    # These three come from the settings. `addresses.mirrored` applies the first.
    mirrors: Mapping[str, str] = field(default_factory=dict, hash=False)
    ignore: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict, hash=False)
    # These two come from the settings too. They say how a GitOps repository is rendered.
    argo_clusters: tuple[ArgoCluster, ...] = ()
    helmfile: HelmfileOptions = HelmfileOptions()
    # This shell command renders a repository, in place of the tools that Seatrial knows.
    render_command: str = ""


def parse_source(text: str, values: ChartValues | None = None) -> ManifestSource:
    name = redact_url(text)
    prefix, colon, rest = text.partition(":")
    if text == "-":
        return ManifestSource(SourceForm.STDIN, "<stdin>")
    if not text or "\0" in text:
        raise SeatrialError("a source is empty, or holds a NUL; is a variable in the command not set?")
    match prefix if colon else "":
        case "http" | "https":
            return ManifestSource(SourceForm.URL, name, text)
        case "cluster":
            return ManifestSource(SourceForm.CLUSTER, name, rest)
        case "kustomize":
            return ManifestSource(SourceForm.KUSTOMIZE, name, rest or ".")
        case "git":
            revision, colon, path = rest.partition(":")
            if not (revision and colon):
                raise SeatrialError(f"{name}: write a git source as git:REF:PATH, such as git:v1.2.0:config/crd")
            return ManifestSource(SourceForm.GIT, name, path, revision, values or ChartValues())
        case "helm":
            versioned = re.fullmatch(r"(.*)@([^@/]+)", rest)
            chart, version = versioned.groups() if versioned else (rest, "")
            if not chart:
                raise SeatrialError(f"{name}: write a chart as helm:CHART or helm:CHART@VERSION")
            return ManifestSource(SourceForm.HELM, name, chart, version, values or ChartValues())
        case "oci":
            raise SeatrialError(f"{name}: write a chart as helm:{name}")
    return ManifestSource(SourceForm.PATH, text, text)


def parse_release(text: str) -> tuple[str, str]:
    """Returns the namespace and the name of a Helm release."""
    match = re.fullmatch(r"([a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?)/([a-z0-9](?:[a-z0-9.-]{0,51}[a-z0-9])?)", text)
    if match is None:
        raise SeatrialError("write a release as NAMESPACE/NAME, as `helm list --all-namespaces` shows the two")
    return match[1], match[2]


def source_in_file(written: Any, folder: Path) -> ManifestSource:
    """Parses a source in a file of `folder`: text, or `{helm: CHART, version: V, values: [FILE], set: [K=V]}`."""
    if isinstance(written, dict):
        lists = [written.get("values", []), written.get("set", [])]
        if written.keys() - {"helm", "version", "values", "set"} or not all(isinstance(one, list) for one in lists):
            raise SeatrialError("a chart takes the keys helm and version, and the lists values and set")
        if not all(isinstance(one, str) for one in (written.get("helm"), written.get("version", ""), *lists[0])):
            raise SeatrialError("helm, version and each of values must be text; quote a version such as 2.0")
        values = ChartValues(tuple(str(folder / file) for file in lists[0]), tuple(map(str, lists[1])))
        version = f"@{written['version']}" if written.get("version") else ""
        source = parse_source(f"helm:{written['helm']}{version}", values)
    else:
        source = parse_source(str(written))
    if source.form is SourceForm.PATH:
        return parse_source(str(folder / source.target))
    if source.form is SourceForm.KUSTOMIZE or (source.form is SourceForm.HELM and (folder / source.target).exists()):
        return replace(source, target=str(folder / source.target))
    return source
