"""What Seatrial remembers on a CRD between runs, in one annotation."""

from dataclasses import dataclass, field, replace

import orjson

from seatrial.model.crd import Crd
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError

ANNOTATION = "seatrial.dev/storage"
FORMAT = 1


@dataclass(frozen=True)
class Notes:
    # By version, the managers that applied it before `migrate` relabelled their entries.
    appliers: dict[str, list[str]] = field(default_factory=dict)
    # Versions that `migrate` put back to reach objects stored at them, and will remove again.
    restored: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, crd: Crd) -> "Notes":
        try:
            data = orjson.loads(crd.annotations.get(ANNOTATION) or orjson.dumps({"format": FORMAT}))
            if data["format"] == FORMAT:
                appliers = {version: sorted(map(str, names)) for version, names in data.get("appliers", {}).items()}
                return cls(
                    {version: names for version, names in appliers.items() if version in crd.versions},
                    [version for version in data.get("restored", []) if version in crd.versions],
                )
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise SeatrialError(
            f"the annotation {ANNOTATION} of {crd.name} is damaged, or a newer Seatrial wrote it: upgrade, or remove it"
        )

    def with_applier(self, version: str, manager: str) -> "Notes":
        return replace(self, appliers=self.appliers | {version: sorted({*self.appliers.get(version, []), manager})})

    def without(self, version: str) -> "Notes":
        appliers = {other: names for other, names in self.appliers.items() if other != version}
        return Notes(appliers, [other for other in self.restored if other != version])

    def as_patch(self) -> Json:
        content = {key: value for key, value in (("appliers", self.appliers), ("restored", self.restored)) if value}
        text = orjson.dumps({"format": FORMAT} | content).decode() if content else None
        return {"metadata": {"annotations": {ANNOTATION: text}}}
