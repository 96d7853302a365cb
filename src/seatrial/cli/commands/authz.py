import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from seatrial.authz import ENGINES
from seatrial.cli.options import FILE, bundle, cluster_options, confirm, duration, has_terminal, output_option
from seatrial.cli.reporting import Reporting, copies_option, reporting_options
from seatrial.model.cluster_options import ClusterOptions

if TYPE_CHECKING:
    from seatrial.authz.engine import Endpoint

_TOKEN_VARIABLE, _CANDIDATE_TOKEN_VARIABLE = "SEATRIAL_AUTHZ_TOKEN", "SEATRIAL_AUTHZ_CANDIDATE_TOKEN"
_NEEDS_CONSENT = "Nothing was changed, since there is no terminal to ask on. To accept these differences, add --yes."
_PROGRAM = click.Path(path_type=Path)

_fleet_options = bundle(
    "cluster",
    ClusterOptions,
    click.option("--kubeconfig", metavar="FILE", help="The kubeconfig file to use."),
    click.option("--namespace", "-n", metavar="NAME", help="Look only at this namespace of each cluster."),
)


def _version(_context: click.Context, _option: click.Parameter, given: str | None) -> str | None:
    if given is not None and not re.fullmatch(r"v?[0-9][\w.+-]*", given):
        raise click.BadParameter("write a version such as 1.9.0")
    return given


@click.group()
def authz() -> None:
    """Compare the decisions of authorization services."""


@authz.command(epilog="A SOURCE is a folder, a file, a bundle's .tar.gz, or git:REF:PATH.")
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


@authz.command()
@click.option("--engine", type=click.Choice(ENGINES), required=True)
@click.option("--baseline", metavar="URL", required=True, help="The service as it is.")
@click.option("--candidate", metavar="URL", required=True, help="The service as it will be.")
@click.option(
    "--requests",
    "paths",
    metavar="PATH",
    required=True,
    multiple=True,
    help="JSON Lines, a decision log, the engine's tests, a folder of those, or - for stdin.",
)
@click.option(
    "--baseline-token-file",
    "--token-file",
    "token_file",
    type=FILE,
    help=f"The baseline's bearer token or preshared key. [default: ${_TOKEN_VARIABLE}]",
)
@click.option("--candidate-token-file", type=FILE, help=f"The candidate's. [default: ${_CANDIDATE_TOKEN_VARIABLE}]")
@click.option("--allow-cleartext-token", is_flag=True, help="Send a token to another host without TLS.")
@click.option("--cacert", type=FILE, help="The authority of the certificates. An address with no scheme then uses TLS.")
@click.option("--candidate-cacert", type=FILE, help="The candidate's, if it has another.")
@click.option("--timeout", type=duration, default="10s", help="For one call. [default: 10s]")
@click.option("--concurrency", type=click.IntRange(1, 1000), metavar="CALLS", help="At once. [default: 4 to 16]")
@click.option("--shared-datastore", is_flag=True, help="SpiceDB: both use one datastore, so read one snapshot of it.")
@reporting_options
def compare(
    engine: str,
    baseline: str,
    candidate: str,
    paths: tuple[str, ...],
    token_file: Path | None,
    candidate_token_file: Path | None,
    allow_cleartext_token: bool,
    cacert: Path | None,
    candidate_cacert: Path | None,
    timeout: float,
    concurrency: int | None,
    shared_datastore: bool,
    reporting: Reporting,
) -> int:
    """Ask two running services the same requests, and report who gains or loses access.

    An error is no match, and neither is a set of requests of which the baseline allows none.
    """
    from seatrial.authz import compare as comparing
    from seatrial.authz.engine import engine_named, read_all
    from seatrial.authz.http import address, sends_secret_in_clear
    from seatrial.authz.report import report
    from seatrial.authz.request_files import on_disk
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async

    if shared_datastore and engine != "spicedb":
        raise click.UsageError("--shared-datastore is for SpiceDB")
    if not timeout:
        raise click.UsageError("--timeout must be more than 0")
    module, files = engine_named(engine), on_disk(paths)
    before = _endpoint(baseline, token_file, _TOKEN_VARIABLE, cacert)
    after = _endpoint(candidate, candidate_token_file, _CANDIDATE_TOKEN_VARIABLE, candidate_cacert or cacert)
    before, after = replace(before, timeout=timeout), replace(after, timeout=timeout)
    if address(before).origin() == address(after).origin():
        after = replace(after, token=after.token or before.token)
    for side, endpoint in (("baseline", before), ("candidate", after)):
        if sends_secret_in_clear(endpoint) and not allow_cleartext_token:
            raise click.UsageError(
                f"the {side}'s token or password would reach {address(endpoint).host} in clear; "
                "start its address with https://, or add --allow-cleartext-token"
            )

    async def work() -> comparing.DecisionComparison:
        old: Any
        new: Any
        async with module.connect(before) as old, module.connect(after) as new:
            if shared_datastore:
                new.snapshot = old.snapshot
            with drawn_progress() as progress:
                progress.stage("Comparing", unit="requests")
                calls = concurrency or module.CONCURRENCY
                return await comparing.compare(module, old, new, read_all(module, files), calls, progress)

    found = run_async(work())
    is_one_service = str(address(before)).rstrip("/") == str(address(after)).rstrip("/")
    result = report(module, found, is_one_service)
    if before.token and not after.token and found.asked_count and not found.candidate_answers:
        result.remarks.append("The token went only to the baseline. Give the candidate's with --candidate-token-file.")
    return reporting.finish(result)


