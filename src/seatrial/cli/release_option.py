"""`--release`, which `check` and `plan` share."""

import click

from seatrial.model.errors import SeatrialError


def _parse(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[str, str] | None:
    from seatrial.model.source import parse_release

    try:
        return None if text is None else parse_release(text)
    except SeatrialError as error:
        raise click.BadParameter(str(error)) from None


release_name_option = click.option(
    "--release", metavar="NAMESPACE/NAME", callback=_parse, help="The Helm release, where it cannot be found or is new."
)
