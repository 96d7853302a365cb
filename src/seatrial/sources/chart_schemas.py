"""Makes a chart's schemas for its values stand alone, so that Helm can apply them and fetches nothing.

Whatever rests on a schema that the chart does not hold is left out. The result never refuses a value that the whole
schema would take.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urldefrag, urljoin

from seatrial.model.document import Json
from seatrial.sources.chart_files import REFERENCES, SCHEMA, chart_files, inspect_chart, is_known_draft, refers_outside

# These say which subcharts are on, and what the values are.
_FILES_FOR_VALUES = ("Chart.yaml", "requirements.yaml", "values.yaml")
# The keys of these are names, and no keywords.
_NAMED = ("properties", "patternProperties", "dependentSchemas", "dependencies", "definitions", "$defs")
_ANYTHING = "seatrial-anything"
_MOST_SCHEMAS = 100
_UNREADABLE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)

_Pointer = tuple[str, ...]


def write_schema_chart(chart: Path, folder: Path) -> None:
    """Fills `folder` with a chart that has the same values and subcharts, the schemas that stand alone, and no more."""
    for name, content in _files_for_values(chart).items():
        if content is not None:
            # Helm would take a folder with the name of an archive for one.
            file = folder / str(name).replace(".tgz", "-tgz")
            with contextlib.suppress(OSError, ValueError):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)


def incomplete_schemas(chart: Path) -> list[str]:
    """Names those of which something is left out, and each archive that may hide one."""
    if not inspect_chart(chart).outside_refs:
        return []
    return [
        str(name) if name.parts else chart.name
        for name, content in _files_for_values(chart).items()
        if content is None or (name.name == SCHEMA and f"/{_ANYTHING}".encode() in content)
    ]


def _files_for_values(chart: Path) -> dict[PurePosixPath, bytes | None]:
    """What cannot be read has no content."""
    files = {name: one for name, one in chart_files(chart) if one is None or name.suffix in (".json", ".yaml")}
    shipped, found = _by_address(files), {}
    for name, content in files.items():
        is_at_a_top = len(name.parts) % 2 and set(name.parts[:-1:2]) <= {"charts"} and ".." not in name.parts
        if content is None or (is_at_a_top and name.name in _FILES_FOR_VALUES):
            found[name] = content
        elif is_at_a_top and name.name == SCHEMA:
            found[name] = _self_contained(content, shipped)
    return found


def _by_address(files: Mapping[PurePosixPath, bytes | None]) -> dict[str, bytes]:
    """A chart often ships the very files that it refers to. The `$id` of a schema gives their addresses."""
    found: dict[str, bytes] = {}
    documents = {name: content for name, content in files.items() if content and name.suffix == ".json"}
    for name in [name for name in documents if name.name == SCHEMA][:_MOST_SCHEMAS]:
        with contextlib.suppress(*_UNREADABLE):
            address = urldefrag(json.loads(documents[name])["$id"]).url
            beside = (other for other in documents if other.is_relative_to(name.parent))
            found = {urljoin(address, str(one.relative_to(name.parent))): documents[one] for one in beside} | found
            found[address] = documents[name]
    return {address: content for address, content in found.items() if "://" in address}


def _self_contained(schema: bytes, shipped: Mapping[str, bytes]) -> bytes | None:
    """Returns None if nothing can be kept."""
    if not refers_outside(schema):
        return schema
    try:
        root = json.loads(schema)
        _bundle(root, shipped)
        nodes = list(_schemas_in(root, (), ""))
        _drop_what_rests_on(_resolve_references(nodes), nodes)
        root["$defs"] = {**root.get("$defs", {}), _ANYTHING: {}}
        written = json.dumps(root).encode()
    except _UNREADABLE:
        return None
    return None if refers_outside(written) else written


def _bundle(root: Json, shipped: Mapping[str, bytes]) -> None:
    """Adds each shipped file that the schema leads to, unless it is written in another draft."""
    is_only_a_reference, pending = root.keys() == {"$ref"}, list(_schemas_in(root, (), ""))
    held = {base for _, base, _ in pending}
    while pending:
        _, base, node = pending.pop()
        address = urldefrag(urljoin(base, node["$ref"])).url if isinstance(node.get("$ref"), str) else base
        if address in held or address not in shipped:
            continue
        held.add(address)
        part = json.loads(shipped[address]) | {"$id": address}
        if is_only_a_reference and "$schema" in part:
            root.setdefault("$schema", part["$schema"])
        if "$schema" not in part or part["$schema"] == root.get("$schema"):
            root.setdefault("$defs", {})[f"seatrial-{len(held)}"] = part
            pending += _schemas_in(part, (), address)


def _schemas_in(node: Any, path: _Pointer, base: str) -> Iterator[tuple[_Pointer, str, Json]]:
    """Yields each schema with its place, and with the address that its references start from."""
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _schemas_in(item, (*path, str(index)), base)
    elif isinstance(node, dict):
        if isinstance(node.get("$id"), str):
            base = urldefrag(urljoin(base, node["$id"])).url
        yield path, base, node
        for key, member in node.items():
            if key in _NAMED and isinstance(member, dict):
                for name, schema in member.items():
                    yield from _schemas_in(schema, (*path, key, name), base)
            else:
                yield from _schemas_in(member, (*path, key), base)


def _resolve_references(nodes: list[tuple[_Pointer, str, Json]]) -> set[_Pointer]:
    """Makes each reference a pointer into this file. Returns the schemas that hold, or lead to, one that is lost."""
    # A bundle holds the schemas that it refers to, each under its address.
    bundled = {base: path for path, base, _ in reversed(nodes)}
    places = {path for path, _, _ in nodes}
    lost: list[_Pointer] = []
    users: dict[_Pointer, list[_Pointer]] = defaultdict(list)
    for path, base, node in nodes:
        if isinstance(node.get("$id"), str):
            del node["$id"]
        if isinstance(node.get("$schema"), str) and not is_known_draft(node["$schema"]):
            # Nothing says what the keywords of another dialect mean.
            node.clear()
            node["$ref"] = f"#/$defs/{_ANYTHING}"
        for key in (key for key in REFERENCES if isinstance(node.get(key), str)):
            written = node.pop(key)
            address, fragment = (base, written[1:]) if written.startswith("#") else urldefrag(urljoin(base, written))
            first, *steps = (step.replace("~1", "/").replace("~0", "~") for step in unquote(fragment).split("/"))
            target = (*bundled.get(address, ()), *steps)
            if key != "$ref" or first or address not in bundled or target not in places:
                lost.append(path)
                # A reference has to stay, since older drafts ignore all that stands beside one.
                target = "$defs", _ANYTHING
            users[target].append(path)
            escaped = (quote(step.replace("~", "~0").replace("/", "~1"), safe="$") for step in target)
            node.setdefault("$ref", "/".join(["#", *escaped]))
    weakened: set[_Pointer] = set()
    while lost:
        if (path := lost.pop()) not in weakened:
            weakened.add(path)
            lost += [path[:-1], *users[path]]
    return weakened


def _drop_what_rests_on(weakened: set[_Pointer], nodes: list[tuple[_Pointer, str, Json]]) -> None:
    """Under these keywords, a schema that takes more would refuse more."""
    for path, _, node in nodes:
        dropped = ["unevaluatedProperties", "unevaluatedItems"] if path in weakened else []
        for keyword, resting in (("not", ["not"]), ("if", ["if", "then", "else"]), ("contains", ["maxContains"])):
            if (*path, keyword) in weakened:
                dropped += resting
        if (*path, "oneOf") in weakened:
            node.setdefault("anyOf", node.pop("oneOf"))
        for keyword in dropped:
            node.pop(keyword, None)
