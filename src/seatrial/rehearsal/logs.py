"""Picks the lines of an operator's log that say why something failed, and keeps secrets out of them."""

import base64
import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from seatrial.model.document import Json, as_dict
from seatrial.model.paths import value_at
from seatrial.model.redaction import CredentialRedactor, SecretWordRedactor
from seatrial.model.text import shorten

_NAMES_SOUGHT = 50
_LONGEST_LINE = 400
# klog starts an error with E or F, and the date.
_IS_ERROR = re.compile(
    r"(?i:\b(?:error|fatal|panic|failed|forbidden|exception|cannot|unable|exited)\b)|^[EF]\d{4} "
).search
_IS_NETWORK_ERROR = re.compile(
    r"(?i)dial (?:tcp|udp)|no such host|network is unreachable|connection refused|no route to host|name resolution"
    r"|bad address|could not resolve|can't connect|UnknownHost|ENOTFOUND|ECONNREFUSED"
).search
_VARYING = re.compile(r"[0-9a-f-]{36}|\d+")
_NAME = re.compile(r"[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?")
_COLOR = re.compile(r"\x1b\[[0-9;]*m")


def relevant_lines(lines: Sequence[str], names: Sequence[str] = (), most: int = 4) -> list[str]:
    """Returns the last errors that have one of the names, or else the last such lines, errors or lines of any kind.

    Of lines that differ only in their numbers, the last one stands for all. A number in one of the names counts.
    """
    named = lines_naming(lines, names)
    chosen = list(filter(_IS_ERROR, named)) or named or list(filter(_IS_ERROR, lines)) or lines
    sought = set(names)
    distinct: dict[tuple[str, ...], str] = {}
    for line in reversed(chosen):
        if len(distinct) < most and line.strip():
            about = sorted(sought.intersection(_NAME.findall(line)))
            distinct.setdefault((_VARYING.sub("", line), *about), line)
    return list(reversed(distinct.values()))


def lines_naming(lines: Iterable[str], names: Sequence[str]) -> list[str]:
    sought = "|".join(map(re.escape, names[:_NAMES_SOUGHT]))
    return list(filter(re.compile(rf"\b(?:{sought})\b").search, lines)) if names else []


def errors_by_word(lines: Iterable[str]) -> dict[str, list[str]]:
    """Returns the lines that look like errors, under each word that could be an object's name."""
    found = defaultdict(list)
    for line in lines:
        if _IS_ERROR(line) or _IS_NETWORK_ERROR(line):
            for word in set(_NAME.findall(line)):
                found[word].append(line)
    return found


def without_lines_like(lines: Iterable[str], usual: Iterable[str]) -> list[str]:
    known = {_VARYING.sub("", line) for line in usual}
    return [line for line in lines if _VARYING.sub("", line) not in known]


def network_errors(lines: Iterable[str]) -> list[str]:
    return list(filter(_IS_NETWORK_ERROR, lines))


def printable(line: str) -> str:
    return shorten(_COLOR.sub("", line).strip(), _LONGEST_LINE)


class LogRedactor:
    """Masks each word of the user's Secrets, the values of the releases' own, and whatever looks like a credential."""

    def __init__(self, config: Sequence[Json], shipped: Sequence[Json], settings: Sequence[Any] = ()) -> None:
        """`config` is what the user lets the operators have, and `shipped` what the releases hold.

        `settings` is any other data in which a credential can be told by its name, such as a chart's values.
        """
        self._user_secrets = [data for data in config if data["kind"] == "Secret"]
        self._release_secrets = [data for data in shipped if data["kind"] == "Secret"]
        self._settings = [*settings, *(value_at(data, ("spec", "template", "spec", "containers")) for data in shipped)]

    def text(self, text: str) -> str:
        return printable(self._words.text(self._credentials.clean(text)))

    @cached_property
    def _words(self) -> SecretWordRedactor:
        return SecretWordRedactor(value for secret in self._user_secrets for value in _values_of(secret))

    @cached_property
    def _credentials(self) -> CredentialRedactor:
        secrets = (*self._user_secrets, *self._release_secrets)
        values = [value.decode(errors="replace") for secret in secrets for value in _values_of(secret)]
        return CredentialRedactor([{"secret": values}, self._settings])


def _values_of(secret: Json) -> Iterator[bytes]:
    """Yields each value, both plain and in base64."""
    for text in as_dict(secret.get("stringData")).values():
        yield str(text).encode()
        yield base64.b64encode(str(text).encode())
    for text in as_dict(secret.get("data")).values():
        yield str(text).encode()
        with contextlib.suppress(ValueError):
            yield base64.b64decode(str(text))
