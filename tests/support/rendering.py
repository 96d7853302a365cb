"""Shows all that Seatrial takes a repository to deploy, where a check renders only what a change can affect."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seatrial.gitops.comparison import Comparison
from seatrial.gitops.deletions import Deletions
from seatrial.gitops.desired_state import DesiredState
from seatrial.gitops.lookup import Repository
from seatrial.gitops.remotes import Remotes, repository_name
from seatrial.gitops.snapshot import committed, work_tree
from seatrial.model.progress import Progress
from seatrial.model.source import SourceOptions


def compared(url, **settings):
    """Renders the last commit and the work tree of the current folder, whose remote is `url`."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as workers:
        old = stack.enter_context(committed(Path.cwd(), "HEAD"))
        shared = Remotes(Path(scratch), stack, {}), frozenset([repository_name(url)]), SourceOptions(**settings)
        before = DesiredState(Repository(old, *shared), workers, Progress())
        after = DesiredState(Repository(work_tree(Path.cwd(), "HEAD", old), *shared), workers, Progress(), before)
        comparison = Comparison(before, after)
        comparison.render_cluster("")
        return comparison


def deployed(url, **settings):
    """Returns each node that a tool deploys from the work tree, by its name."""
    return {one.name: one for one in compared(url, **settings).after.nodes.values()}


def name_of(data):
    return data["kind"], data["metadata"]["name"]


def deleted(comparison):
    """Returns the kind and the name of each object that the tools delete."""
    found = set()
    for pair in (pair for pair in comparison.changed if pair.old):
        deletions = Deletions(comparison, pair.old.cluster)
        kept = {name_of(one.data) for one in pair.new.documents} if pair.new else set()
        gone = ((one.data, delivery) for one, delivery in pair.old.rendering.documents)
        found |= {name_of(data) for data, delivery in gone if deletions.deletes(pair, data, delivery)} - kept
    return found
