"""Runs a kubeconfig's credential plugin as kubectl does.

The official loader hides a plugin's login prompt whenever stdout is not a terminal, lets it read a piped source,
and carries on as an anonymous user when it fails.
"""

import base64
import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import orjson

from seatrial.model.document import Json, mapping
from seatrial.model.paths import ANY, find

_SHARED_CLUSTER_KEYS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "certificate-authority-data",
    "proxy-url",
)
_EXTENSION = "client.authentication.k8s.io/exec"


def run_plugin(plugin: Json, cluster: Json) -> tuple[Json, float | None]:
    """The credentials as a kubeconfig user would hold them, and when they expire. Raises ValueError or OSError."""
    command = str(plugin.get("command"))
    is_interactive = plugin.get("interactiveMode") != "Never" and bool(sys.stdin) and sys.stdin.isatty()
    if plugin.get("interactiveMode") == "Always" and not is_interactive:
        raise ValueError(f"{command} needs a terminal on stdin")
    spec: Json = {"interactive": is_interactive}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _described(cluster)
    request = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
    variables = {str(one.get("name")): str(one.get("value") or "") for one in map(mapping, plugin.get("env") or [])}
    try:
        done = subprocess.run(
            [command, *map(str, plugin.get("args") or [])],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": orjson.dumps(request).decode()},
            stdin=None if is_interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except FileNotFoundError:
        raise ValueError(f"{command} is not installed. {plugin.get('installHint') or ''}".strip()) from None
    if done.returncode:
        raise ValueError(f"{command} exited with status {done.returncode}")
    return _credentials(command, done.stdout)


def _credentials(command: str, output: bytes) -> tuple[Json, float | None]:
    try:
        status = mapping(mapping(orjson.loads(output)).get("status"))
    except orjson.JSONDecodeError:
        raise ValueError(f"{command} did not print JSON") from None
    user = {"token": str(status["token"])} if status.get("token") else {}
    if status.get("clientCertificateData") and status.get("clientKeyData"):
        user["client-certificate-data"] = _encoded(str(status["clientCertificateData"]).encode())
        user["client-key-data"] = _encoded(str(status["clientKeyData"]).encode())
    if not user:
        raise ValueError(f"{command} printed neither a token nor a certificate with its key")
    expiry = status.get("expirationTimestamp")
    return user, datetime.fromisoformat(str(expiry)).timestamp() if expiry else None


def _described(cluster: Json) -> Json:
    described = {key: cluster[key] for key in _SHARED_CLUSTER_KEYS if key in cluster}
    if "certificate-authority" in cluster:
        described.setdefault(
            "certificate-authority-data", _encoded(Path(cluster["certificate-authority"]).read_bytes())
        )
    for _, extension in find(cluster, ("extensions", ANY)):
        if mapping(extension).get("name") == _EXTENSION:
            described["config"] = extension.get("extension")
    return described


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()
