"""Runs the releases that its input describes under small limits, prints the pods, and waits to be killed."""

import asyncio
import dataclasses
import json
import sys

from seatrial.kube.waiting import wait_until
from seatrial.model.limits import MIB
from seatrial.pods.node import open_node
from seatrial.pods.status import Limits
from seatrial.sandbox.release import open_release_sandbox
from tests.support.pods import apply_all, namespace_with_account

LIMITS = Limits(memory_bytes=96 * MIB, processes=40, disk_bytes=16 * MIB, output_bytes=MIB, sent_bytes=MIB)


async def run(node, client, name, manifests):
    """Waits until each pod has ended, or has printed `done`."""
    await apply_all(client, [*namespace_with_account(name), *manifests])
    await node.start(manifests, name, name)

    async def have_ended():
        return all(pod.cannot_run or "done" in pod.containers[-1].log for pod in node.pods())

    try:
        await wait_until(have_ended, name, 90)
    finally:
        print(node.pods(), file=sys.stderr)


async def main():
    releases = json.loads(sys.stdin.readline())
    async with open_release_sandbox() as sandbox:
        client = await sandbox.plane.client()
        async with open_node(sandbox, limits=Limits(seconds=0.5)) as node:
            await run(node, client, "slow", releases.pop("slow"))
            pods = node.pods()
        async with open_node(sandbox, limits=LIMITS) as node:
            for name, manifests in releases.items():
                await run(node, client, name, manifests)
            print(json.dumps({pod.workload.name: dataclasses.asdict(pod) for pod in pods + node.pods()}), flush=True)
            await asyncio.sleep(300)


if __name__ == "__main__":
    asyncio.run(main())
