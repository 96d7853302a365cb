"""Where `authz compare` sends a token. Real engines do not say what they were sent, so these servers only record."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest

from seatrial.authz.engine import Endpoint
from seatrial.authz.http import sends_secret_in_clear
from tests.support.authz import compare, lines

REQUESTS = {"opa": lines({"path": "authz/allow"}), "spicedb": lines("document:plan#view@user:member")}


@contextlib.contextmanager
def http_recorder():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.add(self.headers.get("Authorization", "").removeprefix("Bearer").strip())
            self.send_error(401)

        def log_message(self, *_):
            pass

    seen = set()
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", seen
        server.shutdown()


@contextlib.contextmanager
def grpc_recorder():
    class Handler(grpc.GenericRpcHandler):
        def service(self, call):
            seen.add(dict(call.invocation_metadata).get("authorization", "").removeprefix("Bearer").strip())

    seen, server = set(), grpc.server(ThreadPoolExecutor(1), [Handler()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}", seen
    server.stop(0)


@pytest.mark.parametrize(("engine", "recorder"), [("opa", http_recorder), ("spicedb", grpc_recorder)])
def test_a_token_goes_only_to_its_own_side_and_an_authority_asks_for_tls(engine, recorder, tmp_path):
    (tmp_path / "token").write_text("second\n")
    with recorder() as (old, old_seen), recorder() as (new, new_seen):

        def ask(*flags):
            old_seen.clear()
            new_seen.clear()
            return compare(engine, old, new, REQUESTS[engine], *flags, output="text", env={"SEATRIAL_AUTHZ_TOKEN": "a"})

        assert "--candidate-token-file" in ask().stdout
        assert (old_seen, new_seen) == ({"a"}, {""})
        ask("--candidate-token-file", tmp_path / "token")
        assert (old_seen, new_seen) == ({"a"}, {"second"})
        assert ask("--cacert", tmp_path / "token").returncode
        assert (old_seen, new_seen) == (set(), set())


@pytest.mark.parametrize(
    ("url", "token", "is_clear"),
    [
        ("authz.example:8181", "t", True),
        ("grpc://authz.example:50051", "t", True),
        ("http://user:password@authz.example", None, True),
        ("http://localhost.example", "t", True),
        ("authz.example:8181", None, False),
        ("grpcs://authz.example", "t", False),
        ("https://authz.example", "t", False),
        ("localhost:8181", "t", False),
        ("http://[::1]:8181", "t", False),
    ],
)
def test_which_addresses_would_show_a_secret(url, token, is_clear):
    assert sends_secret_in_clear(Endpoint(url, token)) == is_clear


def test_a_token_in_clear_to_another_host_is_refused_unless_the_user_says_so():
    # With no request to ask, nothing is sent in either run.
    arguments, env = ("opa", "authz.invalid:8181", "localhost:8181", ""), {"SEATRIAL_AUTHZ_TOKEN": "a"}
    refused = compare(*arguments, env=env)
    assert (refused.returncode, "would reach authz.invalid in clear" in refused.stderr) == (2, True)
    assert compare(*arguments, "--allow-cleartext-token", env=env).json()["findings"][0]["rule"] == "nothing-allowed"
