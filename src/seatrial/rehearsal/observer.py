"""What a run of releases shows to those who review it, and when.

The run installs each old release, loads the objects, upgrades each release, and rolls each back in reverse order.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from seatrial.model.crd import Crd
from seatrial.model.document import Document, Json, ObjectRef
from seatrial.model.findings import Finding, Rule
from seatrial.model.ledger import Ledger
from seatrial.model.progress import Progress
from seatrial.model.release import Install
from seatrial.rehearsal.scenario import ReleaseChange, Scenario
from seatrial.sandbox.release import ReleaseSandbox


@dataclass
class ReleaseContents:
    """One side of a release, as the installer rendered it in the sandbox. It may hold Secrets."""

    # A chart is on disk here. There is none before a first install, after an uninstall, or for a live release.
    install: Install | None = None
    # Each is in the namespace that it has in the cluster. The CRDs that the installer manages are among them.
    manifests: list[Document] = field(default_factory=list, repr=False)
    hooks: list[Document] = field(default_factory=list, repr=False)
    # The objects are checked against these, which include a chart's crds/.
    crds: dict[str, Crd] = field(default_factory=dict, repr=False)
    # This is Helm's record, with the user's values under `config`.
    record: Json | None = field(default=None, repr=False)


@dataclass
class ReleaseRun:
    """The run fills this in as it goes. None means that a step has not been tried."""

    change: ReleaseChange
    namespace: str
    name: str
    old: ReleaseContents = field(default_factory=ReleaseContents)
    new: ReleaseContents = field(default_factory=ReleaseContents)
    # The new release could be rendered, so `new` is filled in even if the upgrade failed.
    is_rendered: bool = False
    upgrades: bool | None = None
    rolls_back: bool | None = None
    # This says why the upgrade was not tried, if the chart is not at fault.
    not_tried: Finding | None = None
    # The old release was copied from a cluster.
    is_live: bool = False
    # The upgrade deletes these. After a failure, they are what it deletes once it goes through.
    deleted: list[Document] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def finding(self, rule: Rule, message: str, fix: str = "", variant: str = "") -> Finding:
        """Returns a finding about the release as a whole."""
        install = self.new.install or self.old.install
        where: Json = {"location": install and install.location, "variant": f"{self} {variant}".strip()}
        return rule.finding(f"{self.name}: {message}", fix=fix, extra={"release": str(self)}, **where)


@dataclass(frozen=True)
class LoadedObject:
    # It is as the sandbox has it, with its namespace.
    ref: ObjectRef
    crd: str
    # It is as the user gave it, with its file and lines.
    document: Document


@dataclass
class RunContext:
    # It has every built-in API, and the CRDs as they are really written.
    sandbox: ReleaseSandbox
    scenario: Scenario
    ledger: Ledger
    progress: Progress
    releases: list[ReleaseRun]
    # These are the user's objects that the sandbox holds.
    objects: list[LoadedObject] = field(default_factory=list, repr=False)
    # A chart is told these when it is rendered without the sandbox. They are set once the old releases are in place.
    kube_version: str = ""
    api_versions: tuple[str, ...] = ()
    # These lines go under "Not checked". They are for what nothing speaks against, and fail no gate.
    not_checked: list[str] = field(default_factory=list)


class Observer:
    """Override the stages that you need. Each returns findings; what it cannot check, it leaves open in the ledger."""

    async def prepare(self, run: RunContext) -> Iterable[Finding]:
        """The sandbox is ready, and no release is installed yet."""
        return ()

    async def installed(self, run: RunContext, release: ReleaseRun) -> Iterable[Finding]:
        """The old release is in place. Before a first install, `release.old` is empty."""
        return ()

    async def loaded(self, run: RunContext) -> Iterable[Finding]:
        """Every old release is in place, and so are the objects."""
        return ()

    async def upgraded(self, run: RunContext, release: ReleaseRun) -> Iterable[Finding]:
        """The upgrade of this release was tried, and `release.upgrades` says how it ended."""
        return ()

    async def all_upgraded(self, run: RunContext) -> Iterable[Finding]:
        """Every upgrade was tried, and nothing is rolled back yet."""
        return ()

    async def rolled_back(self, run: RunContext, release: ReleaseRun) -> Iterable[Finding]:
        """The rollback of this release was tried, and `release.rolls_back` says how it ended."""
        return ()
