"""Flags that several commands share. A bundle hands the command one value in place of its flags."""

import dataclasses
import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from seatrial.kube.durations import parse_duration
from seatrial.model.cluster_options import ClusterOptions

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
    """For a role, which is made without a cluster to look a short name up in."""
    core = ("secrets", "configmaps", "serviceaccounts", "services", "persistentvolumes", "persistentvolumeclaims")
    for name in names:
        if name not in core and not re.fullmatch(r"(\*|[a-z0-9-]+)\.(\*|[a-z0-9][a-z0-9.-]*)", name):
            raise click.BadParameter(f"write {name!r} in full, as widgets.example.com, deployments.apps or secrets")
    return names


cluster_options = bundle(
    "cluster",
    ClusterOptions,
    click.option("--kubeconfig", metavar="FILE", help="The kubeconfig file to use."),
    click.option("--context", metavar="NAME", help="The kubeconfig context to use."),
    click.option("--namespace", "-n", metavar="NAME", help="Look only at this namespace of a cluster."),
    click.option("--as", "impersonate_user", metavar="USER", help="The user to impersonate."),
    click.option("--as-group", "impersonate_groups", metavar="GROUP", multiple=True, help="A group to impersonate."),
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
concurrency_option = click.option(
    "--concurrency", type=click.IntRange(1, 100), metavar="N", default=32, help="At most N at once. [default: 32]"
)
