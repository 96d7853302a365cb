import contextlib
import signal
from pathlib import Path
from typing import TYPE_CHECKING

import click

from seatrial.cli.options import FILE, SOURCE_HELP, SourceFlags, dns_label, host_and_port, release_options
from seatrial.cli.reporting import print_manifests

if TYPE_CHECKING:
    from seatrial.model.progress import Progress
    from seatrial.webhook.server import WebhookServer


@click.command(epilog=SOURCE_HELP, context_settings={"show_default": True})
@click.argument("rules_file", metavar="RULES", type=click.Path(path_type=Path))
@click.option("--crds", metavar="SOURCE", help="Required: the CRDs with all their versions, so that no field is lost.")
@click.option("--tls-cert", type=FILE, help="The certificate, in PEM. It is read again when it changes.")
@click.option("--tls-key", type=FILE, help="Its key.")
@click.option(
    "--listen", default="127.0.0.1:9443", metavar="HOST:PORT", callback=host_and_port, help="Port 0 picks one."
)
@click.option("--max-body", default=64, type=click.IntRange(1), metavar="MIB", help="The largest request.")
@click.option(
    "--shutdown-delay", default=0.0, type=click.FloatRange(0), metavar="SECONDS", help="Serve on after a SIGTERM."
)
@click.option(
    "--print",
    "printed",
    type=click.Choice(["manifests", "crd"]),
    help="Do not serve. Print the Deployment, Service and the rest, or the CRDs' conversion stanza.",
)
@click.option("--image", metavar="IMAGE", help="For --print: an image with seatrial on its PATH.")
@click.option("--name", default="seatrial-webhook", callback=dns_label, help="For --print: the objects' name.")
@click.option("--namespace", "-n", default="default", callback=dns_label, help="For --print: their namespace.")
@click.option("--ca-bundle", type=FILE, help="For --print: the issuer of your own certificate; no cert-manager.")
@release_options
def webhook(
    rules_file: Path,
    crds: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    listen: tuple[str, int],
    max_body: int,
    shutdown_delay: float,
    printed: str | None,
    image: str | None,
    name: str,
    namespace: str,
    ca_bundle: Path | None,
    flags: SourceFlags,
) -> None:
    """Serve conversion rules as a Kubernetes conversion webhook, in both directions."""
    import asyncio

    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.reporting import load_settings
    from seatrial.cli.signals import run_async
    from seatrial.conversion.round_trip import RoundTrip
    from seatrial.conversion.rules import parse_rules
    from seatrial.model.cluster_options import ClusterOptions
    from seatrial.model.reading import read_file
    from seatrial.sources.release import load_release
    from seatrial.webhook import coverage, manifests
    from seatrial.webhook.server import WebhookOptions, WebhookServer

    if not crds:
        raise click.UsageError(
            "give the CRDs with --crds, such as --crds crds.yaml; without their schemas, a field "
            "that only one version has would be lost"
        )
    if printed == "manifests" and not image:
        raise click.UsageError("--print manifests needs --image")
    rules_text = read_file(rules_file)
    rules = parse_rules(rules_text, str(rules_file))
    reading, settings = flags.options(ClusterOptions()), load_settings()
    release = run_async(load_release(flags.source(crds), settings.reading(reading) if settings else reading))
    served = coverage.served_crds(rules, list(release.crds.values()))
    with drawn_progress() as log:
        for warning in dict.fromkeys(coverage.warnings(rules, served)):
            log.note(warning)
        if printed:
            where = manifests.WebhookInstallation(
                name, namespace, manifests.read_ca_bundle(ca_bundle) if ca_bundle else None
            )
            if printed == "crd":
                objects = manifests.crd_stanzas(where, served)
            else:
                objects = manifests.workload(where, str(image), rules_text, served, max_body)
            print_manifests(objects, "yaml")
        elif tls_cert and tls_key:
            server = WebhookServer(RoundTrip(rules, served), WebhookOptions(tls_cert, tls_key, *listen, max_body), log)
            asyncio.run(_serve(server, shutdown_delay, log))
        else:
            raise click.UsageError("serving needs --tls-cert and --tls-key, since the API server speaks only HTTPS")


async def _serve(server: "WebhookServer", shutdown_delay: float, log: "Progress") -> None:
    """For a server a signal is the normal end, so it exits 0."""
    import asyncio

    ending = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, ending.set)
    async with server.running():
        log.note(f"Serving {server.url}")
        await ending.wait()
        server.drain()
        log.note("Shutting down.")
        ending.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ending.wait(), shutdown_delay)
