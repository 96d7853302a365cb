"""`seatrial.yaml`: other severities, exceptions that someone owns and that expire, and how sources are read."""

from collections import Counter
from dataclasses import replace
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, field_validator, model_validator

from seatrial.model.addresses import without_credentials
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding, Report, Severity
from seatrial.model.paths import ANY, parse_path
from seatrial.model.rules import rule_named
from seatrial.model.source import ArgoCluster, HelmfileOptions, SourceOptions
from seatrial.model.text import pluralize
from seatrial.model.user_files import Strict, Words


def _known_rule(name: str) -> str:
    try:
        return rule_named(name).name
    except SeatrialError as error:
        raise ValueError(str(error)) from None


def _field_path(text: str) -> str:
    parse_path(text)
    return text


def _calendar_date(value: Any) -> date:
    """pydantic alone would take a number as a Unix time."""
    try:
        return value if isinstance(value, date) else date.fromisoformat(value)
    except (TypeError, ValueError):
        raise ValueError("write the date as YYYY-MM-DD") from None


def _address_prefix(text: str) -> str:
    if without_credentials(text) != text:
        raise ValueError("a mirror's address cannot hold a login or a query; log in with helm or git")
    if not text.strip("/") or any(character.isspace() for character in text):
        raise ValueError("write the start of an address, such as https://charts.example.com or ghcr.io/acme")
    return text


RuleName = Annotated[str, AfterValidator(_known_rule)]
AddressPrefix = Annotated[str, AfterValidator(_address_prefix)]


class Exemption(Strict):
    """Covers each finding that agrees with every selector given."""

    owner: Words
    reason: Words
    expires: Annotated[date, BeforeValidator(_calendar_date)]
    id: Words | None = None
    rule: RuleName | None = None
    crd: Words | None = None
    kind: Words | None = None
    namespace: Words | None = None
    name: Words | None = None
    path: Annotated[Words, AfterValidator(_field_path)] | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _is_filled_in(cls, value: Any) -> Any:
        """A selector that a template left blank would otherwise select everything."""
        if value is None:
            raise ValueError("is empty; give it a value, or remove the key")
        return value

    @model_validator(mode="after")
    def _selects_something(self) -> Self:
        if not (self.id or self.rule):
            raise ValueError("an exception needs a rule, or the id of a finding")
        return self

    def covers(self, finding: Finding) -> bool:
        subject = finding.object
        pairs = (
            (self.rule, finding.rule),
            (self.crd, finding.crd),
            (self.kind, subject and subject.kind),
            (self.namespace, subject and subject.namespace),
            (self.name, subject and subject.name),
        )
        path = parse_path(self.path or "")
        return (
            all(wanted in (None, actual) for wanted, actual in pairs)
            and len(path) <= len(finding.path)
            and all(step in (ANY, actual) for step, actual in zip(path, finding.path, strict=False))
            and (self.id is None or self.id == finding.id)
        )

    def __str__(self) -> str:
        selectors = (self.rule, self.id, self.crd, self.kind, self.namespace, self.name, self.path)
        return f"{' '.join(filter(None, selectors))} ({self.owner}, until {self.expires}: {self.reason})"


class RegisteredCluster(Strict):
    """Stands for the Secret that registers a cluster with Argo CD."""

    name: Words
    server: Words | None = None
    labels: dict[Words, str] | None = None
    annotations: dict[Words, str] | None = None


class ArgoSettings(Strict):
    clusters: list[RegisteredCluster] | None = None

    def registered(self) -> tuple[ArgoCluster, ...]:
        return tuple(
            ArgoCluster(one.name, one.server or "", one.labels or {}, one.annotations or {})
            for one in self.clusters or ()
        )


class HelmfileSettings(Strict):
    environments: list[Words] | None = None
    allow: list[Literal["exec", "secrets"]] | None = None

    def options(self) -> HelmfileOptions:
        allowed = self.allow or []
        return HelmfileOptions(tuple(self.environments or ()), "exec" in allowed, "secrets" in allowed)


class Settings(Strict):
    api_version: Literal["seatrial.dev/v1"]
    kind: Literal["Settings"]
    severities: dict[RuleName, Severity] | None = None
    exceptions: list[Exemption] | None = None
    mirrors: dict[AddressPrefix, AddressPrefix] | None = None
    ignore: list[Words] | None = None
    variables: dict[Words, str] | None = None
    argocd: ArgoSettings | None = None
    helmfile: HelmfileSettings | None = None

    def reading(self, options: SourceOptions) -> SourceOptions:
        """Returns `options` with what the settings say about reading sources."""
        return replace(
            options,
            mirrors=self.mirrors or {},
            ignore=tuple(self.ignore or ()),
            variables=self.variables or {},
            argo_clusters=(self.argocd or ArgoSettings()).registered(),
            helmfile=(self.helmfile or HelmfileSettings()).options(),
        )

    def apply(self, report: Report, today: date) -> Report:
        """An exception holds through the day on which it expires. Every one is listed, used or not."""
        severities = self.severities or {}
        findings = [replace(one, severity=severities.get(one.rule, one.severity)) for one in report.findings]
        changed = Counter(new.rule for old, new in zip(report.findings, findings, strict=True) if old != new)
        # A file that is picked up by its name alone must not turn a verdict without a trace.
        remarks = [
            f"Settings make {rule} {severities[rule]}: {pluralize(n, 'finding')}." for rule, n in changed.items()
        ]
        extra: Json = {"severities": {rule: severities[rule].value for rule in changed}} if changed else {}
        listed, excepted = [], []
        for exception in self.exceptions or []:
            expired = exception.expires < today
            covered = [] if expired else [finding for finding in findings if exception.covers(finding)]
            status = "expired" if expired else "unused"
            if covered:
                status = "used"
                findings = [finding for finding in findings if not exception.covers(finding)]
            effect = f"covers {pluralize(len(covered), 'finding')}" if covered else f"is {status}"
            remarks.append(f"Exception {effect}: {exception}")
            excepted += [(finding, str(exception)) for finding in covered]
            entry = exception.model_dump(mode="json", by_alias=True, exclude_none=True)
            listed.append(entry | {"status": status, "findings": [finding.to_json() for finding in covered]})
        return replace(
            report,
            findings=sorted(findings, key=lambda finding: finding.severity.rank),
            extra=report.extra | extra | ({"exceptions": listed} if listed else {}),
            remarks=report.remarks + remarks,
            excepted=excepted,
            used_exceptions=[entry for entry in listed if entry["findings"]],
        )
