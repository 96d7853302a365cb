import asyncio
import contextlib
import os
import shlex
import signal
import socket
import ssl
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from seatrial.model.errors import SeatrialError
from seatrial.sandbox import control_plane as module
from seatrial.sandbox.binaries import Binaries, find_binaries
from seatrial.sandbox.control_plane import control_plane
from tests.support.command import SEATRIAL, seatrial
from tests.support.crds import STRING, crd, manifest, obj, simple_crd, version, write
from tests.support.waiting import eventually
from tests.support.web import serving

pytestmark = pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="finds processes through /proc")


@pytest.fixture
def scratch():
    """A TMPDIR that every user can enter, as they can the real one."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def processes_in(folder):
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(folder):
                found[(process / "comm").read_text().strip()] = int(process.name)
    return found


@pytest.fixture
def waiting(scratch, tmp_path):
    """A `check` whose sandbox has started, and which waits for its objects on stdin."""
    release = write(tmp_path / "crd.yaml", simple_crd(obj(name=STRING)))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A test run in the background inherits an ignored SIGINT, where a terminal's would not.
    before = {one: signal.signal(one, signal.default_int_handler) for one in (signal.SIGINT, signal.SIGHUP)}
    command = [*SEATRIAL, "check", release, release, "--resources=-"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, text=True, **pipes) as run:
        for ending, handler in before.items():
            signal.signal(ending, handler)
        try:
            eventually(lambda: processes_in(scratch).keys() == {"etcd", "kube-apiserver"})
            yield run
        finally:
            run.kill()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda one: one.name)
def test_an_ending_signal_leaves_no_process_and_no_data(waiting, scratch, ending):
    waiting.send_signal(ending)
    assert (waiting.wait(120), waiting.stderr.read().strip()) == (2, "seatrial: interrupted")
    assert (processes_in(scratch), list(scratch.iterdir())) == ({}, [])


def test_an_impatient_user_leaves_no_process_and_no_data(waiting, scratch):
    eventually(lambda: list(scratch.glob("*/etcd/member/wal")))
    patience = time.monotonic() + 1.5
    while time.monotonic() < patience and waiting.poll() is None:
        waiting.send_signal(signal.SIGINT)
        time.sleep(0.001)
    assert waiting.wait(120) != 0
    assert (processes_in(scratch), list(scratch.iterdir())) == ({}, [])


def test_after_sigkill_the_servers_stop_and_the_data_goes(waiting, scratch):
    seatrial("explain", env={"TMPDIR": scratch})
    assert list(scratch.glob("*/tokens")), "a run must leave a living sandbox alone"
    waiting.kill()
    waiting.wait()
    eventually(lambda: not processes_in(scratch))
    eventually(lambda: not list(scratch.glob("*/tokens")) and not list(scratch.glob("*/etcd")))
    seatrial("explain", env={"TMPDIR": scratch})
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("program", ["etcd", "kube-apiserver"])
def test_a_server_that_dies_is_an_error_and_never_a_verdict(waiting, scratch, program):
    os.kill(processes_in(scratch)[program], signal.SIGKILL)
    output, errors = waiting.communicate("apiVersion: example.com/v1\nkind: Widget\nmetadata: {name: a}\n", 200)
    assert (waiting.returncode, output) == (2, "")
    assert f"{program} exited" in errors
    assert (processes_in(scratch), list(scratch.iterdir())) == ({}, [])


def test_a_crash_leaves_no_process_and_no_data(scratch, monkeypatch):
    async def crash():
        async with control_plane(await find_binaries()):
            assert len(processes_in(scratch)) == 2
            raise ZeroDivisionError

    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with pytest.raises(ZeroDivisionError):
        asyncio.run(crash())
    assert (processes_in(scratch), list(scratch.iterdir())) == ({}, [])


def listening(pid):
    """Local addresses of a process's TCP listeners, as the kernel writes them."""
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            sockets.add(str(link.readlink()))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def port_of(cluster):
    return int(cluster.client.target.server.rpartition(":")[2])


