"""The annotation in which an object carries what its present version cannot hold."""

import orjson

from seatrial.conversion.corrections import is_correction
from seatrial.model.document import Json, canonical, mapping, metadata_of
from seatrial.model.errors import SeatrialError

ANNOTATION = "seatrial.dev/round-trip"
FORMAT = 1
# The API server's limit on all the annotations of an object.
ANNOTATION_BYTES = 256 * 1024


class AnnotationError(SeatrialError):
    """Converting would lose what the annotation holds, or should hold."""


def take_saved(data: Json) -> dict[str, Json]:
    """Removes the annotation from `data`, and returns its entries by type. A damaged entry counts as deleted."""
    text = mapping(metadata_of(data).get("annotations")).pop(ANNOTATION, None)
    try:
        content = mapping(orjson.loads(text)) if text else {}
    except orjson.JSONDecodeError:
        return {}
    if isinstance(content.get("format"), int) and content["format"] > FORMAT:
        raise AnnotationError(f"its annotation {ANNOTATION} is from a later Seatrial; run that version")
    entries = mapping(content.get("saved")).items()
    return {name: entry for name, entry in entries if "fields" in mapping(entry) and is_correction(entry)}


def put_saved(data: Json, saved: dict[str, Json]) -> None:
    if not saved:
        return
    annotations = mapping(metadata_of(data).get("annotations"))
    annotations[ANNOTATION] = canonical({"format": FORMAT, "saved": saved}).decode()
    if sum(len(f"{key}{value}".encode()) for key, value in annotations.items()) > ANNOTATION_BYTES:
        raise AnnotationError(
            f"what {data['apiVersion']} cannot hold does not fit into the {ANNOTATION_BYTES // 1024} KiB that "
            "Kubernetes allows for annotations"
        )
    data["metadata"] = metadata_of(data) | {"annotations": annotations}
