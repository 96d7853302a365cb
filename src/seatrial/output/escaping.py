"""Keeps users' text as text in each format."""

import re

# These are controls, line separators, direction overrides, and what XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKDOWN_ACTIVE = re.compile(r"[\\`*_\[\]<>&|~$#!]|^[-+=]")
# GitHub turns these into mentions, links and emoji even after a backslash; a zero-width space stops that.
_MARKDOWN_AUTOMATIC = re.compile(r"@(?=\w)|:(?=//|(?!\d\d:)\w+:)|(?<=www)\.")
_RUNNER_COMMAND = re.compile(r"^[^\S\n]*::|##(?:vso)?\[", re.MULTILINE)


def terminal(text: str) -> str:
    """Returns one line, with nothing that a terminal would act on."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def in_log(page: str) -> str:
    """CI runners obey `::name::` at the start of a line, and `##[name]` or `##vso[name]` anywhere in it."""
    return _RUNNER_COMMAND.sub(lambda match: match[0][:-1] + f"\\u{ord(match[0][-1]):04x}", page)


def markdown(text: str) -> str:
    escaped = _MARKDOWN_AUTOMATIC.sub(r"\g<0>&#8203;", _MARKDOWN_ACTIVE.sub(r"\\\g<0>", terminal(text)))
    # GitLab runs a line of a note that starts with a slash, such as /merge.
    return f"\\{escaped}" if escaped.startswith("/") else escaped


def markdown_code(text: str) -> str:
    """Returns a code span, fenced by more backticks than the text holds in a row."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{terminal(text)}{padding}{fence}"
