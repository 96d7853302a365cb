"""The `Upgrade` file, as users write it."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BeforeValidator,
    Field,
    StrictBool,
    StrictInt,
    field_validator,
    model_validator,
)

from seatrial.conversion.expressions import CelProgram
from seatrial.kube.durations import parse_duration
from seatrial.model.document import Document
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.source import ManifestSource, SourceForm, source_in_file
from seatrial.model.user_files import Strict, Words, load

_NAME = r"[a-z0-9][a-z0-9.-]*"


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def _duration(text: str) -> str:
    parse_duration(text)
    return text


def _expression(text: str) -> str:
    CelProgram(text)
    return text


def _wave_size(size: Any) -> Any:
    if not re.fullmatch(r"[1-9][0-9]{0,8}|([1-9][0-9]?|100)%", str(size)):
        raise ValueError("write a number of objects, such as 1, or a share of them, such as 10%")
    return size if str(size).endswith("%") else int(size)


def _one_owner(value: Any) -> Any:
    return {"default": value} if isinstance(value, str) else value


Principal = Annotated[str, _matching(r"[^\s,\"*?!]+", "write one principal of the allowed_signers file")]
Name = Annotated[str, _matching(_NAME, "write a Kubernetes name: lower-case letters, digits, dots and dashes")]
InNamespace = Annotated[str, _matching(f"{_NAME}/{_NAME}", "write it as NAMESPACE/NAME")]
Workload = Annotated[
    str, _matching(f"(Deployment|StatefulSet|DaemonSet)/{_NAME}/{_NAME}", "write it as Deployment/NAMESPACE/NAME")
]
Duration = Annotated[str, AfterValidator(_duration)]
Expression = Annotated[str, AfterValidator(_expression)]
WrittenSource = str | dict[str, Any]


class ResourceOwners(Strict):
    label: Words | None = None
    namespace_label: Words | None = Field(default=None, description="For an object that lacks the label.")
    default: Principal | None = None


class Owners(Strict):
    operator: Principal
    crds: Principal = Field(alias="schema")
    resources: Annotated[ResourceOwners, BeforeValidator(_one_owner, json_schema_input_type=ResourceOwners | str)] = (
        ResourceOwners()
    )


class Window(Strict):
    start: AwareDatetime
    end: AwareDatetime

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if self.end <= self.start:
            raise ValueError("the window ends before it starts")
        return self


class ApprovalPolicy(Strict):
    distinct: StrictBool = Field(default=False, description="Each signer needs a key of their own.")
    valid_for: Duration | None = Field(default=None, description="A signature expires after this time.")


class Check(Strict):
    name: Words
    command: list[str] = Field(min_length=1)
    timeout: Duration = "5m"


class Waves(Strict):
    """A last wave takes whatever `sizes` leave."""

    sizes: list[Annotated[StrictInt | str, BeforeValidator(_wave_size)]] = Field(default=[1, "10%"], min_length=1)
    canary: dict[str, str] = Field(default={}, description="Objects with these labels go first.")
    soak: Duration = "5s"
    timeout: Duration = "2m"


class OperatorSpec(Strict):
    by: Literal["helm", "manifests", "gitops"] | None = None
    namespace: Name | None = None
    release: Name | None = None
    reset_values: StrictBool = Field(
        default=False, description="Drop the installed Helm release's values, and use only those of this file."
    )
    workloads: list[Workload] = []
    timeout: Duration | None = None


class FurtherChart(Strict):
    helm: Words
    version: Words | None = None
    values: list[str] = []
    assignments: list[str] = Field(default=[], alias="set")
    release: Name = Field(description="The installed Helm release that this chart upgrades.")
    namespace: Name | None = None


class Command(Strict):
    command: list[str] = Field(min_length=1)
    env: dict[str, str] = {}


class Commands(Strict):
    old: Command
    via: list[Command] = []
    new: Command


class Rehearsal(Strict):
    context: Words | None = None
    operator: Commands | None = None
    images: StrictBool = Field(default=False, description="Run the releases' own images in the sandbox.")
    secrets: list[InNamespace] = []
    config_maps: list[InNamespace] = []
    passive: list[Words] = Field(default=[], description="Kinds for which the operator writes no status.")
    timeout: Duration | None = None

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if [self.images, self.context is not None, self.operator is not None].count(True) != 1:
            raise ValueError("give either context, a disposable cluster, or operator, local commands, or images: true")
        return self


class Spec(Strict):
    source: WrittenSource = Field(alias="from")
    to: WrittenSource
    via: list[WrittenSource] = []
    further: list[FurtherChart] = Field(default=[], alias="with", description="Further releases of the same upgrade.")
    conversion: Words | None = None
    bridge: StrictBool = False
    dependants: Literal["refuse", "wait", "repair"] = Field(
        default="refuse", description="What to do if a Helm release or an owner reference names a version that goes."
    )
    owners: Owners
    clusters: list[Annotated[list[Words], Field(min_length=1)]] = Field(
        default=[], description="Kubeconfig contexts, in stages."
    )
    approvers: list[Principal] = []
    approvals: ApprovalPolicy | None = None
    ticket: Words | None = None
    checks: list[Check] = Field(
        default=[], description="Commands that must pass before the change and after each wave."
    )
    window: Window | None = None
    waves: Waves = Waves()
    reconciled: dict[str, Expression] = Field(default={}, description="By kind, a CEL expression on self.")
    operator: OperatorSpec = OperatorSpec()
    rehearsal: Rehearsal | None = None

    @field_validator("clusters")
    @classmethod
    def _names_each_context_once(cls, stages: list[list[str]]) -> list[list[str]]:
        counts = Counter(context for stage in stages for context in stage)
        if repeated := [context for context, count in counts.items() if count > 1]:
            raise ValueError(f"{repeated[0]} is listed twice")
        return stages

    @model_validator(mode="after")
    def _has_a_command_for_each_release(self) -> Self:
        commands = self.rehearsal and self.rehearsal.operator
        if commands and len(commands.via) != len(self.via):
            raise ValueError("rehearsal.operator.via needs one command for each release in via")
        return self

    @model_validator(mode="after")
    def _has_further_releases_only_in_one_hop(self) -> Self:
        if self.further and self.via:
            raise ValueError("with and via cannot be combined; make one upgrade for each release in via")
        return self


class Metadata(Strict):
    name: Words
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Upgrade(Strict):
    api_version: Literal["seatrial.dev/v1"]
    kind: Literal["Upgrade"]
    metadata: Metadata
    spec: Spec


@dataclass(frozen=True)
class UpgradeFile:
    path: Path
    name: str
    spec: Spec
    document: Document

    @classmethod
    def load(cls, path: Path) -> "UpgradeFile":
        upgrade, document = load(path, Upgrade)
        return cls(path, upgrade.metadata.name, upgrade.spec, document)

    @property
    def sources(self) -> list[ManifestSource]:
        """These are the installed release, each of `via`, and the new one."""
        spec = self.spec
        via = [(one, ("via", index)) for index, one in enumerate(spec.via)]
        return [self._source(one, keys) for one, keys in [(spec.source, ("from",)), *via, (spec.to, ("to",))]]

    @property
    def further_sources(self) -> list[ManifestSource]:
        charts = [
            one.model_dump(by_alias=True, exclude={"release", "namespace"}, exclude_none=True)
            for one in self.spec.further
        ]
        return [self._source(chart, ("with", index)) for index, chart in enumerate(charts)]

    @property
    def commands(self) -> list[Command]:
        """There is one for each release, if the rehearsal is in the sandbox."""
        commands = self.spec.rehearsal and self.spec.rehearsal.operator
        return [commands.old, *commands.via, commands.new] if commands else []

    def mistake(self, cause: str, *keys: str | int) -> InputError:
        return InputError(str(self.path), self.document.origin.locate(("spec", *keys)).line, cause)

    def _source(self, written: WrittenSource, keys: tuple[str | int, ...]) -> ManifestSource:
        try:
            source = source_in_file(written, self.path.parent)
        except SeatrialError as error:
            raise self.mistake(str(error), *keys) from None
        if source.form is SourceForm.STDIN or (source.form is SourceForm.CLUSTER and keys != ("from",)):
            raise self.mistake(f"{source} cannot be a release here; name files or a chart", *keys)
        if source.form is SourceForm.CLUSTER and source.target and self.spec.clusters:
            raise self.mistake('with clusters, write "cluster:", since each is read in turn', *keys)
        return source
