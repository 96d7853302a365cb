"""A stand-in for the comments of GitHub's and GitLab's APIs, on loopback."""

import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

TOKEN = "made-up-token"
BOT, PERSON = {"id": 1, "type": "Bot"}, {"id": 2, "type": "User"}
_GITHUB = {"list": "/repos/acme/fleet/issues/7/comments", "PATCH": r"/repos/acme/fleet/issues/comments/(\d+)"}
_GITLAB = {
    "list": "/api/v4/projects/3/merge_requests/7/notes",
    "PUT": r"/api/v4/projects/3/merge_requests/7/notes/(\d+)",
}


class Forge(BaseHTTPRequestHandler):
    """Has request 7 of acme/fleet, or of project 3. Needs the state `comments`, as the API lists them."""

    def do_GET(self):
        url, comments = urlsplit(self.path), self.server.comments
        paths, author = (_GITLAB, "author") if url.path.startswith("/api/v4") else (_GITHUB, "user")
        sent = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        edited = re.fullmatch(paths.get(self.command, "-"), url.path)
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._answer(401)
        elif url.path.endswith("/user"):
            # A workflow's token is no user's.
            self._answer(*((200, BOT) if paths is _GITLAB else (403,)))
        elif len(sent.get("body", "")) > 65_536:
            self._answer(422)
        elif edited:
            [comment] = [one for one in comments if one["id"] == int(edited[1])]
            comment["body"] = sent["body"]
            self._answer(200, comment)
        elif (self.command, url.path) == ("POST", paths["list"]):
            comments.append({"id": len(comments), "body": sent["body"], author: BOT})
            self._answer(201, comments[-1])
        elif (self.command, url.path) == ("GET", paths["list"]):
            size, page = (int(parse_qs(url.query)[key][0]) for key in ("per_page", "page"))
            self._answer(200, comments[size * (page - 1) : size * page])
        else:
            self._answer(404)

    do_POST = do_PATCH = do_PUT = do_GET

    def _answer(self, status, content=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())
