import os
from pathlib import Path

import click

from seatrial.cli.options import dns_label


@click.command()
@click.argument("report", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--number", required=True, type=click.IntRange(1), metavar="N", help="The pull request or merge request.")
@click.option(
    "--key",
    default="check",
    metavar="NAME",
    callback=dns_label,
    help="Each key has a comment of its own. [default: check]",
)
def comment(report: Path, number: int, key: str) -> int:
    """Keep one comment on a pull request up to date.

    REPORT is the file that `check --write markdown=REPORT` wrote. If it is missing, the comment says that the check
    could not run.

    Run it in GitHub Actions with GITHUB_TOKEN, or in GitLab CI with GITLAB_TOKEN.
    """
    from seatrial.model.reading import read_file
    from seatrial.output.posting import post, thread_of

    click.echo(post(thread_of(os.environ, number), read_file(report) if report.exists() else None, key))
    return 0
