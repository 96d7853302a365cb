"""The checks on one document that the YAML and JSON readers share."""

from typing import Any

from seatrial.model import limits

TOO_DEEP = f"nested deeper than the limit of {limits.NESTING} levels"
TOO_LONG = f"one document is larger than the limit of {limits.DOCUMENT_CHARACTERS // limits.MIB} MiB"


def is_deeper(value: Any, levels: int) -> bool:
    layer = [value]
    for _ in range(levels + 1):
        containers = [item for item in layer if isinstance(item, dict | list)]
        if not containers:
            return False
        layer = []
        for container in containers:
            layer.extend(container.values() if isinstance(container, dict) else container)
    return True
