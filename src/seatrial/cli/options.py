"""Flags that several commands share. Each decorator hands the command one value in place of its flags."""

import dataclasses
import functools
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


cluster_options = bundle(
    "cluster",
    ClusterOptions,
    click.option("--kubeconfig", metavar="FILE", help="The kubeconfig file to use."),
    click.option("--context", metavar="NAME", help="The kubeconfig context to use."),
    click.option("--namespace", "-n", metavar="NAME", help="Look only at this namespace of a cluster."),
    click.option("--as", "impersonate_user", metavar="USER", help="The user to impersonate."),
    click.option("--as-group", "impersonate_groups", metavar="GROUP", multiple=True, help="A group to impersonate."),
)
