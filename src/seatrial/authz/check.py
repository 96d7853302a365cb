"""`authz check`: starts an engine for each of two policies, and compares their decisions."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from seatrial.authz import compare, coverage
from seatrial.authz.decisions import DecisionRequest, RequestEntry
from seatrial.authz.engine import engine_named
from seatrial.authz.launch import EngineLaunch, StartedEngines, find_program, local_engine
from seatrial.authz.policy_source import read_policy
from seatrial.authz.report import report
from seatrial.authz.request_files import on_disk
from seatrial.authz.unread import unread_in_git
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import CheckCount, Report
from seatrial.model.progress import Progress
from seatrial.model.source import ManifestSource, SourceForm
from seatrial.programs.group import ProcessGroup
from seatrial.programs.scratch import private_folder
from seatrial.programs.untrusted import can_confine

_NO_REQUESTS = "Put the engine's tests or a .jsonl file beside the policy, or give --requests."


@dataclass(frozen=True)
class Side:
    source: ManifestSource
    # With neither a program nor a version, the engine is the one on PATH.
    program: Path | None = None
    version: str | None = None
    flags: Sequence[str] = ()


@dataclass(frozen=True)
class CheckOptions:
    request_paths: Sequence[str] = ()
    uses_tests: bool = True
    ignored: Sequence[str] = ()


async def check_policies(
    name: str, baseline: Side, candidate: Side, options: CheckOptions, progress: Progress
) -> Report:
    if not can_confine():
        raise SeatrialError(
            "a policy can be kept from the network and from your files only on Linux with Landlock; run this there, "
            "or start both engines yourself and use `seatrial authz compare`"
        )
    local, sides = local_engine(name), (baseline, candidate)
    paths = [Path(side.source.target) for side in sides if side.source.form is SourceForm.PATH]
    requests = on_disk(options.request_paths, [path for path in paths if path.is_dir()])
    sources = [read_policy(side.source, local.is_input, options.ignored) for side in sides]
    for source in sources:
        if not any(map(local.is_input, source.files)):
            raise SeatrialError(f"{source.name} holds no policy for {name}")
    programs = [await find_program(local, side.program, side.version, progress) for side in sides]
    with private_folder() as folder, ProcessGroup() as group:
        old, new = (
            EngineLaunch(source, program, side.flags, options.uses_tests, folder / place, group)
            for place, side, source, program in zip("ab", sides, sources, programs, strict=True)
        )
        progress.stage(f"Starting {local.PROGRAM}")
        async with local.start(old, new, requests) as started:
            result = await _compare(name, started, progress)
        versions = await asyncio.gather(*(launch.version(local.VERSION_ARGUMENTS) for launch in (old, new)))
    result.title = f"{_change(old.source.name, new.source.name)}, on {name} {_change(*versions)}".strip()
    for key, source, version in zip(("baseline", "candidate"), sources, versions, strict=True):
        result.extra[key] = {"source": source.name, "version": version}
    result.findings += unread_in_git(*sources)
    result.coverage.not_checked += started.not_checked
    return result


async def _compare(name: str, started: StartedEngines, progress: Progress) -> Report:
    engine, kept = engine_named(name), dict[tuple[bytes, str], DecisionRequest]()

    def keeping(entries: Iterable[RequestEntry]) -> Iterator[RequestEntry]:
        """A pipe cannot be read again for the traces."""
        for entry in entries:
            if isinstance(entry, DecisionRequest) and len(kept) <= coverage.MOST_TRACED:
                kept[entry.key, entry.file] = entry
            yield entry

    progress.stage("Comparing", unit="requests")
    services = started.baseline.service, started.candidate.service
    found = await compare.compare(engine, *services, keeping(started.entries), engine.CONCURRENCY, progress)
    progress.stage("Tracing the changed rules")
    reach = await coverage.unreached_rules(name, started.baseline, started.candidate, kept.values())
    result = report(engine, found)
    if not found.asked_count:
        result.findings = [replace(finding, fix=_NO_REQUESTS) for finding in result.findings]
    # A test that fails because its decision changed is reported once, as that change.
    changed = {finding.location for finding in result.findings}
    result.findings = started.review(result.findings)
    result.findings += [finding for finding in started.findings if finding.location not in changed]
    result.findings += reach.findings()
    if started.unreached_data:
        differing = {difference.request.key for difference in found.intended + found.differences}
        result.findings += await started.unreached_data(sorted(kept.values(), key=lambda one: one.key not in differing))
    if reach.changed:
        result.coverage.judged["changedRules"] = reach.changed
        result.coverage.checks["changedRules"] = CheckCount(reach.changed - len(reach.unreached), len(reach.unreached))
    return result


def _change(old: str, new: str) -> str:
    return old if old == new else f"{old or 'unknown'} → {new or 'unknown'}"
