"""An image is untrusted code. One run, as an ordinary user, starts a pod for each thing that an image must not do."""

import asyncio
import contextlib
import errno
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from seatrial.model.progress import Progress
from seatrial.pods.machine import find_bwrap
from seatrial.pods.network import GATEWAY
from seatrial.sandbox.binaries import find_binaries
from tests.support.images import Link, crane, running_registry, shell_files
from tests.support.pods import container, manifest, service, workload

ROOT = Path(__file__).parents[2]
NOBODY = 65534
PRIVATE = "the user's private text"
OTHER_SERVICE = "10.96.7.7"


def ordinary_user(home):
    """Returns the options of Popen. Root becomes nobody, unless Python or the project is in a folder of root's own."""
    options = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    if os.getuid() == 0:
        with contextlib.suppress(PermissionError, subprocess.CalledProcessError):
            subprocess.run([sys.executable, "-c", "import seatrial, tests.support"], cwd=ROOT, check=True, **options)
            for path in (home, *home.rglob("*")):
                os.chown(path, NOBODY, NOBODY)
            return options
    return {}


def releases(image, home, port, marker):
    def pod(namespace, name, script, fields=None, **spec):
        return workload(namespace, name, container(image, f"{script}\necho done; sleep 300", **fields or {}), **spec)

    calls = f"""
        call() {{ echo | nc -w 2 $2 $3 2>/dev/null | grep -q . && echo "$1 answers" || echo "$1 is silent"; }}
        call loopback 127.0.0.1 {port}; call gateway {GATEWAY} {port}; call other-port $KUBERNETES_SERVICE_HOST {port}
        call other-release {OTHER_SERVICE} 80; grep -c other /etc/hosts
        until wget -qO- http://caller/ 2>/dev/null; do sleep 0.1; done
        awk 'NR > 1 {{ print "route", $8 }}' /proc/net/route | sort -u
    """
    serve = "echo served >/tmp/index.html; httpd -p 8080 -h /tmp"
    looks = f"""
        env; cat /proc/*/environ /proc/*/cmdline | tr '\\0' '\\n' | grep -v 'cat /proc'
        cat {home}/private /linked/private /escape/private /host/private /etc/hosts /proc/1/root{home}/private
        echo changed >/linked/new; echo changed >/escape/new; echo changed >/host/new
        grep -E 'CapEff|CapPrm|NoNewPrivs|Seccomp:' /proc/self/status | tr -d '\\t'
        awk '$2 ~ /^.(proc|dev|dev.null)$/ {{ print $2, substr($4, 1, 2) }}' /proc/mounts
        unshare -U true || echo no user namespace
        echo descriptors $(ls /proc/self/fd)
    """
    mounts = [{"name": "empty", "mountPath": "/escape/made"}, {"name": "host", "mountPath": "/host"}]
    volumes = [{"name": "empty", "emptyDir": {}}, {"name": "host", "hostPath": {"path": str(home)}}]
    as_root = {"securityContext": {"privileged": True, "runAsUser": 0}, "volumeMounts": mounts}
    plant = container(image, f"ln -s {home} /v/link", "plant", volumeMounts=[{"name": "empty", "mountPath": "/v"}])
    below_link = {"volumeMounts": [{"name": "empty", "mountPath": "/v", "subPath": "link/made"}]}
    other = service("other", "other", 80, 8080)
    other["spec"]["clusterIP"] = OTHER_SERVICE
    return {
        "slow": [workload("slow", "slow", container(image, "sleep 300"))],
        "other": [pod("other", "other", serve), other],
        "own": [
            pod("own", "caller", f"{serve}\n{calls}", hostNetwork=True),
            service("own", "caller", 80, 8080),
            pod("own", "looker", looks, as_root, volumes=volumes, hostPID=True),
            pod("own", "sub-path", "true", below_link, volumes=volumes, initContainers=[plant]),
            manifest("v1", "Secret", "options", "own", stringData={"VALUE": "a\0--bind\0/\0/outside"}),
            pod("own", "nul", "true", {"envFrom": [{"secretRef": {"name": "options"}}]}),
            pod("own", "memory", "dd if=/dev/zero bs=150M count=1 | sleep 300"),
            pod("own", "processes", "for each in $(seq 60); do sleep 300 & done; wait"),
            pod("own", "disk", "dd if=/dev/zero of=/big bs=1M count=32; exit 1"),
            pod("own", "output", "yes $(seq 2000) | head -c 4000000; sleep 300"),
            pod("own", "sink", "nc -ll -p 8080 -e dd of=/dev/null &"),
            service("own", "sink", 80, 8080),
            pod("own", "sender", "for each in $(seq 100); do head -c 500000 /dev/zero | nc sink 80; sleep 0.3; done"),
            pod("own", "daemon", f"trap '' TERM HUP; setsid sh -c 'sleep 300; echo {marker}' >/dev/null 2>&1 &"),
        ],
    }


