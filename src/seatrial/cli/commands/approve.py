import textwrap
from pathlib import Path

import click

from seatrial.cli.options import FILE, confirm, has_terminal, output_option, yes_option


@click.command()
@click.argument("plan", type=click.Path(path_type=Path))
@click.option("--key", required=True, type=FILE, help="An SSH private key, or the public half of one in ssh-agent.")
@click.option("--allowed-signers", type=FILE, help="Say who has signed already, by these keys.")
@yes_option
@output_option("text", "json")
def approve(plan: Path, key: Path, allowed_signers: Path | None, yes: bool, output: str) -> int:
    """Show what a plan asks you to accept, and sign it.

    The signature is written beside PLAN, and can be committed with it. Delete it to take the approval back.
    """
    from seatrial.model.document import digest_of
    from seatrial.output.escaping import in_log, terminal
    from seatrial.output.json import dump
    from seatrial.output.pages import Section, as_lines
    from seatrial.upgrade.fleet.report import signing_report
    from seatrial.upgrade.formats.signatures import sign

    shown = signing_report(plan, allowed_signers)
    content = shown.signers.content
    if output == "text" or (has_terminal() and not yes):
        answers = [Section(answer.question, list(answer.lines)) for answer in shown.answers()]
        whole = f"`seatrial report {plan} -o html` has every finding and every object."
        lines = (
            textwrap.fill(terminal(line), 120, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
            for line in [shown.title, "", *as_lines([*answers, *shown.overview()]), whole]
        )
        click.echo(in_log("\n".join(lines)), err=output != "text")
    # Making it reads every plan of a fleet, so one that was changed is not signed for.
    accepted = shown.to_json()
    confirm(terminal(f"Sign {shown.signers.plan.name}?"), yes)
    signature = sign(content, plan, key)
    if output == "text":
        click.echo(terminal(f"Signed {digest_of(content)} with {signature.key}: {signature.file}"))
    else:
        click.echo(dump(accepted | {"signature": str(signature.file), "key": signature.key}), nl=False)
    return 0
