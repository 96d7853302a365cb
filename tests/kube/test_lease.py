import asyncio

import pytest

from seatrial.kube.client import MERGE_PATCH
from seatrial.kube.lease import LEASES, Lease, LeaseHeldError, LeaseLostError


def lease(cluster, name, holder):
    return Lease(cluster.client, "default", name, holder, duration=600, deadline=300, interval=0.05)


async def rewrite(cluster, name, **spec):
    reply = await cluster.client.request(
        "PATCH", LEASES.path("default", name), {"spec": spec}, content_type=MERGE_PATCH
    )
    reply.require("edit the Lease")


def test_a_second_holder_is_refused_until_the_first_is_done(cluster):
    async def scenario():
        second = Lease(cluster.client, "default", "refused", "second")
        async with Lease(cluster.client, "default", "refused", "first", 600, 300, interval=60).held():
            with pytest.raises(LeaseHeldError, match="held by first"):
                async with second.held():
                    pass
        return await second.other_holder()

    assert cluster.run(scenario()) is None


def test_the_block_is_cancelled_when_another_takes_over_and_an_expired_lease_is_taken(cluster):
    async def scenario():
        with pytest.raises(LeaseLostError):
            async with lease(cluster, "lost", "first").held():
                await rewrite(cluster, "lost", holderIdentity="second", renewTime="2020-01-01T00:00:00.000000Z")
                await asyncio.sleep(200)
        async with lease(cluster, "lost", "third").held():
            return await lease(cluster, "lost", "first").other_holder()

    assert cluster.run(scenario()) == "third"
