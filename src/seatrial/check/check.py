"""`check`: what an upgrade does to the user's objects."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from seatrial.check.conversions import Conversions
from seatrial.check.docket import Docket
from seatrial.check.hits import with_hits
from seatrial.check.refused import refusal_findings
from seatrial.check.subjects import Grouping, Place, Subject
from seatrial.check.summary import NEVER_CHECKED, report_on, unrendered
from seatrial.model.findings import Coverage, Finding, Report, Severity
from seatrial.model.progress import Progress
from seatrial.model.release import Release, Scan
from seatrial.model.rules.crds import REMOVED, UPDATE_REFUSED
from seatrial.model.rules.objects import ALREADY_INVALID
from seatrial.model.rules.schema import CEL_COST_UNVERIFIED
from seatrial.sandbox.relay import Webhook, open_relay
from seatrial.sandbox.session import open_sandbox
from seatrial.sandbox.trial import Trial
from seatrial.schema.claims import Effect
from seatrial.schema.difference import Difference
from seatrial.schema.releases import compare_releases
from seatrial.sources.objects import Found, Role, read_objects
from seatrial.sources.spec import Source, SourceOptions

if TYPE_CHECKING:
    from seatrial.conversion.rules import Rules

# What `diff` has to guess at, the server is asked.
_GUESSES = frozenset({UPDATE_REFUSED.name, CEL_COST_UNVERIFIED.name})


@dataclass(frozen=True)
class CheckOptions:
    is_exhaustive: bool = False
    grouping: Grouping | None = None
    webhook: Webhook | None = None
    conversion: "Rules | None" = None


async def check(
    old: Release,
    new: Release,
    resources: Sequence[Source],
    reading: SourceOptions | None = None,
    options: CheckOptions | None = None,
    progress: Progress | None = None,
) -> Report:
    reading, options, progress = reading or SourceOptions(), options or CheckOptions(), progress or Progress()
    async with contextlib.AsyncExitStack() as stack:
        wanted = reading.kube_version or old.cluster_version or new.cluster_version
        sandbox = await stack.enter_async_context(open_sandbox(wanted, progress))
        progress.stage("Reading objects")
        differences = [one for one in compare_releases(old, new) if one.finding.rule not in _GUESSES]
        relay = await stack.enter_async_context(open_relay(sandbox, options.webhook)) if options.webhook else None
        of_crd: dict[str | None, list[Difference]] = defaultdict(list)
        for one in differences:
            of_crd[one.finding.crd].append(one)
        dockets = {
            name: Docket(
                Trial(sandbox, old.crds.get(name), new.crds.get(name), relay), new, of_crd[name], options.is_exhaustive
            )
            for name in old.crds | new.crds
        }
        conversions, scan, objects = Conversions(options.conversion, dockets), Scan(), 0
        async with contextlib.aclosing(_objects(old, new, resources, reading, scan)) as stream:
            async for found in stream:
                objects += found.role in (Role.MANIFEST, Role.LIVE)
                await conversions.add(found.document.data, Place.of(found, options.grouping), dockets[found.crd.name])
                progress.advance()
        await _run(list(dockets.values()), progress)
        await conversions.judge()
        coverage = _coverage(await sandbox.version(), objects, scan, bool(resources), options)
    about_objects = list(_object_findings([subject for docket in dockets.values() for subject in docket.subjects]))
    findings = [finding for _, finding in about_objects] + list(_crd_findings(dockets, differences, scan))
    findings += with_hits(differences, about_objects) if resources else (one.finding for one in differences)
    softened = (replace(one, severity=Severity.WARNING) if one.rule == REMOVED.name else one for one in findings)
    return report_on(old, new, softened, coverage)


async def _objects(
    old: Release, new: Release, resources: Sequence[Source], reading: SourceOptions, scan: Scan
) -> AsyncGenerator[Found, None]:
    # Charts choose an apiVersion by what the cluster serves, and it is today's objects that are to be judged.
    served = [
        f"{crd.group}/{v}{kind}"
        for crd in old.crds.values()
        for v in crd.served_versions
        for kind in ("", f"/{crd.kind}")
    ]
    reading = replace(reading, api_versions=tuple(dict.fromkeys(served)))
    if resources:
        async for found in read_objects(resources, [*old.crds.values(), *new.crds.values()], reading, scan):
            yield found


async def _run(dockets: list[Docket], progress: Progress) -> None:
    for docket in dockets:
        await docket.close()
    pending = sum(not subject.is_cleared for docket in dockets for subject in docket.subjects)
    progress.stage("Asking the sandbox, before and after the upgrade", 2 * pending or None, "answers")
    async with asyncio.TaskGroup() as group:
        for docket in dockets:
            group.create_task(docket.run(progress))


def _coverage(server: str, objects: int, scan: Scan, has_resources: bool, options: CheckOptions) -> Coverage:
    not_checked = [] if has_resources else ["your objects (name them with --resources)"]
    not_checked += ["how stored objects get to their converted form"] if options.conversion else []
    return Coverage({"objects": objects}, dict(scan.passed_over), not_checked + NEVER_CHECKED, {"kubernetes": server})


def _crd_findings(dockets: dict[str, Docket], differences: list[Difference], scan: Scan) -> Iterator[Finding]:
    affected = {one.finding.crd for one in differences if one.effect is not Effect.NOTHING}
    kinds = set()
    for name, docket in dockets.items():
        trial = docket.trial
        if trial.refusal and trial.new:
            yield from refusal_findings(trial.old, trial.new, trial.refusal)
        if trial.old and (trial.refusal or name in affected):
            kinds.add(trial.old.kind)
    yield from unrendered(scan, kinds)


def _object_findings(subjects: list[Subject]) -> Iterator[tuple[Hashable, Finding]]:
    """Each with its object's identity. A live object is seen up to three ways, and each fault counts once."""
    judged = [(place, subject.verdicts) for subject in subjects if subject.verdicts for place in subject.places]
    judged.sort(key=lambda pair: (pair[0].origin.start.line or 0, pair[0].origin.within, pair[0].role.value))
    invalid = {p.identity for p, verdicts in judged if p.role is Role.LIVE and verdicts[0].rule is ALREADY_INVALID}
    seen, ids = set(), Counter[str]()
    for place, verdicts in judged:
        is_further_sight = place.role in (Role.OWNER_VIEW, Role.LAST_APPLIED)
        if is_further_sight and (place.identity in invalid or verdicts[0].rule is ALREADY_INVALID):
            continue
        for verdict in verdicts:
            key = place.identity, verdict.rule.name, verdict.path, verdict.variant
            if key not in seen:
                seen.add(key)
                finding = place.finding(verdict)
                # One file can hold the same object twice, as when two overlays are piped in.
                repeats = ids[finding.id]
                ids[finding.id] += 1
                yield place.identity, replace(finding, variant=f"{finding.variant} {repeats}") if repeats else finding
