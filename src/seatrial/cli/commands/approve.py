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
    from seatrial.upgrade.formats.signatures import sign
    from seatrial.upgrade.reports import plan_report
    from seatrial.upgrade.reports.signing_report import SigningReport

    shown = SigningReport.of(plan, allowed_signers)
    read, digest = shown.plan, digest_of(shown.content)
    if output == "text" or (has_terminal() and not yes):
        answers = [Section(answer.question, list(answer.lines)) for answer in shown.answers()]
        whole = f"`seatrial report {plan} -o html` has every finding and every object."
        lines = (
            textwrap.fill(terminal(line), 120, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
            for line in [plan_report.title(read), "", *as_lines([*answers, plan_report.steps(read)]), whole]
        )
        click.echo(in_log("\n".join(lines)), err=output != "text")
    confirm(terminal(f"Sign {read.name}?"), yes)
    signature = sign(shown.content, plan, key)
    if output == "text":
        click.echo(terminal(f"Signed {digest} with {signature.key}: {signature.file}"))
    else:
        accepted = {"findings": read.findings, "exceptions": read.exceptions} | plan_report.summary_of(read)
        signed = {"format": 1, "signature": str(signature.file), "key": signature.key, "planDigest": digest}
        click.echo(dump(signed | accepted), nl=False)
    return 0
