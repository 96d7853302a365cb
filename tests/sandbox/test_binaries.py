import asyncio
import hashlib
import io
import json
import socket
import subprocess
import sys
import tarfile
import threading

import pytest
import rattler

from seatrial.model.errors import SeatrialError
from seatrial.model.progress import Progress
from seatrial.sandbox.binaries import find_binaries, find_controller_manager, nearest, parse_minor
from tests.support.command import seatrial
from tests.support.crds import STRING, obj, simple_crd, write
from tests.support.web import Files, serving

PUBLISHED = [("kubernetes-server", version, "kube-apiserver") for version in ("1.24.9", "1.30.2", "1.30.10", "1.34.1")]
PUBLISHED += [("etcd", "3.5.0", "etcd")]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for variable in ("SEATRIAL_BIN_DIR", "KUBEBUILDER_ASSETS"):
        monkeypatch.delenv(variable, raising=False)


def publish(folder, name, version, program):
    archive = folder / f"{name}-{version}-0.tar.bz2"
    with tarfile.open(archive, "w:bz2") as package:
        for file in (program, "kube-controller-manager"):
            member = tarfile.TarInfo(f"bin/{file}")
            member.size, member.mode = len(version), 0o755
            package.addfile(member, io.BytesIO(version.encode()))
    record = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": [], "subdir": folder.name}
    content = archive.read_bytes()
    return archive.name, record | {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}


class Gated(Files):
    """Holds back packages until `gate` opens."""

    def do_GET(self):
        if self.path.endswith(".tar.bz2"):
            self.server.gate.wait(120)
        super().do_GET()


@pytest.fixture
def channel(tmp_path, monkeypatch):
    """A conda channel whose programs hold only their version."""
    packages = tmp_path / "channel" / str(rattler.Subdir.current())
    packages.mkdir(parents=True)
    (packages / "repodata.json").write_text(
        json.dumps({"packages": dict(publish(packages, *one) for one in PUBLISHED)})
    )
    with serving(Gated, folder=packages.parent, packages=packages, gate=threading.Event()) as server:
        server.gate.set()
        monkeypatch.setenv("SEATRIAL_CHANNEL", server.url)
        yield server


@pytest.fixture
def dead_channel():
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        yield f"http://me:secret@127.0.0.1:{never_listening.getsockname()[1]}"


def downloads(channel):
    return sorted(line.rpartition("/")[2] for line in channel.requests if line.endswith(".tar.bz2"))


def server_version(minor=None, progress=None):
    return asyncio.run(find_binaries(minor, progress)).apiserver.read_text()


def test_the_programs_are_downloaded_once_with_progress(channel):
    class Recorded(Progress):
        def stage(self, title, total=None, unit="objects"):
            if unit == "bytes":
                stages.append([title, total, 0])

        def advance(self, amount=1):
            stages[-1][2] += amount

    stages = []
    assert server_version(progress=Recorded()) == "1.34.1"
    sizes = [(channel.packages / name).stat().st_size for name in reversed(downloads(channel))]
    titles = ["Downloading kubernetes-server 1.34.1 (once)", "Downloading etcd 3.5.0 (once)"]
    assert stages == [[title, size, size] for title, size in zip(titles, sizes, strict=True)]
    channel.requests.clear()
    assert (server_version(), channel.requests) == ("1.34.1", [])


def test_the_controller_manager_is_of_the_servers_release_and_comes_when_it_is_needed(channel):
    binaries = asyncio.run(find_binaries(30))
    assert [file.name for file in binaries.apiserver.parent.iterdir()] == ["kube-apiserver"]
    assert asyncio.run(find_controller_manager(binaries, Progress())).read_text() == "1.30.10"
    assert binaries.apiserver.read_text() == "1.30.10"


def test_two_first_runs_at_once_share_one_download(channel):
    script = (
        "import asyncio\nfrom seatrial.programs import conda\nfrom seatrial.sandbox.binaries import find_binaries\n"
        "install = conda.install\nconda.install = lambda *given: print(flush=True) or install(*given)\n"
        "print(asyncio.run(find_binaries()).apiserver.read_text())"
    )
    channel.gate.clear()
    runs = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    for run in runs:
        run.stdout.readline()  # It has found the cache empty.
    channel.gate.set()
    assert [run.communicate()[0].strip() for run in runs] == ["1.34.1", "1.34.1"]
    assert downloads(channel) == ["etcd-3.5.0-0.tar.bz2", "kubernetes-server-1.34.1-0.tar.bz2"]


def test_a_download_that_does_not_match_its_checksum_is_not_kept(channel):
    archive = channel.packages / "kubernetes-server-1.34.1-0.tar.bz2"
    genuine = archive.read_bytes()
    archive.write_bytes((channel.packages / "kubernetes-server-1.30.2-0.tar.bz2").read_bytes())
    with pytest.raises(SeatrialError, match="does not match the checksum"):
        server_version()
    archive.write_bytes(genuine)
    assert server_version() == "1.34.1"


def test_a_version_that_is_not_published_or_not_reachable_gets_the_nearest(channel, dead_channel, monkeypatch):
    assert [server_version(minor) for minor in (30, 31, 20)] == ["1.30.10"] * 3
    monkeypatch.setenv("SEATRIAL_CHANNEL", dead_channel)
    assert server_version(34) == "1.30.10"


def test_offline_the_error_names_the_way_out(tmp_path, dead_channel):
    crd = write(tmp_path / "crd.yaml", simple_crd(obj(name=STRING)))
    result = seatrial("check", crd, crd, env={"SEATRIAL_CHANNEL": dead_channel})
    assert (result.returncode, result.stdout) == (2, "")
    assert "set SEATRIAL_BIN_DIR" in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize("variable", ["SEATRIAL_BIN_DIR", "KUBEBUILDER_ASSETS"])
def test_a_folder_of_programs_needs_no_network_and_must_hold_both(channel, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "kube-apiserver").touch(0o700)
    with pytest.raises(SeatrialError, match=f"{variable} is .*, which holds no executable etcd"):
        server_version()
    (tmp_path / "etcd").touch(0o700)
    assert (asyncio.run(find_binaries()).etcd, channel.requests) == (tmp_path / "etcd", [])


def test_of_two_releases_as_near_the_older_is_taken_and_never_a_candidate():
    assert nearest(["1.30.1", "1.32.0rc1", "1.34.0", "2.0.0"], 32) == "1.30.1"


def test_a_version_is_read_as_providers_write_it():
    assert [parse_minor(text) for text in ("1.31", "v1.31.4", "v1.31.4-eks-2d5f260", "v1.31.1+k3s1")] == [31] * 4
    with pytest.raises(SeatrialError, match="not a Kubernetes version"):
        parse_minor("latest")
