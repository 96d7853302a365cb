"""Keeps one comment up to date on a GitHub pull request or a GitLab merge request."""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from seatrial.model.document import Json, as_dict
from seatrial.model.errors import SeatrialError
from seatrial.output.pull_request import NOTHING_TO_SAY
from seatrial.sources.files import require_tls

_PAGE, _MOST_PAGES, _TIMEOUT = 100, 50, 30
_LONGEST_COMMENT = 65_536
_NOT_RUN = "**Not checked: Seatrial could not run.** The job's log has the cause."


class _ForbiddenError(SeatrialError):
    """The token is not valid, or may not do this."""


@dataclass(frozen=True)
class Thread:
    """The comments of one pull request. Its addresses are paths below `api`."""

    api: str
    token: str = field(repr=False)
    comments: str
    # A comment's id follows this.
    edit_path: str
    edit_method: str
    # It says what the token needs.
    advice: str

    def request(self, method: str, path: str, body: Json | None = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.api + path, content, {"Content-Type": "application/json"}, method=method)
        # urllib would hand any other header on to wherever a redirect leads.
        request.add_unredirected_header("Authorization", f"Bearer {self.token}")
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            message = f"could not comment: {method} {path.partition('?')[0]} got {error.code} {error.reason}"
            if error.code in (401, 403, 404):
                raise _ForbiddenError(f"{message}; {self.advice}") from None
            raise SeatrialError(message) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise SeatrialError(f"could not comment: {self.api}: {getattr(error, 'reason', error)}") from None


def thread_of(environment: Mapping[str, str], number: int) -> Thread:
    """Reads the variables that GitHub Actions or GitLab CI set, and the token."""

    def required(name: str) -> str:
        value = environment.get(name, "").strip()
        if not (value and value.isprintable()):
            raise SeatrialError(f"could not comment: the variable {name} is not set")
        return value

    if environment.get("GITLAB_CI"):
        project = quote(environment.get("CI_MERGE_REQUEST_PROJECT_ID") or required("CI_PROJECT_ID"), safe="")
        notes = f"/projects/{project}/merge_requests/{number}/notes"
        advice = "GITLAB_TOKEN needs the scope api, and the role Reporter"
        thread = Thread(required("CI_API_V4_URL"), required("GITLAB_TOKEN"), notes, notes, "PUT", advice)
    else:
        issues = f"/repos/{required('GITHUB_REPOSITORY')}/issues"
        advice = "the job needs `pull-requests: write`, which a fork's pull_request event never has"
        api, token = required("GITHUB_API_URL"), required("GITHUB_TOKEN")
        thread = Thread(api, token, f"{issues}/{number}/comments", f"{issues}/comments", "PATCH", advice)
    require_tls(thread.api, "the API's address")
    return thread


def post(thread: Thread, report: str | None, key: str) -> str:
    """Returns what it did. With no `report` it says that the check did not run, so that no older verdict stays."""
    marker = f"<!-- seatrial:{key} -->"
    body = f"{marker}\n\n{report or _NOT_RUN}".rstrip()
    if len(body) > _LONGEST_COMMENT:
        raise SeatrialError(f"the report is longer than {_LONGEST_COMMENT:,} characters; write it without --verbose")
    marked = [one for one in _comments(thread) if str(one.get("body")).startswith(marker)]
    own = _own(thread, marked) if marked else None
    if own is None:
        if report and report.startswith(NOTHING_TO_SAY):
            return "The change holds no upgrade, so there is no comment."
        thread.request("POST", thread.comments, {"body": body})
        return "Added the comment."
    if own["body"] == body:
        return "The comment is up to date."
    thread.request(thread.edit_method, f"{thread.edit_path}/{own['id']}", {"body": body})
    return "Updated the comment."


def _comments(thread: Thread) -> Iterator[Json]:
    for number in range(1, _MOST_PAGES + 1):
        page = thread.request("GET", f"{thread.comments}?per_page={_PAGE}&page={number}")
        yield from map(as_dict, page)
        if len(page) < _PAGE:
            return


def _own(thread: Thread, comments: list[Json]) -> Json | None:
    """Anyone can write the marker into a comment, and could then edit the verdict that was put there."""
    authors = [as_dict(one.get("user") or one.get("author")) for one in comments]
    try:
        user = thread.request("GET", "/user")
        is_own = [author.get("id") == user["id"] for author in authors]
    except _ForbiddenError:
        # The token of a workflow or of an app is no user's, and writes as a bot.
        is_own = [author.get("type") == "Bot" for author in authors]
    return comments[is_own.index(True)] if any(is_own) else None
