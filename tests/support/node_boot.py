"""Configures and starts the parts of a one-node cluster."""

import json
import secrets
import sys
from pathlib import Path

from tests.support.node_isolation import ADDRESS
from tests.support.node_programs import succeed

API_PORT = 6443
PAUSE_IMAGE = "local/busybox:1"
CHECKOUT = Path(__file__).parents[2]
# Every container sees these, read-only and at the same paths. So an image with no files can run this checkout.
_LENT = ["/lib", "/lib64", "/usr/lib", sys.base_prefix, sys.prefix, CHECKOUT / "src", CHECKOUT / "tests"]


def write_credentials(folder):
    """One certificate is the server's identity and its own authority, and its key signs tokens. Returns the admin's."""
    names = f"subjectAltName=IP:127.0.0.1,IP:{ADDRESS},IP:10.96.0.1,DNS:kubernetes.default.svc"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=node", "-days", "2", "-addext", names]
    succeed("openssl", *request, "-keyout", "node.key", "-out", "node.crt", cwd=folder)
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    return token


def start_control_plane(isolation, flags):
    isolation.start("etcd", "--data-dir=etcd", "--unsafe-no-fsync", "--heartbeat-interval=10", "--election-timeout=50")
    isolation.start(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={ADDRESS}",
        f"--secure-port={API_PORT}",
        "--tls-cert-file=node.crt",
        "--tls-private-key-file=node.key",
        "--token-auth-file=tokens",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=node.key",
        "--service-account-signing-key-file=node.key",
        "--service-cluster-ip-range=10.96.0.0/22",
        "--kubelet-preferred-address-types=InternalIP",
        *flags,
    )


def start_runtime(isolation, programs):
    folder = isolation.folder
    (folder / "network").mkdir()
    bridge = {"type": "bridge", "bridge": "pods", "isDefaultGateway": True, "hairpinMode": True}
    bridge["ipam"] = {"type": "host-local", "subnet": f"{ADDRESS.rpartition('.')[0]}.0/24"}
    _write(folder / "network/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
    (folder / "containerd.toml").write_text(f"""
        version = 2
        root = "{folder}/containerd"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE_IMAGE}"
        disable_apparmor = true
        disable_hugetlb_controller = true
        restrict_oom_score_adj = true
        [plugins."io.containerd.grpc.v1.cri".cni]
        bin_dir = "{programs.network_plugins}"
        conf_dir = "{folder}/network"
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
        runtime_type = "io.containerd.runc.v2"
        base_runtime_spec = "{folder}/container.json"
    """)
    _write(folder / "container.json", _container_defaults())
    isolation.start("containerd", "--config=containerd.toml")


def start_node(isolation, kubeconfig):
    controller = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200"]
    signing = ["--service-account-private-key-file=node.key", "--root-ca-file=node.crt"]
    # A starved machine must not be taken for a dead node.
    isolation.start("kube-controller-manager", *controller, *signing, "--node-monitor-grace-period=10m")
    isolation.start("kube-scheduler", *controller)
    isolation.start(
        "kube-proxy",
        f"--kubeconfig={kubeconfig}",
        "--proxy-mode=nftables",
        # Without it an answer from a pod to a pod crosses the bridge directly, and is not translated back.
        "--masquerade-all",
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
    )
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "featureGates": {"KubeletInUserNamespace": True},
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "localStorageCapacityIsolation": False,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": "/var/lib/volume-plugins",
        "maxPods": 200,
    }
    _write(isolation.folder / "kubelet.json", kubelet)
    isolation.start("kubelet", "--config=kubelet.json", f"--kubeconfig={kubeconfig}", f"--node-ip={ADDRESS}")


def _container_defaults():
    """The runtime adds each container's own settings to these."""

    def mount(target, kind, *options, source=None):
        return {"destination": str(target), "type": kind, "source": str(source or kind), "options": list(options)}

    inert = ("nosuid", "noexec", "nodev")
    mounts = [
        mount("/proc", "proc", *inert),
        mount("/dev", "tmpfs", "nosuid", "mode=755"),
        mount("/dev/pts", "devpts", "nosuid", "noexec", "newinstance", "ptmxmode=0666"),
        mount("/sys", "sysfs", *inert, "ro"),
        *(mount(path, "bind", "rbind", "ro", source=path) for path in _LENT if Path(path).exists()),
    ]
    namespaces = [{"type": kind} for kind in ("pid", "ipc", "uts", "mount", "network")]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {"cwd": "/", "user": {"uid": 0, "gid": 0}, "capabilities": {}},
        "mounts": mounts,
        "linux": {"namespaces": namespaces, "resources": {"devices": [{"allow": False, "access": "rwm"}]}},
    }


def _write(path, data):
    path.write_text(json.dumps(data))
