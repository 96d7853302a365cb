"""Rewrites the objects of several CRDs until none can be left at an old version."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from seatrial.model.document import Json
from seatrial.storage.definitions import serving
from seatrial.storage.listing import estimate_count
from seatrial.upgrade.execution.digests import portable
from seatrial.upgrade.execution.run import Run
from seatrial.upgrade.objects.history import History
from seatrial.upgrade.objects.moving import Mover
from seatrial.upgrade.objects.passes import Passes, Transform
from seatrial.upgrade.objects.storing import Storer


async def rewrite_all(run: Run, work: Sequence[Passes], title: str) -> None:
    for passes in work:
        run.progress.stage(f"{title} {passes.transform.crd.name}", await estimate_count(passes.collection) or None)
        await passes.run()


async def seal_off(run: Run, work: Sequence[tuple[Passes, Storer | None]], since: float) -> None:
    """Rewrites what has changed once late writes have landed, and trims. `since` is when the storage version moved."""
    if any(storer and len(storer.crd.stored_versions) > 1 for _, storer in work):
        await run.settle(since)
    for passes, storer in work:
        run.progress.stage(f"Verifying {passes.transform.crd.name}")
        if storer:
            storer.carrier.settled = True
        await passes.run(are_few=passes.has_visited, is_last=True)
        if storer:
            await run.definitions.trim(storer.live.crd)


async def vacate(
    run: Run, key: str, wanted: Json, saved: Mapping[str, Json], transform: Callable[[Storer], Transform]
) -> None:
    """Stops serving the versions that `wanted` lacks, and then rewrites whatever was last written at one of them.

    Were they simply removed, the next write to such an object would wipe its managedFields.
    """
    live = await run.definitions.live(wanted["metadata"]["name"])
    leaving = live.versions.keys() - {one["name"] for one in wanted["spec"]["versions"]} - {live.storage_version}
    if not leaving:
        return
    narrowed = live.spec | serving(live, list(leaving), served=False)["spec"]
    await run.definitions.put(key, portable(live) | {"spec": narrowed}, saved)
    storer = await run.storer(await run.definitions.live(live.name), leaving)
    await run.passes(transform(storer)).run(storer.has_stale_entries, are_few=True, is_last=True)


async def relabel(run: Run, hop: int, names: Iterable[str]) -> None:
    """One managedFields entry that names a removed version breaks every server-side apply of its object."""
    for name in names:
        crd = await run.definitions.live(name)
        if crd.served_versions:
            storer = await run.storer(crd, leaving=())
            passes = run.passes(Mover(storer, History(run.vault, hop)))
            await passes.run(storer.has_stale_entries, are_few=True, is_last=True)
