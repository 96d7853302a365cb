"""Rewrites addresses for mirrors, removes their credentials before they are printed, and knows this machine's."""

import ipaddress
import re
from collections.abc import Mapping


def mirrored(address: str, mirrors: Mapping[str, str]) -> str:
    """Replaces the longest prefix that has a mirror. `address` is that of a chart, a file, a repository or an image.

    A prefix ends where a part of the address ends, so `ghcr.io/acme` does not match `ghcr.io/acme-labs`.
    """
    for prefix in sorted(mirrors, key=lambda prefix: len(prefix.rstrip("/")), reverse=True):
        start = prefix.rstrip("/")
        if not address.startswith(start):
            continue
        rest = address.removeprefix(start)
        # After a bare host, a colon or an @ would name another server. After a path, they start a tag or a digest.
        has_path = "/" in start.rpartition("://")[2]
        if rest[:1] in ("", "/") or (has_path and (rest[0] in ":@?" or rest == ".git")):
            return mirrors[prefix].rstrip("/") + rest
    return address


def without_credentials(text: str) -> str:
    """Drops the user, the password and the query, which may hold a token, from each URL in `text`."""
    return re.sub(r"(://[^\s?\"]*)(\?[^\s\"]*)?", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def redact_url(source: str) -> str:
    """Drops the credentials from a text that is one URL, whose query can then hold spaces too."""
    return without_credentials(source.partition("?")[0]) if "://" in source else source


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
