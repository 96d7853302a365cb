"""`plan` for a fleet: proves the upgrade on each cluster's own objects, and lists the plans for one signature."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from seatrial.kube.client import Client
from seatrial.kube.concurrency import for_each
from seatrial.kube.kubeconfig import resolve_target
from seatrial.kube.target import Target
from seatrial.model.document import digest_of
from seatrial.model.durable import write_atomically
from seatrial.model.findings import Gate, Report
from seatrial.model.progress import Progress
from seatrial.model.rules.fleet import CLUSTER_REPEATED
from seatrial.model.text import join_names
from seatrial.programs.scratch import private_folder
from seatrial.upgrade.execution.crds import spec_digest
from seatrial.upgrade.fleet.clusters import ClusterProgress, FleetFindings, failure_as_finding
from seatrial.upgrade.formats.fleet_plan import Difference, FleetCluster, FleetFile, FleetPlan
from seatrial.upgrade.formats.plan import Plan, decode_plan
from seatrial.upgrade.formats.upgrade_file import UpgradeFile
from seatrial.upgrade.planner import PlanOptions, make_plan
from seatrial.upgrade.planning.inputs import identify_cluster
from seatrial.upgrade.planning.shared_runs import SharedReleaseRuns


@dataclass
class FleetPlanner:
    request: UpgradeFile
    options: PlanOptions
    parallel: int
    progress: Progress
    _findings: FleetFindings = field(default_factory=FleetFindings)
    _runs: SharedReleaseRuns = field(default_factory=SharedReleaseRuns)
    _signers: set[str] = field(default_factory=set)
    # By context, these are the facts in which clusters may differ.
    _facts: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def _contexts(self) -> list[str]:
        return [context for stage in self.request.spec.clusters for context in stage]

    async def run(self) -> tuple[Report, FleetFile | None]:
        """Writes the plans only if every cluster has one."""
        await self._identify()
        fleet = None
        if not self._findings.report().fails(Gate.ERROR):
            # Rehearsals in a spare cluster would all use the same one.
            rehearsal = self.request.spec.rehearsal
            parallel = 1 if rehearsal and rehearsal.context else self.parallel
            with private_folder() as drafts:
                self.progress.stage("Planning", len(self._contexts), "clusters")
                await for_each(self._contexts, lambda context: self._plan(context, drafts), parallel)
                if len(self._facts) == len(self._contexts):
                    fleet = self._write(drafts)
        return self._findings.report(), fleet

    async def _identify(self) -> None:
        """This takes a moment, and planning does not. So a wrong list is refused first."""
        targets = [resolve_target(replace(self.options.cluster, context=one)) for one in self._contexts]
        contexts: dict[str, list[str]] = defaultdict(list)

        async def identify(target: Target) -> None:
            with failure_as_finding(target.name, self._findings):
                async with Client(target) as client:
                    contexts[(await identify_cluster(client)).uid].append(target.name)

        await for_each(targets, identify)
        for same in (sorted(own) for own in contexts.values() if len(own) > 1):
            message = f"The contexts {join_names(same)} lead to the same cluster."
            self._findings.add(None, [CLUSTER_REPEATED.finding(message, variant=same[0])])

    def _file_of(self, context: str) -> str:
        """The number keeps two contexts apart that differ only in characters which a file's name should not have."""
        folder, name = (
            re.sub(r"[^A-Za-z0-9_-]+", "-", one)[-60:].strip("-") for one in (self.options.out.stem, context)
        )
        return f"{folder or 'plan'}.clusters/{self._contexts.index(context) + 1}-{name}.json"

    async def _plan(self, context: str, drafts: Path) -> None:
        file, cluster = self._file_of(context), replace(self.options.cluster, context=context)
        options = replace(
            self.options, cluster=cluster, out=self.options.out.parent / file, rehearse_releases=self._runs.rehearse
        )
        with failure_as_finding(context, self._findings):
            result = await make_plan(self.request, options, ClusterProgress(self.progress, context))
            self._findings.add_report(context, result.report(options.settings))
            if result.plan and result.is_whole:
                (drafts / Path(file).name).write_bytes(result.encode())
                self._signers.update(result.plan.signers)
                self._facts[context] = _facts_of(result.plan)
        self.progress.advance()

    def _write(self, drafts: Path) -> FleetFile:
        out, spec, signers = self.options.out, self.request.spec, sorted(self._signers)
        parts = {}
        for context in self._contexts:
            file = self._file_of(context)
            draft = decode_plan((drafts / Path(file).name).read_bytes(), file)
            # No cluster is changed before the owners in all of them have signed.
            content = draft.model_copy(update={"signers": signers}).encode()
            (out.parent / file).parent.mkdir(exist_ok=True)
            write_atomically(out.parent / file, content, 0o644)
            parts[context] = FleetCluster(context=context, plan=file, digest=digest_of(content))
        plan = FleetPlan(
            written_by=version("seatrial"),
            name=self.request.name,
            created=datetime.now(UTC).replace(microsecond=0),
            signers=signers,
            approvals=spec.approvals,
            stages=[[parts[context] for context in stage] for stage in spec.clusters],
            differences=_differences({context: self._facts[context] for context in self._contexts}),
        )
        fleet = FleetFile(out, plan.encode(), plan)
        write_atomically(out, fleet.content, 0o644)
        return fleet


def _facts_of(plan: Plan) -> dict[str, str]:
    first = plan.hops[0]
    facts = {
        "Kubernetes": ".".join(plan.cluster.kubernetes.split(".")[:2]),
        "The installed release": first.from_version or "not known",
        "The order": ", ".join(hop.order for hop in plan.hops),
        "The operator is installed by": first.operator.by if first.operator else "nobody",
        "The owners": ", ".join(share.owner for share in plan.shares),
    }
    for route in (one for one in first.routes if one.old):
        crd = plan.crd(route.old)
        schema = spec_digest(crd).partition(":")[2][:8]
        facts[f"The CRD {route.crd}"] = f"stores {crd.storage_version}, with the schema {schema}"
    return facts


def _differences(facts: dict[str, dict[str, str]]) -> list[Difference]:
    found = []
    for subject in dict.fromkeys(name for own in facts.values() for name in own):
        contexts = defaultdict(list)
        for context, own in facts.items():
            contexts[own.get(subject, "absent")].append(context)
        if len(contexts) > 1:
            found.append(Difference(subject=subject, values=contexts))
    return found
