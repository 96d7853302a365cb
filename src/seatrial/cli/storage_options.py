"""The flags and defaults that `storage`, `migrate` and `retire` share."""

from datetime import UTC, datetime
from pathlib import Path

import click

from seatrial.cli.options import bundle
from seatrial.storage.etcd_options import EtcdOptions

_FILE = click.Path(exists=True, dir_okay=False)


def check_etcd_flags(etcd: EtcdOptions) -> None:
    if etcd.endpoints is not None and not etcd.endpoints.strip():
        raise click.UsageError("--etcd-endpoints is empty; is a variable in the command not set?")
    if (etcd.cacert or etcd.cert or etcd.key) and not etcd.endpoints:
        raise click.UsageError("--cacert, --cert and --key are for etcd, and need --etcd-endpoints")
    if etcd.key and not etcd.cert:
        raise click.UsageError("--key needs --cert")


etcd_options = bundle(
    "etcd",
    EtcdOptions,
    click.option("--etcd-endpoints", "endpoints", metavar="URLS", help="Read etcd itself, for exact counts."),
    click.option("--cacert", type=_FILE, help="The authority of etcd's certificate."),
    click.option("--cert", type=_FILE, help="A client certificate for etcd."),
    click.option("--key", type=_FILE, help="Its key."),
    click.option(
        "--etcd-prefix", "prefix", metavar="PATH", default="/registry", help="The API server's. [default: /registry]"
    ),
)


def default_save_file() -> Path:
    return Path(f"seatrial-saved-{datetime.now(UTC):%Y%m%dT%H%M%SZ}.jsonl")
