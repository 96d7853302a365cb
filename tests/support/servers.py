"""etcd over TCP with API servers on it, for tests that read etcd, restart a server, or need two of them."""

import base64
import contextlib
import datetime
import ipaddress
import json
import os
import secrets
import ssl
import subprocess
import tempfile
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from seatrial.kube.client import NO_RETRIES, Client
from seatrial.kube.response import UnreachableError
from seatrial.kube.target import Target
from seatrial.kube.waiting import wait_until
from seatrial.programs.group import ProcessGroup
from seatrial.sandbox.binaries import find_binaries
from seatrial.sandbox.control_plane import free_port
from tests.support.cluster import Background, Cluster
from tests.support.tools import tool

_PORT_ATTEMPTS = 5
# Collecting garbage less often shortens the tests. A benchmark gets the servers as they come.
_ENVIRONMENT = {"GOGC": "400", "GOMEMLIMIT": "1GiB"} if "PYTEST_VERSION" in os.environ else {}


class Site:
    """One etcd, and one certificate for 127.0.0.1 that serves as every party's identity and authority."""

    def __init__(self, background, folder, group):
        self.background, self.folder, self.group = background, folder, group
        self.binaries = background.run(find_binaries())
        self.certificate, self.key = _write_certificate(folder)
        self.tokens = {"admin": secrets.token_hex(), "guest": secrets.token_hex()}
        (folder / "tokens").write_text(
            f"{self.tokens['admin']},admin,1,system:masters\n{self.tokens['guest']},guest,2\n"
        )
        for _ in range(_PORT_ATTEMPTS):
            if self._start_etcd():
                return
        raise AssertionError((folder / "etcd.log").read_text())

    def _start_etcd(self):
        self.endpoint = f"https://127.0.0.1:{free_port()}"
        flags = [
            "--data-dir=etcd",
            f"--listen-client-urls={self.endpoint}",
            f"--advertise-client-urls={self.endpoint}",
            "--listen-peer-urls=unix://peer:2",
            "--initial-advertise-peer-urls=unix://peer:2",
            "--initial-cluster=default=unix://peer:2",
            f"--cert-file={self.certificate}",
            f"--key-file={self.key}",
            f"--trusted-ca-file={self.certificate}",
            "--client-cert-auth",
            "--unsafe-no-fsync",
            "--heartbeat-interval=10",
            "--election-timeout=50",
            f"--quota-backend-bytes={8 * 1024**3}",
        ]
        log = self.folder / "etcd.log"
        process = self.group.start([self.binaries.etcd, *flags], cwd=self.folder, log=log, env=_ENVIRONMENT)

        async def is_ready_or_gone():
            return process.poll() is not None or "serving client requests" in log.read_text()

        self.background.run(wait_until(is_ready_or_gone, "etcd to start"))
        return process.poll() is None

    @property
    def etcd_flags(self):
        return [f"--cacert={self.certificate}", f"--cert={self.certificate}", f"--key={self.key}"]

    def etcdctl(self, *arguments, stdin=None):
        command = [tool("etcdctl"), f"--endpoints={self.endpoint}", "--command-timeout=60s", "--dial-timeout=60s"]
        return subprocess.run(
            [*command, *self.etcd_flags, *arguments], input=stdin, env={}, capture_output=True, check=True
        ).stdout

    def raw(self, prefix):
        """The bytes that etcd holds below /registry/`prefix`/, by the last part of their keys."""
        found = json.loads(self.etcdctl("get", "--prefix", f"/registry/{prefix}/", "-w", "json"))
        pairs = [(base64.b64decode(pair["key"]), base64.b64decode(pair["value"])) for pair in found.get("kvs", [])]
        return {key.decode().rpartition("/")[2]: value for key, value in pairs}

    def server_tls(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key)
        return context

    def client_tls(self):
        context = ssl.create_default_context(cafile=self.certificate)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context

    def client_config(self, url):
        """How an API server reaches a webhook of the tests."""
        return {"url": url, "caBundle": base64.b64encode(self.certificate.read_bytes()).decode()}

    def write_kubeconfig(self, address, user="admin"):
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "clusters": [
                {"name": "test", "cluster": {"server": address, "certificate-authority": str(self.certificate)}}
            ],
            "users": [{"name": user, "user": {"token": self.tokens[user]}}],
        }
        path = self.folder / f"kubeconfig-{user}-{address.rpartition(':')[2]}"
        path.write_text(json.dumps(config))
        return path


class Server(Cluster):
    """An API server with every built-in API, RBAC and the usual admission. It keeps its port over a restart."""

    def __init__(self, site, flags=()):
        self.site, self.run, self.flags = site, site.background.run, list(flags)
        for _ in range(_PORT_ATTEMPTS):
            self.port = free_port()
            self.address = f"https://127.0.0.1:{self.port}"
            target = Target.with_token("test", self.address, site.tokens["admin"], site.certificate)
            self.client = site.background.enter(Client(target))
            if self._start():
                self.kubeconfig = site.write_kubeconfig(self.address)
                return
        raise AssertionError(self._log.read_text()[-2000:])

    def stop(self):
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.stop()
        assert any(self._start() for _ in range(_PORT_ATTEMPTS)), self._log.read_text()[-2000:]

    def _start(self):
        site = self.site
        flags = [
            f"--etcd-servers={site.endpoint}",
            f"--etcd-cafile={site.certificate}",
            f"--etcd-certfile={site.certificate}",
            f"--etcd-keyfile={site.key}",
            f"--tls-cert-file={site.certificate}",
            f"--tls-private-key-file={site.key}",
            f"--secure-port={self.port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={site.key}",
            f"--service-account-signing-key-file={site.key}",
            *self.flags,
        ]
        self._log = site.folder / f"apiserver-{self.port}.log"
        self._process = site.group.start(
            [site.binaries.apiserver, *flags], cwd=site.folder, log=self._log, env=_ENVIRONMENT
        )

        async def is_ready_or_gone():
            with contextlib.suppress(UnreachableError):
                return self._process.poll() or (await self.client.request("GET", "/readyz", retries=NO_RETRIES)).ok
            return False

        self.run(wait_until(is_ready_or_gone, "the API server to start"))
        return self._process.poll() is None

    def add_namespace(self, name):
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})


@contextlib.contextmanager
def running_site():
    with (
        tempfile.TemporaryDirectory(prefix="seatrial-test-") as folder,
        ProcessGroup() as group,
        Background() as background,
    ):
        yield Site(background, Path(folder), group)


@contextlib.contextmanager
def server_with_a_shop():
    """With the namespace that the tests' objects are in."""
    with running_site() as site:
        server = Server(site)
        server.add_namespace("shop")
        yield server


def merged_kubeconfig(path, kubeconfigs):
    """`kubeconfigs` has, by the name of its context, a file that `Site.write_kubeconfig` wrote."""
    config = {"apiVersion": "v1", "kind": "Config", "contexts": [], "clusters": [], "users": []}
    for name, file in kubeconfigs.items():
        own = json.loads(file.read_text())
        config["contexts"].append({"name": name, "context": {"cluster": name, "user": name}})
        config["clusters"].append(own["clusters"][0] | {"name": name})
        config["users"].append(own["users"][0] | {"name": name})
    path.write_text(json.dumps(config))
    return path


def _write_certificate(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "site.crt").write_bytes(certificate.public_bytes(pem))
    plain = serialization.NoEncryption()
    (folder / "site.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, plain))
    return folder / "site.crt", folder / "site.key"
