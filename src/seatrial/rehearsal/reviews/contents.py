"""Questions that several reviews ask of what a release ships."""

from collections.abc import Iterable
from typing import Any

from seatrial.installers.deletes import has_keep_policy
from seatrial.model.document import Document, Json, as_dict, group_and_kind, metadata_of
from seatrial.model.release import ManifestInstall
from seatrial.rehearsal.observer import ReleaseContents, ReleaseRun, RunContext

_TEST_HOOKS = {"test", "test-success", "test-failure"}


def shipped(contents: ReleaseContents) -> list[Document]:
    """Returns the manifests, and the hooks but for those that only `helm test` runs."""

    def is_test(hook: Document) -> bool:
        events = str(as_dict(metadata_of(hook.data).get("annotations")).get("helm.sh/hook"))
        return {event.strip() for event in events.split(",")} <= _TEST_HOOKS

    return [*contents.manifests, *(hook for hook in contents.hooks if not is_test(hook))]


def before_upgrade(run: RunContext) -> list[Document]:
    """Returns all that the cluster is known to hold before the upgrades. Of two with one name, the later counts."""
    return [*run.scenario.state.existing, *(one for release in run.releases for one in shipped(release.old))]


def after_upgrade(run: RunContext) -> list[Document]:
    """Returns all that the cluster is known to hold after the upgrades. Of two with one name, the later counts."""
    kept = [one for release in run.releases for one in release.old.manifests if _outlives(release, one.data)]
    return [*run.scenario.state.existing, *kept, *(one for release in run.releases for one in shipped(release.new))]


def _outlives(release: ReleaseRun, data: Json) -> bool:
    install = release.new.install or release.old.install
    if isinstance(install, ManifestInstall):
        return not (install.prunes and install.prunes(data))
    return has_keep_policy(data) or bool(install and release.new.install and not release.is_rendered)


def of_kind(documents: Iterable[Document], group: str, *kinds: str) -> list[Document]:
    wanted = {(group, kind) for kind in kinds}
    return [document for document in documents if group_and_kind(document.data) in wanted]


def mappings(value: Any) -> list[Json]:
    """Returns the mappings in a list. The server may have refused the manifest, so nothing has validated it."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def texts(value: Any) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list) else []