def test_only_the_api_server_listens_on_loopback_and_it_wants_the_token(cluster):
    pids = processes_in(cluster.plane.folder)
    assert (listening(pids["etcd"]), listening(pids["kube-apiserver"])) == ([], [f"0100007F:{port_of(cluster):04X}"])
    context = ssl.create_default_context(cafile=cluster.plane.certificate)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{cluster.client.target.server}/version", context=context)
    token = (cluster.plane.folder / "tokens").read_text().partition(",")[0]
    assert not any(token in Path(f"/proc/{pid}/cmdline").read_text() for pid in pids.values())
    assert cluster.plane.folder.stat().st_mode & 0o777 == 0o700
    assert cluster.plane.etcd_socket.is_socket()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")
def test_another_user_can_see_the_folder_and_reach_nothing_in_it(waiting, scratch):
    etcd_socket = eventually(lambda: next(scratch.glob("*/etcd:1"), None))

    def can_reach(path):
        command = ["/bin/sh", "-c", f"test -e {shlex.quote(str(path))}"]
        return subprocess.run(command, user=65534, group=65534, extra_groups=[], cwd="/").returncode == 0

    folder = etcd_socket.parent
    if not can_reach(scratch):
        pytest.skip("TMPDIR is private already")
    assert [can_reach(path) for path in (folder, etcd_socket, folder / "tokens", folder / "etcd")] == [True] + [
        False
    ] * 3


def test_a_port_that_another_program_takes_first_is_given_up(monkeypatch):
    async def start():
        async with control_plane(await find_binaries()) as plane:
            return (await (await plane.client()).request("GET", "/readyz")).status

    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        taken.listen()
        ports, free_port = [taken.getsockname()[1]], module.free_port
        monkeypatch.setattr(module, "free_port", lambda: ports.pop() if ports else free_port())
        assert asyncio.run(start()) == 200


def test_a_program_that_cannot_start_is_quoted(tmp_path):
    async def start():
        async with control_plane(Binaries(broken, (await find_binaries()).etcd)) as plane:
            await plane.client()

    broken = tmp_path / "kube-apiserver"
    broken.write_text("#!/bin/sh\necho unknown flag >&2\nexit 1\n")
    broken.chmod(0o700)
    with pytest.raises(SeatrialError, match="kube-apiserver exited, saying:\nunknown flag"):
        asyncio.run(start())


def test_no_address_from_a_manifest_is_called_and_another_version_is_owned_up_to(tmp_path):
    binaries = asyncio.run(find_binaries())
    for program in (binaries.apiserver, binaries.etcd):
        (tmp_path / program.name).symlink_to(program)

    class Counts(BaseHTTPRequestHandler):
        def handle(self):
            self.server.requests.append("a connection")

    with serving(Counts) as server:
        url, spec = server.url.replace("http", "https"), obj(name=STRING)
        hook = {"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": {"url": url}}}
        old = write(
            tmp_path / "old.yaml", crd(version("v1", spec), version("v2", spec, storage=False), conversion=hook)
        )
        new = write(
            tmp_path / "new.yaml", crd(version("v1", spec, storage=False), version("v2", spec), conversion=hook)
        )
        objects = write(tmp_path / "objects.yaml", manifest({"name": url}))
        flags = ["--resources", objects, "--exhaustive", "--kube-version=1.99", "-o", "json"]
        result = seatrial("check", old, new, *flags, env={"SEATRIAL_BIN_DIR": tmp_path})
    assert "object-unverified" in {finding["rule"] for finding in result.json()["findings"]}
    assert server.requests == []
    (substituted,) = [one for one in result.json()["findings"] if one["rule"] == "kubernetes-version-substituted"]
    assert f"runs Kubernetes {result.json()['coverage']['kubernetes']}, the nearest to 1.99" in substituted["message"]
    assert substituted["unverified"]
