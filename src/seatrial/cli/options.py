"""Defines the flags that several commands share. A bundle hands the command one value in place of its flags."""

import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from seatrial.kube.durations import parse_duration
from seatrial.model.cluster_options import ClusterOptions

if TYPE_CHECKING:
    from seatrial.model.source import ManifestSource, SourceOptions

Command = Callable[..., Any]
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def bundle(name: str, kind: type, *options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Adds `options`, and passes their values as `name`: an instance of the dataclass `kind`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**values: Any) -> Any:
            fields = {field.name: values.pop(field.name) for field in dataclasses.fields(kind) if field.name in values}
            return command(**values, **{name: kind(**fields)})

        decorated: Command = gather
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def output_option(*formats: str) -> Callable[[Command], Command]:
    """The first is the default."""
    help_text = f"The format. [default: {formats[0]}]"
    return click.option("--output", "-o", type=click.Choice(formats), default=formats[0], help=help_text)


def host_and_port(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    host, colon, port = text.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 2**16):
        raise click.BadParameter("write HOST:PORT, or :PORT for every interface")
    return host.strip("[]"), int(port)


def dns_label(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", text):
        raise click.BadParameter("use at most 63 lower-case letters, digits and dashes")
    return text


def full_resource_names(
    _context: click.Context | None, _option: click.Parameter | None, names: tuple[str, ...]
) -> tuple[str, ...]:
    """A role is made without a cluster, so a short name cannot be looked up."""
    core = ("secrets", "configmaps", "serviceaccounts", "services", "persistentvolumes", "persistentvolumeclaims")
    for name in names:
        if name not in core and not re.fullmatch(r"(\*|[a-z0-9-]+)\.(\*|[a-z0-9][a-z0-9.-]*)", name):
            raise click.BadParameter(f"write {name!r} in full, as widgets.example.com, deployments.apps or secrets")
    return names


kubeconfig_option = click.option("--kubeconfig", metavar="FILE", help="The kubeconfig file to use.")
impersonation_options = (
    click.option("--as", "impersonate_user", metavar="USER", help="The user to impersonate."),
    click.option("--as-group", "impersonate_groups", metavar="GROUP", multiple=True, help="A group to impersonate."),
)
cluster_options = bundle(
    "cluster",
    ClusterOptions,
    kubeconfig_option,
    click.option("--context", metavar="NAME", help="The kubeconfig context to use."),
    click.option("--namespace", "-n", metavar="NAME", help="Look only at this namespace of a cluster."),
    *impersonation_options,
)


def duration(text: str) -> float:
    """click shows a type's name, and turns its ValueError into a usage error."""
    return parse_duration(text)


yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first. Without a terminal it never asks.")


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str, yes: bool) -> None:
    if not yes and has_terminal() and not click.confirm(question, err=True):
        click.echo("Nothing was changed.", err=True)
        raise click.exceptions.Exit(1)


settle_option = click.option(
    "--settle", type=duration, help="How long late writes get to land. [default: the server's request timeout]"
)
max_rate_option = click.option(
    "--max-rate", type=click.FloatRange(min=0.001), metavar="N", help="At most N requests a second."
)
DEFAULT_CONCURRENCY = 32
concurrency_option = click.option(
    "--concurrency",
    type=click.IntRange(1, 100),
    metavar="N",
    default=DEFAULT_CONCURRENCY,
    help=f"At most N at once. [default: {DEFAULT_CONCURRENCY}]",
)


SOURCE_HELP = """\b
A source is a file, a folder, - (stdin), an https:// URL, git:REF:PATH,
helm:CHART[@VERSION], kustomize:DIR, cluster: or cluster:CONTEXT."""


@dataclass(frozen=True)
class SourceFlags:
    values: tuple[str, ...] = ()
    assignments: tuple[str, ...] = ()
    old_values: tuple[str, ...] = ()
    old_assignments: tuple[str, ...] = ()
    resources_values: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    def source(self, text: str) -> "ManifestSource":
        from seatrial.model.source import ChartValues, parse_source

        return parse_source(text, ChartValues(self.values, self.assignments))

    def upgrade(
        self, old: str, new: str, resources: Sequence[str] = ()
    ) -> tuple["ManifestSource", "ManifestSource", list["ManifestSource"]]:
        from seatrial.model.source import ChartValues, SourceForm, parse_source

        before = parse_source(
            old, ChartValues(self.old_values or self.values, self.old_assignments or self.assignments)
        )
        own_values = ChartValues(self.resources_values)
        objects = [parse_source(text, own_values) if own_values else self.source(text) for text in resources]
        everything = [before, self.source(new), *objects]
        if sum(source.form is SourceForm.STDIN for source in everything) > 1:
            raise click.UsageError("only one source can be - (stdin)")
        for flags, given, sources in (
            ("--values and --set", self.values or self.assignments, everything),
            ("--old-values and --old-set", self.old_values or self.old_assignments, [before]),
            ("--resources-values", self.resources_values, objects),
        ):
            if given and not any(source.form is SourceForm.HELM for source in sources):
                raise click.UsageError(f"{flags} would have no effect: name the chart as helm:CHART")
        return before, everything[1], objects

    def options(self, cluster: ClusterOptions, kube_version: str | None = None) -> "SourceOptions":
        from seatrial.model.source import SourceOptions

        return SourceOptions(cluster, self.groups, kube_version)


_ANY_RELEASE = (
    click.option("--values", "-f", metavar="FILE", multiple=True, help="Values for helm: sources."),
    click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="A value for helm: sources."),
    click.option(
        "--group", "groups", metavar="GROUP", multiple=True, help="Only CRDs of this API group; * matches all."
    ),
)
_OLD_RELEASE = (
    click.option("--old-values", metavar="FILE", multiple=True, help="Values for OLD, in place of --values."),
    click.option(
        "--old-set", "old_assignments", metavar="KEY=VALUE", multiple=True, help="For OLD, in place of --set."
    ),
)

release_options = bundle("flags", SourceFlags, *_ANY_RELEASE)
old_and_new_options = bundle("flags", SourceFlags, *_ANY_RELEASE, *_OLD_RELEASE)


def default_save_file() -> Path:
    return Path(f"seatrial-saved-{datetime.now(UTC):%Y%m%dT%H%M%SZ}.jsonl")
