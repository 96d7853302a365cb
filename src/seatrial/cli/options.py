"""Flags that several commands share. Each decorator hands the command one value in place of its flags."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import click

from seatrial.model.cluster_options import ClusterOptions

Command = Callable[..., Any]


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
