from pathlib import Path

import click

from seatrial.cli.options import FILE, output_option


@click.command()
@click.argument("path", metavar="PLAN|DIR", type=click.Path(path_type=Path))
@output_option("markdown", "json", "html")
@click.option("--allowed-signers", type=FILE, help="Verify against these keys. [default: the copy in the record]")
def report(path: Path, output: str, allowed_signers: Path | None) -> int:
    """Describe a change, for a change board and for auditors.

    Given a PLAN, it is what people read before they sign. Given the DIR of a record, it also says what happened, and
    exits 1 if the record is damaged or a signature is not valid.
    """
    from seatrial.output.json import dump
    from seatrial.output.pages import as_html, as_markdown
    from seatrial.upgrade.fleet.record import FleetRecord
    from seatrial.upgrade.fleet.report import FleetRecordReport, FleetSigningReport, signing_report
    from seatrial.upgrade.reports.record_report import RecordReport
    from seatrial.upgrade.reports.signing_report import SigningReport

    made: SigningReport | FleetSigningReport | RecordReport | FleetRecordReport
    if path.is_file():
        made = signing_report(path, allowed_signers)
    elif FleetRecord.is_in(path):
        made = FleetRecordReport(FleetRecord(path), allowed_signers)
    else:
        made = RecordReport.of(path, allowed_signers)
    text = dump(made.to_json()) if output == "json" else (as_html if output == "html" else as_markdown)(made.page())
    click.echo(text.encode(), nl=False)
    return int(isinstance(made, RecordReport | FleetRecordReport) and bool(made.faults))
