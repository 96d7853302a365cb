"""CEL rules. A changed message is no change."""

from collections.abc import Hashable, Iterator

from seatrial.model.document import Json
from seatrial.model.findings import Severity
from seatrial.model.rules.schema import CEL_RULE_ADDED
from seatrial.model.text import shorten
from seatrial.schema import nodes
from seatrial.schema.cel_logic import holds_for_old_objects
from seatrial.schema.cel_reading import reads_old_self
from seatrial.schema.cel_syntax import CelSyntaxError, parse
from seatrial.schema.claims import Change, Effect, claims, loosened
from seatrial.schema.walk import NodeChange


@claims(nodes.VALIDATIONS)
def cel_rule_added(node: NodeChange) -> Iterator[Change]:
    before, after = _by_meaning(node.old), _by_meaning(node.new)
    added = [text for meaning, text in after.items() if meaning not in before and node.shared_types]
    for text in added:
        holds, quoted = holds_for_old_objects(text, node.old, node.new), shorten(" ".join(text.split()), 160)
        if not holds:
            message = f"{'Every update' if reads_old_self(text) else 'It'} must now pass the rule {quoted}"
            yield Change(CEL_RULE_ADDED, message, Effect.REFUSES, nodes.VALIDATIONS, detail=text)
        elif reads_old_self(text):
            message = f"Objects are safe as they are, but an edit must now pass the rule {quoted}"
            yield Change(CEL_RULE_ADDED, message, Effect.REFUSES, nodes.VALIDATIONS, (), text, Severity.WARNING)
    if before.keys() - after.keys() and not added:
        yield loosened("A CEL rule is gone.", nodes.VALIDATIONS)


def _by_meaning(node: Json) -> dict[Hashable, str]:
    """Spacing, quotes and brackets do not count."""
    rules: dict[Hashable, str] = {}
    for rule in nodes.cel_rules(node):
        try:
            parts = [(part.form, repr(part.value), len(part.parts)) for part in parse(rule["rule"]).everything()]
        except CelSyntaxError:
            parts = [rule["rule"]]
        rules[*parts, bool(rule.get("optionalOldSelf"))] = rule["rule"]
    return rules
