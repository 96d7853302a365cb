"""Takes known secrets out of what another program printed."""

import base64
import contextlib
import re
from collections.abc import Iterable

from seatrial.model.document import Json, mapping
from seatrial.upgrade.operators.materials import Materials, values_of

_SHORTEST = 4
_SENSITIVE = r"[\w.-]*(?:password|passwd|secret|token|credential|api[_-]?key|private[_-]?key)[\w.-]*"
_IS_SENSITIVE = re.compile(_SENSITIVE, re.IGNORECASE).fullmatch
_LOOKS_SECRET = re.compile(
    r"""(bearer |basic |://[^/:@\s]{1,200}:|(?:password|passwd|token|api[_-]?key)["']?(?:=|: ?)["']?)[^\s"'@,]{4,}""",
    re.IGNORECASE,
)


class Scrubber:
    def __init__(self) -> None:
        self._values: set[str] = set()

    @classmethod
    def of(cls, *materials: Materials) -> "Scrubber":
        scrubber = cls()
        for one in materials:
            for secret in one.secrets:
                scrubber.add_secret(secret)
            scrubber.add_settings(values_of(one))
        return scrubber

    def add(self, values: Iterable[str]) -> None:
        lines = (line.strip() for value in values for line in value.splitlines())
        self._values |= {line for line in lines if len(line) >= _SHORTEST}

    def add_secret(self, secret: Json) -> None:
        plain = [str(value) for value in mapping(secret.get("stringData")).values()]
        for encoded in map(str, mapping(secret.get("data")).values()):
            with contextlib.suppress(ValueError):
                plain.append(base64.b64decode(encoded).decode())
        self.add([*plain, *(base64.b64encode(value.encode()).decode() for value in plain)])

    def add_settings(self, value: object, is_sensitive: bool = False) -> None:
        """Whatever lies under a key with a telling name."""
        if isinstance(value, dict):
            for key, item in value.items():
                self.add_settings(item, is_sensitive or bool(_IS_SENSITIVE(str(key))))
        elif isinstance(value, list):
            for item in value:
                self.add_settings(item, is_sensitive)
        elif is_sensitive and isinstance(value, str):
            self.add([value])

    def scrub(self, text: str) -> str:
        for value in sorted(self._values, key=len, reverse=True):
            text = text.replace(value, "[secret]")
        return _LOOKS_SECRET.sub(r"\1[secret]", text)
