"""Gives the CRDs that a change changes as two releases, from which conversion rules can be drafted."""

from seatrial.gitops.change import RepositoryChange
from seatrial.model.release import Release


def crd_releases(change: RepositoryChange) -> tuple[Release, Release]:
    """Where clusters upgrade one CRD differently, the first upgrade counts."""
    pairs = list({pair.name: pair for pair in reversed(change.pairs)}.values())[::-1]
    old = {pair.name: pair.old for pair in pairs if pair.old}
    return Release("before", old), Release("after", {pair.name: pair.new for pair in pairs if pair.new})