def _endpoint(url: str, token_file: Path | None, variable: str, cacert: Path | None) -> "Endpoint":
    from seatrial.authz.engine import Endpoint
    from seatrial.model.reading import read_file

    token = (read_file(token_file) if token_file else os.environ.get(variable, "")).strip()
    if not (token.isascii() and token.isprintable()) or (token_file and not token):
        raise click.UsageError(f"{token_file or variable} must hold a token, as one line of ASCII")
    if cacert and "://" not in url:
        url = f"https://{url}"
    return Endpoint(url, token or None, read_file(cacert) if cacert else None)


@authz.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--context", "contexts", metavar="NAME", multiple=True, help="Repeat it. [default: every context]")
@_fleet_options
@reporting_options
def fleet(names: tuple[str, ...], contexts: tuple[str, ...], cluster: ClusterOptions, reporting: Reporting) -> int:
    """Compare the version, configuration, policy and decisions of AuthorizationServices across clusters."""
    from seatrial.authz_operator import fleet as comparing
    from seatrial.cli.signals import run_async
    from seatrial.kube.kubeconfig import context_names

    chosen = list(dict.fromkeys(contexts or context_names(cluster)))
    if len(chosen) < 2:
        raise click.UsageError("a fleet needs two contexts or more; name each with --context")
    return reporting.finish(run_async(comparing.fleet(cluster, chosen, names)))


@authz.command()
@click.argument("name")
@click.option("--dry-run", is_flag=True, help="Show the differences and the digest to commit, and write nothing.")
@output_option("text", "json")
@click.option("--yes", "-y", is_flag=True, help="Accept the differences unasked. It is needed without a terminal.")
@cluster_options
def promote(name: str, dry_run: bool, output: str, yes: bool, cluster: ClusterOptions) -> int:
    """Show why a change is held, and accept those differences by setting spec.promote."""
    from seatrial.authz_operator import promotion
    from seatrial.cli.signals import run_async
    from seatrial.kube.client import Client
    from seatrial.kube.kubeconfig import resolve_target
    from seatrial.output.escaping import in_log, terminal
    from seatrial.output.json import dump

    async def work() -> int:
        async with Client(resolve_target(cluster)) as client:
            review = await promotion.review(client, name)
            for line in review.lines():
                click.echo(in_log(terminal(line)), err=output != "text")
            if review.digest and not (dry_run or yes or has_terminal()):
                review = replace(review, refusal=_NEEDS_CONSENT)
            if is_promoted := bool(review.digest) and not dry_run:
                confirm(f"Let the candidate serve in cluster {client.target.name}?", yes)
                await promotion.promote(client, review)
        if output == "json":
            click.echo(dump(review.to_json(is_promoted)), nl=False)
        done = "Set spec.promote. The operator compares once more, and switches if the differences are the same."
        click.echo(terminal(review.refusal or (done if is_promoted else "Commit it as spec.promote.")), err=True)
        return int(bool(review.refusal))

    return run_async(work())


@authz.command()
@click.argument("name")
@click.option("--dry-run", is_flag=True, help="Show the revision that it would go back to, and write nothing.")
@click.option("--timeout", type=duration, default="5m", help="For the old pods to serve again. [default: 5m]")
@output_option("text", "json")
@click.option("--yes", "-y", is_flag=True, help="Go back unasked. It is needed without a terminal.")
@cluster_options
def rollback(name: str, dry_run: bool, timeout: float, output: str, yes: bool, cluster: ClusterOptions) -> int:
    """Go back to the last good revision at once, with no comparison.

    The service stays there while its spec declares the revision that it left.
    """
    from seatrial.authz_operator import rollback_request
    from seatrial.cli.signals import run_async
    from seatrial.kube.client import Client
    from seatrial.kube.kubeconfig import resolve_target
    from seatrial.output.escaping import in_log, terminal
    from seatrial.output.json import dump

    async def work() -> int:
        async with Client(resolve_target(cluster)) as client:
            review = await rollback_request.review(client, name)
            for line in review.lines():
                click.echo(in_log(terminal(line)), err=output != "text")
            if not (review.refusal or dry_run or yes or has_terminal()):
                review = replace(
                    review, refusal="Nothing was changed, since there is no terminal to ask on. Add --yes."
                )
            if not (review.refusal or dry_run):
                confirm(f"Go back in cluster {client.target.name}, with no comparison?", yes)
                review = replace(review, refusal=await rollback_request.roll_back(client, review, timeout))
        is_done = not (review.refusal or dry_run)
        if output == "json":
            click.echo(dump(review.to_json(is_done)), nl=False)
        done = f"Rolled back. {rollback_request.STAYS}" if is_done else "Nothing was changed."
        click.echo(terminal(review.refusal or done), err=True)
        return int(bool(review.refusal))

    return run_async(work())