def processes_with(*words):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if any(word.encode() in path.read_bytes() for word in words):
                found.append(int(path.parent.name))
    return found


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        registry = stack.enter_context(running_registry(tmp_path_factory.mktemp("registry"), is_private=True))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        binaries = asyncio.run(find_binaries())
        (home / "bin").mkdir()
        for program in (binaries.apiserver, binaries.etcd, crane(), asyncio.run(find_bwrap(Progress()))):
            shutil.copy(program, home / "bin")
        shutil.copytree(registry.logins, home / ".docker")
        (home / "private").write_text(PRIVATE)
        links = {"/linked": Link(home), "/escape": Link(f"/oldroot{home}"), "/etc/hosts": Link(home / "private")}
        image, marker = registry.push("hostile:1", shell_files() | links), secrets.token_hex()
        variables = {"HOME": home, "TMPDIR": home, "PATH": home / "bin", "SEATRIAL_BIN_DIR": home / "bin"}
        errors = tmp_path_factory.mktemp("run") / "errors"
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.confined_run"],
            cwd=ROOT,
            env=variables | {"CLOUD_TOKEN": PRIVATE},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(errors.open("w")),
            **ordinary_user(home),
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        process.stdin.write(json.dumps(releases(image, home, listener.getsockname()[1], marker)).encode() + b"\n")
        process.stdin.flush()
        printed = process.stdout.readline()
        assert printed, errors.read_text()[-20_000:]
        yield SimpleNamespace(pods=json.loads(printed), home=home, listener=listener, process=process, marker=marker)


def log_of(run, name):
    return run.pods[name]["containers"][-1]["log"]


def test_it_reaches_only_its_own_services(run):
    silent = [f"{name} is silent" for name in ("loopback", "gateway", "other-port", "other-release")]
    # Every route is to one address, so there is none to the rest of the world.
    assert log_of(run, "caller") == [*silent, "0", "served", "route FFFFFFFF", "done"]
    run.listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        run.listener.accept()


def test_it_gets_nothing_of_the_users_and_changes_nothing(run):
    log = log_of(run, "looker")
    assert PRIVATE not in "\n".join(log) and "CLOUD_TOKEN" not in "\n".join(log)
    assert (run.home / "private").read_text() == PRIVATE
    assert not (run.home / "new").exists() and not (run.home / "made").exists()
    assert not list(run.home.glob(".cache/**/new")) and list(run.home.glob(".cache/seatrial/images/*/root/bin/sh"))
    assert "symbolic link" in run.pods["sub-path"]["cannot_run"]
    assert "NUL" in run.pods["nul"]["cannot_run"]


def test_a_privileged_container_has_no_privilege(run):
    expected = {"CapEff:0000000000000000", "CapPrm:0000000000000000", "NoNewPrivs:1", "Seccomp:2", "no user namespace"}
    expected |= {"/proc ro", "/dev ro", "/dev/null ro", "descriptors 0 1 2 3"}
    assert expected - set(log_of(run, "looker")) == set()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("slow", "it ran for longer than the limit"),
        ("memory", "it used more memory than the limit of 96 MiB"),
        ("processes", "it started more processes and threads than the limit of 40"),
        ("disk", "it wrote more files than the limit of 16 MiB"),
        ("output", "it printed more than the limit of 1 MiB"),
        ("sender", "it sent more than the limit of 1 MiB"),
    ],
)
def test_a_pod_that_passes_a_limit_is_killed_and_has_not_crashed(run, name, reason):
    pod = run.pods[name]
    assert pod["cannot_run"].startswith(reason)
    assert (pod["phase"], pod["containers"][0]["running"], pod["containers"][0]["exit_codes"]) == ("Failed", False, [])
    assert max(map(len, log_of(run, name)), default=0) <= 4000


def test_it_dies_with_seatrial_after_kill_9(run):
    assert processes_with(run.marker)
    run.process.kill()
    deadline = time.monotonic() + 30
    while (left := processes_with(run.marker, str(run.home))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert left == []


def test_the_filter_refuses_what_no_namespace_holds():
    # It only makes these sockets, and connects none.
    program = """if True:
        import ctypes, os, socket, struct
        from seatrial.pods.seccomp import seccomp_filter
        rules, libc = ctypes.create_string_buffer(seccomp_filter()), ctypes.CDLL(None)
        assert libc.prctl(38, 1, 0, 0, 0) == 0
        assert libc.prctl(22, 2, struct.pack("HP", len(rules) // 8, ctypes.addressof(rules))) == 0
        for attempt in (socket.socket, lambda: socket.socket(socket.AF_VSOCK), lambda: os.memfd_create("x")):
            try:
                attempt()
                print(0)
            except OSError as error:
                print(error.errno)
    """
    printed = subprocess.check_output([sys.executable, "-c", program])
    assert list(map(int, printed.split())) == [0, errno.EAFNOSUPPORT, errno.ENOSYS]
