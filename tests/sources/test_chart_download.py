"""Logins, mirrors and the cache, with real Helm against chart repositories and a real registry on loopback."""

import hashlib
import os
import subprocess
import tempfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from seatrial.model.addresses import mirrored
from seatrial.model.errors import SeatrialError
from seatrial.model.source import parse_source
from seatrial.sources import chart_cache
from seatrial.sources.chart_download import download_chart, login_for
from tests.support.registry import PASSWORD, USER, running_registry
from tests.support.sources import write_files
from tests.support.tools import tool
from tests.support.web import Files, PrivateFiles, serving, write_identity

LOGIN = f"{USER}:{PASSWORD}"


@pytest.fixture(params=[4, 3], ids=["helm4", "helm3"])
def helm(request, tmp_path, monkeypatch):
    program = tool("helm", request.param)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    for name in ("HELM_CONFIG_HOME", "HELM_CACHE_HOME", "XDG_CACHE_HOME", "DOCKER_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: subprocess.run([program, *arguments], check=True, capture_output=True)


def publish(helm, note, *index_flags):
    write_files({"chart/Chart.yaml": f"apiVersion: v2\nname: widgets\nversion: 1.0.0\ndescription: {note}\n"})
    helm("package", "chart", "--destination=site")
    helm("repo", "index", "site", *index_flags)
    return Path("site/widgets-1.0.0.tgz").read_bytes()


def fetched(chart, mirrors=None):
    source = parse_source(f"helm:{chart}").through(mirrors or {})
    return download_chart(source, Path(tempfile.mkdtemp(dir="."))).read_bytes()


def test_a_private_repository_gets_helms_login_and_no_other_host_does(helm, tmp_path):
    identity = write_identity(tmp_path)
    with (
        serving(PrivateFiles, identity, folder="site", login=LOGIN, logins=[]) as private,
        serving(PrivateFiles, folder="site", login=None, logins=[]) as other,
    ):
        archive = publish(helm, "first")
        helm("repo", "add", "own", private.url, "--username", USER, "--password", PASSWORD, "--ca-file", identity[0])
        assert fetched(f"{private.url}/widgets@1.0.0") == fetched(f"{private.url}/widgets-1.0.0.tgz") == archive
        archive = publish(helm, "its index names another host", f"--url={other.url}")
        assert fetched("own/widgets@1.x") == fetched(f"{other.url}/widgets") == archive
        assert (set(private.logins), set(other.logins)) == ({LOGIN}, {None})
        other.login = LOGIN
        with pytest.raises(SeatrialError, match=r"401.*helm repo add --username"):
            fetched(f"{other.url}/widgets@1.0.0")


def test_a_private_registry_gets_helms_login_also_as_the_mirror_of_a_repository(helm, tmp_path):
    archive = publish(helm, "first")
    with running_registry(tmp_path / "registry", is_private=True) as host:
        with pytest.raises(SeatrialError, match="helm registry login"):
            fetched(f"oci://{host}/charts/widgets@1.0.0")
        helm("registry", "login", "--plain-http", host, "--username", USER, "--password", PASSWORD)
        helm("push", "--plain-http", "site/widgets-1.0.0.tgz", f"oci://{host}/charts")
        mirrors = {"https://charts.example.invalid": f"oci://{host}/charts"}
        assert fetched("https://charts.example.invalid/widgets@1.0.0", mirrors) == archive


def test_the_cache_spares_a_download_but_is_never_believed(helm, tmp_path):
    first = publish(helm, "first", "--url=https://files.example.invalid/releases")
    with serving(Files, folder="site") as site:
        mirrors = {"https://charts.example.invalid": site.url, "https://files.example.invalid/releases/": site.url}

        def content_and_downloads():
            content = fetched("https://charts.example.invalid/widgets@1.0.0", mirrors)
            return content, site.requests.count("GET /widgets-1.0.0.tgz")

        assert [content_and_downloads(), content_and_downloads()] == [(first, 1), (first, 1)]
        (cached,) = (tmp_path / "XDG_CACHE_HOME/seatrial/charts").glob(f"*-{hashlib.sha256(first).hexdigest()}.tgz")
        cached.write_bytes(b"poisoned")
        assert content_and_downloads() == (first, 2)
        os.utime(cached, (0, 0))
        second = publish(helm, "published again")
        assert (content_and_downloads(), cached.exists()) == ((second, 3), False)


class TokenGate(BaseHTTPRequestHandler):
    """Stands before the registry in the state `host`, and asks for a token that anybody can get, as GHCR does."""

    def do_GET(self):
        status, content = 200, b'{"token": "anybody"}'
        if self.headers["Authorization"] == "Bearer anybody":
            request = Request(f"http://{self.server.host}{self.path}", headers={"Accept": self.headers["Accept"]})
            content = urlopen(request).read()
        elif self.path != "/token?scope=repository%3Awidgets%3Apull":
            status, content = 401, b""
        self.send_response(status)
        self.send_header("WWW-Authenticate", f'Bearer realm="{self.server.url}/token",scope="repository:widgets:pull"')
        self.end_headers()
        self.wfile.write(content)


@pytest.mark.parametrize("helm", [4], indirect=True)
def test_a_registrys_chart_comes_from_the_cache_until_its_tag_moves(helm, tmp_path):
    with running_registry(tmp_path / "registry") as host, serving(TokenGate, host=host) as gate:
        for note in ("first", "pushed again"):
            archive = publish(helm, note)
            helm("push", "--plain-http", "site/widgets-1.0.0.tgz", f"oci://{host}")
            assert fetched(f"oci://{host}/widgets@1.0.0") == archive
            digest, gated = hashlib.sha256(archive).hexdigest(), f"{gate.url.replace('http', 'oci')}/widgets"
            assert [chart_cache.read(one, digest) for one in (f"oci://{host}/widgets", gated)] == [archive, None]
            # Helm cannot pull through the gate, so only the cache can give this one.
            chart_cache.keep(gated, archive)
            assert fetched(f"{gated}@1.0.0") == archive
        assert not any("/blobs/" in request for request in gate.requests)


@pytest.mark.parametrize(
    ("address", "keys"),
    [
        ("https://charts.example.com/team", {"username", "pass_credentials_all"}),
        ("https://charts.example.com/team/stable", {"username"}),
        ("https://charts.example.com/team-b", set()),
        ("https://charts.example.com:8443/team", set()),
        ("https://charts.example.com.example.net/team", set()),
        ("http://charts.example.com/team", set()),
    ],
)
def test_a_login_is_only_for_addresses_below_its_repository(address, keys):
    own = {"url": "https://charts.example.com/team/", "username": "me", "pass_credentials_all": True}
    assert set(login_for(address, [own, {"url": own["url"]}, {"url": "", "username": "none"}])) == keys


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("https://example.com/a/x", "https://near/b/x"),
        ("https://example.com/a.git", "https://near/b.git"),
        ("https://example.com/ab", "https://far/ab"),
        ("https://example.com:8443/a", None),
        ("https://example.com@example.net/a", None),
        ("https://example.community/a", None),
        ("ghcr.io/acme/app:v1", "inside/app:v1"),
        ("ghcr.io/acme/app-two:v1", None),
    ],
)
def test_the_longest_prefix_of_whole_parts_is_replaced(address, expected):
    mirrors = {
        "https://example.com": "https://far/",
        "https://example.com/a/": "https://near/b",
        "ghcr.io/acme/app": "inside/app",
    }
    assert mirrored(address, mirrors) == (expected or address)
