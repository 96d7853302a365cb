"""The schema rules. A new one is a function under `@claims` in any module here."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator

from seatrial.model.rules.schema import UNCLASSIFIED_CHANGE
from seatrial.model.text import literal
from seatrial.schema.claims import Change, Effect, SchemaRule
from seatrial.schema.walk import NodeChange


def judge(node: NodeChange) -> Iterator[Change]:
    unclaimed = set(node.keywords)
    for rule in _rules():
        if rule.keywords & node.keywords if rule.keywords else node.is_added or node.is_removed:
            unclaimed -= rule.keywords
            yield from rule.judge(node)
    for keyword in sorted(unclaimed):
        message = f"{keyword} changes from {literal(node.old.get(keyword))} to {literal(node.new.get(keyword))}."
        yield Change(UNCLASSIFIED_CHANGE, message, Effect.NOTHING, keyword)


@functools.cache
def _rules() -> list[SchemaRule]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [member for module in modules for member in vars(module).values() if isinstance(member, SchemaRule)]
