"""Keeps the content of Secrets out of what an engine says: its errors quote addresses, keys and policy."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

_WORD = re.compile(r"[^\W_]+")
_KEPT = {"effect", "allow", "deny", "conditional"}


class Scrubber:
    """Masks every word that occurs in any of the secret values, since only a part of one may be quoted."""

    def __init__(self, values: Iterable[bytes]) -> None:
        texts = [value.decode(errors="replace") for value in values]
        self._words = {word.lower() for text in texts for word in _WORD.findall(f"{text} {unquote(text)}")} - _KEPT

    def text(self, text: str) -> str:
        return _WORD.sub(lambda word: "*" if word[0].lower() in self._words else word[0], text)

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(key): self.value(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self.value(member) for member in value]
        if type(value) in (str, int, float) and (scrubbed := self.text(str(value))) != str(value):
            return scrubbed
        return value
