"""Rules, as `seatrial explain` prints them."""

import textwrap

from seatrial.model.findings import REPORT_FORMAT, Rule
from seatrial.output.json import dump


def in_full(rule: Rule) -> str:
    paragraphs = [f"{rule.name} ({rule.severity})", rule.meaning, f"What to do: {rule.advice}"]
    return "\n\n".join(textwrap.fill(text, 100, break_on_hyphens=False) for text in paragraphs) + "\n"


def as_list(rules: list[Rule]) -> str:
    width = max(len(rule.name) for rule in rules)
    return "".join(
        f"{rule.name:{width}}  {rule.severity:7}  {rule.meaning.partition('. ')[0].rstrip('.')}\n" for rule in rules
    )


def as_json(rules: list[Rule]) -> str:
    entries = [{"rule": r.name, "severity": r.severity.value, "meaning": r.meaning, "fix": r.advice} for r in rules]
    return dump({"format": REPORT_FORMAT, "rules": entries})
