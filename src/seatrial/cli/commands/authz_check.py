import re
from pathlib import Path

import click

from seatrial.authz import ENGINES
from seatrial.cli.reporting import Reporting, copies_option, reporting_options

_PROGRAM = click.Path(path_type=Path)


def _version(_context: click.Context, _option: click.Parameter, given: str | None) -> str | None:
    if given is not None and not re.fullmatch(r"v?[0-9][\w.+-]*", given):
        raise click.BadParameter("write a version such as 1.9.0")
    return given


@click.command(epilog="A SOURCE is a folder, a file, a bundle's .tar.gz, or git:REF:PATH.")
@click.option("--engine", type=click.Choice(ENGINES), required=True)
@click.option("--baseline", metavar="SOURCE", required=True, help="The policy as it is.")
@click.option("--candidate", metavar="SOURCE", help="The policy as it will be. [default: the baseline's]")
@click.option(
    "--requests", "paths", metavar="PATH", multiple=True, help="More requests, in any form that `authz compare` takes."
)
@click.option("--no-tests", is_flag=True, help="Ask only --requests, and not the tests beside the policies.")
@click.option("--ignore", "ignored", metavar="PATTERN", multiple=True, help="Leave out these files or folders.")
@click.option("--engine-version", metavar="VERSION", callback=_version, help="For both. [default: the one on PATH]")
@click.option("--baseline-version", metavar="VERSION", callback=_version, help="The baseline's version of the engine.")
@click.option("--candidate-version", metavar="VERSION", callback=_version, help="The candidate's.")
@click.option("--baseline-program", type=_PROGRAM, metavar="FILE", help="The engine's binary, in place of a version.")
@click.option("--candidate-program", type=_PROGRAM, metavar="FILE", help="The candidate's.")
@click.option("--flag", "flags", metavar="FLAG", multiple=True, help="For both servers, as --flag=--v0-compatible.")
@click.option("--baseline-flag", "baseline_flags", metavar="FLAG", multiple=True, help="For the baseline's only.")
@click.option("--candidate-flag", "candidate_flags", metavar="FLAG", multiple=True, help="For the candidate's only.")
@reporting_options
@copies_option
def check(
    engine: str,
    baseline: str,
    candidate: str | None,
    paths: tuple[str, ...],
    no_tests: bool,
    ignored: tuple[str, ...],
    engine_version: str | None,
    baseline_version: str | None,
    candidate_version: str | None,
    baseline_program: Path | None,
    candidate_program: Path | None,
    flags: tuple[str, ...],
    baseline_flags: tuple[str, ...],
    candidate_flags: tuple[str, ...],
    reporting: Reporting,
    copies: list[tuple[str, Path]],
) -> int:
    """Say who gains or loses access by a change of a policy, or of its engine's version.

    Both engines run on this machine, and a policy can reach neither the network nor your files. The requests are the
    tests beside both policies, so deleting a test hides nothing.
    """
    from seatrial.authz.check import CheckOptions, Side, check_policies
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async
    from seatrial.model.source import SourceForm, parse_source

    if (baseline_version and baseline_program) or (candidate_version and candidate_program):
        raise click.UsageError("give a side's version or its program, not both")
    if no_tests and not paths:
        raise click.UsageError("--no-tests needs --requests")
    old = Side(parse_source(baseline), baseline_program, baseline_version or engine_version, flags + baseline_flags)
    source = old.source if candidate is None else parse_source(candidate)
    new = Side(source, candidate_program, candidate_version or engine_version, flags + candidate_flags)
    if candidate is None and old == new:
        raise click.UsageError("give --candidate, or another version, program or flag for one side")
    if old.source.form is SourceForm.GIT and new.source != old.source:
        reporting = reporting.of_base(old.source.version)
    with drawn_progress() as progress:
        report = run_async(check_policies(engine, old, new, CheckOptions(paths, not no_tests, ignored), progress))
    return reporting.finish(report, copies=copies)
