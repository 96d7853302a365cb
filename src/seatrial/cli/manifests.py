"""Prints objects for `kubectl apply`."""

import click

from seatrial.conversion import yaml_text
from seatrial.model.document import Json
from seatrial.output.json import dump


def print_manifests(objects: list[Json], output: str) -> None:
    as_list = {"apiVersion": "v1", "kind": "List", "items": objects}
    click.echo(dump(as_list) if output == "json" else "---\n".join(map(yaml_text.document, objects)), nl=False)
