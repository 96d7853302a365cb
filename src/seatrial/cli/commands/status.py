from pathlib import Path

import click

from seatrial.cli.options import output_option


@click.command()
@click.argument("record", metavar="DIR", type=click.Path(path_type=Path))
@output_option("text", "json")
def status(record: Path, output: str) -> int:
    """Say where a run stands, and give the command that comes next.

    It reads only the record, so it works while the run goes on, and after a kill. It exits 1 if the run has stopped
    halfway, or if the record is damaged.
    """
    from seatrial.cli.fleet import print_status
    from seatrial.model.stopped import UpgradeStoppedError, stop_on
    from seatrial.output.escaping import terminal
    from seatrial.output.json import dump
    from seatrial.upgrade.fleet.record import FleetRecord
    from seatrial.upgrade.formats.record import Record, RunStatus, is_locked
    from seatrial.upgrade.reports.run_status import RunState

    try:
        if FleetRecord.is_in(record):
            return print_status(record, output)
        was_running = is_locked(record)
        state = RunState(Record(record), was_running or is_locked(record))
        # The files of a run that goes on are not all read at the same moment.
        stop_on([] if state.is_running else state.record.damage())
    except UpgradeStoppedError as error:
        click.echo(terminal(f"The record is damaged: {error} {error.findings[0].fix}"), err=True)
        return 1
    click.echo(dump(state.to_json()).rstrip() if output == "json" else "\n".join(map(terminal, state.lines())))
    return int(not state.is_running and state.record.status not in (RunStatus.APPLIED, RunStatus.ROLLED_BACK))
