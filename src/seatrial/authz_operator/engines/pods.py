"""What the pods of every engine have in common."""

import copy
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from pydantic import BaseModel

from seatrial.authz_operator.engines import ports_of
from seatrial.authz_operator.errors import RefusedError
from seatrial.authz_operator.names import PODS_LABEL, SERVICE_LABEL
from seatrial.authz_operator.revision import CA_BUNDLE, CERTIFICATE, PRIVATE_KEY, TOKEN
from seatrial.authz_operator.sources import DeclaredSources, Files, SourceRef, copied_volumes, credentials
from seatrial.authz_operator.spec import Pod, ServiceSpec, Volume
from seatrial.kube.pod_settings import CONTAINER_SECURITY, POD_SECURITY, SPREAD
from seatrial.model.document import Json

MOUNT = "/etc/seatrial"
POLICY, TLS_CERTIFICATE, TLS_KEY = f"{MOUNT}/policy", f"{MOUNT}/tls/tls.crt", f"{MOUNT}/tls/tls.key"
BYPASSES_GATE = "could change policy without a comparison"
SET_BY_OPERATOR = "is set by the operator"
_FLAG = re.compile(r"--([a-z0-9][\w.-]*)(?:=(.*))?", re.DOTALL).fullmatch
# Long enough for a Service to stop sending new connections to a pod that is ending.
_STOP_DELAY = 5
_OWN_VOLUMES = {"scratch": "/scratch", "revision": MOUNT}
# The other fields of spec.pod are those of a pod's spec.
_NOT_OF_THE_POD_SPEC = {"labels", "annotations", "volumes", "volume_mounts", "sidecars", "ports"}


@dataclass(repr=False)
class PodBuilder:
    """Collects the files of the pods' Secret, and then renders pods that use them."""

    service: str
    namespace: str
    sources: DeclaredSources
    image: str
    files: Files = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    _paths: dict[str, str] = field(default_factory=dict)
    _variables: dict[str, str] = field(default_factory=dict)
    # For each volume that is copied, these are its items in the pods' Secret.
    _copies: dict[str, list[Json]] = field(default_factory=dict)
    # Each is laid over the usual settings of a container, and must succeed before the engine starts.
    init_containers: list[Json] = field(default_factory=list)

    def __post_init__(self) -> None:
        spec, sources = self.spec, self.sources
        _check_mounts(spec.pod)
        copied = copied_volumes(spec)
        salts = [sources.content(reference).salt for reference in [*credentials(spec), *copied.values()]]
        self.files["salt"] = " ".join(["1", *salts]).encode()
        if spec.tls:
            self.add(CERTIFICATE, sources.value(spec.tls.secret, "tls.crt"), path=TLS_CERTIFICATE)
            self.add(PRIVATE_KEY, sources.value(spec.tls.secret, "tls.key"), path=TLS_KEY, is_secret=True)
            self.add(CA_BUNDLE, sources.content(SourceRef("Secret", spec.tls.secret)).files.get("ca.crt", b""))
        if spec.token:
            self.add(TOKEN, sources.value(spec.token.secret, "token").strip(), is_secret=True)
        variables = sources.content(SourceRef("Secret", spec.env.secret)).files if spec.env else {}
        for name, value in sorted(variables.items()):
            if name.upper().startswith(f"{spec.engine.upper()}_") and name != "CERBOS_HUB_CLIENT_SECRET":
                raise refusal(f"The variable {name}", "is a flag in disguise; put it in spec.flags or spec.config")
            self.add(f"env-{name}", value, variable=name, is_secret=True)
        for volume in spec.pod.volumes:
            if volume.name in copied:
                self._copy_volume(volume, copied[volume.name])

    def _copy_volume(self, volume: Volume, reference: SourceRef) -> None:
        source, files = volume.config_map or volume.secret, self.sources.content(reference).files
        assert source
        items = [_as_json(item) for item in source.items] or [{"key": key, "path": key} for key in sorted(files)]
        self._copies[volume.name] = []
        for item in items:
            if item["key"] in files:
                key = f"volume-{len(self.files)}"
                self.add(key, files[item["key"]], is_secret=reference.kind == "Secret")
                self._copies[volume.name].append(item | {"key": key})
            elif not source.optional:
                raise RefusedError("SourceMissing", f"{reference.kind} {reference.name} has no {item['key']}.")

    @property
    def spec(self) -> ServiceSpec:
        return self.sources.spec

    def add(self, key: str, content: bytes, *, path: str = "", variable: str = "", is_secret: bool = False) -> None:
        self.files[key] = content
        if is_secret:
            self.secrets.append(key)
        if path:
            self._paths[key] = path.removeprefix(f"{MOUNT}/")
        if variable:
            self._variables[variable] = key

    def add_policy(self, files: Files) -> None:
        if not files:
            raise RefusedError("InvalidSource", "spec.policy holds no file.")
        for index, (name, content) in enumerate(sorted(files.items())):
            self.add(f"policy-{index}", content, path=f"{POLICY}/{name}", is_secret=bool(self.spec.policy.secret))

    def variables(self, secret: str, without: Iterable[str] = ()) -> list[Json]:
        wanted = {name: key for name, key in self._variables.items() if name not in without}
        fixed = [{"name": name, "value": "/scratch"} for name in ("HOME", "TMPDIR") if name not in wanted]
        return [*fixed, *(from_secret(name, secret, key) for name, key in wanted.items())]

    def template(self, name: str, secret: str, container: Json, *, has_files: bool = True) -> Json:
        """Returns pods labelled as `name`, with `container` laid over the usual settings."""
        pod, labels = self.spec.pod, {SERVICE_LABEL: self.service, PODS_LABEL: name}
        volumes: list[Json] = [{"name": "scratch", "emptyDir": {}}]
        mounts: list[Json] = [{"name": "scratch", "mountPath": "/scratch"}]
        if self._paths and has_files:
            items = [{"key": key, "path": f"files/{path}"} for key, path in self._paths.items()]
            volumes.append({"name": "revision", "secret": {"secretName": secret, "items": items}})
            # A subPath shows plain files where the volume shows links, which engines skip or load twice.
            mounts.append({"name": "revision", "mountPath": MOUNT, "subPath": "files", "readOnly": True})
        volumes += [self._volume(volume, secret) for volume in pod.volumes]
        mounts += map(_as_json, pod.mounts)
        usual = {
            "name": self.spec.engine,
            "image": self.image,
            "env": self.variables(secret),
            "resources": self.spec.resources,
            "securityContext": CONTAINER_SECURITY,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": mounts,
        }
        spec: Json = {"securityContext": POD_SECURITY, "topologySpreadConstraints": [SPREAD]}
        spec |= pod.model_dump(by_alias=True, exclude_defaults=True, exclude=_NOT_OF_THE_POD_SPEC)
        spec["topologySpreadConstraints"] = [
            {"labelSelector": {"matchLabels": labels}} | rule for rule in spec["topologySpreadConstraints"]
        ]
        fixed = {"automountServiceAccountToken": False, "enableServiceLinks": False, "volumes": volumes}
        # As init containers that keep running, sidecars are up before the engine needs them, and let a Job finish.
        sidecars = [
            {"securityContext": CONTAINER_SECURITY, "terminationMessagePolicy": "FallbackToLogsOnError"}
            | _as_json(sidecar)
            | {"restartPolicy": "Always"}
            for sidecar in pod.sidecars
        ]
        if init_containers := [*sidecars, *(usual | one for one in self.init_containers)]:
            fixed["initContainers"] = init_containers
        return {
            "metadata": {"labels": pod.labels | labels, "annotations": pod.annotations},
            "spec": spec | fixed | {"containers": [usual | container]},
        }

    def _volume(self, volume: Volume, secret: str) -> Json:
        declared = {key: value for key, value in _as_json(volume).items() if key != "mountPath"}
        if (items := self._copies.get(volume.name)) is None:
            return declared
        # With no items, it would show the whole Secret.
        if not items:
            return {"name": volume.name, "emptyDir": {}}
        source = declared.get("configMap") or declared["secret"]
        mode = {key: value for key, value in source.items() if key == "defaultMode"}
        return {"name": volume.name, "secret": {"secretName": secret, "items": items} | mode}

    def server(self, args: list[str], probe: Json) -> Json:
        """Returns the container of an engine that serves."""
        ports = ports_of(self.spec.engine)
        own = [{"name": name, "containerPort": port} for name, port in ports.items()]
        further = [_as_json(port) for port in self.spec.pod.ports if port.container_port not in ports.values()]
        check = probe | {"timeoutSeconds": 5}
        return {
            "args": args,
            "ports": [*own, *further],
            "readinessProbe": check | {"periodSeconds": 1, "failureThreshold": 5},
            # Whether it listens, not whether it is well: a restart does not mend a datastore.
            "livenessProbe": {"tcpSocket": {"port": next(iter(ports.values()))}, "failureThreshold": 30},
            "lifecycle": {"preStop": {"sleep": {"seconds": _STOP_DELAY}}},
        }

    def http_probe(self, path: str) -> Json:
        return {"httpGet": {"path": path, "port": "http", "scheme": "HTTPS" if self.spec.tls else "HTTP"}}


def _as_json(model: BaseModel) -> Json:
    return model.model_dump(by_alias=True, exclude_defaults=True)


def _check_mounts(pod: Pod) -> None:
    """Nothing may be laid over the revision's files, and no sidecar may write where the engine keeps its own."""
    declared = {volume.name for volume in pod.volumes}
    for name in sorted(declared & _OWN_VOLUMES.keys()):
        raise refusal(f"The volume name {name}", "is the operator's; choose another")
    for mount in [*pod.mounts, *(mount for sidecar in pod.sidecars for mount in sidecar.volume_mounts)]:
        if mount.name not in declared:
            raise refusal(f"The mount at {mount.mount_path}", f"names {mount.name}, which is not in spec.pod.volumes")
    for mount in pod.mounts:
        path = PurePosixPath(posixpath.normpath("/" + mount.mount_path.lstrip("/")))
        for own in _OWN_VOLUMES.values():
            if path.is_relative_to(own) or PurePosixPath(own).is_relative_to(path):
                raise refusal(f"The mount at {mount.mount_path}", f"overlaps {own}, so it {BYPASSES_GATE}")


def policy_files(template: Json, files: Files) -> Files:
    """Returns what `add_policy` was given, from a stored template and the files of its Secret."""
    items = next(one["secret"]["items"] for one in template["spec"]["volumes"] if one["name"] == "revision")
    folder = f"files/{POLICY.removeprefix(f'{MOUNT}/')}/"
    return {one["path"].removeprefix(folder): files[one["key"]] for one in items if one["path"].startswith(folder)}


def with_files_from(template: Json, secret: str) -> Json:
    """Returns the same pods, with the revision's files from another Secret."""
    changed = copy.deepcopy(template)
    for volume in changed["spec"]["volumes"]:
        if volume["name"] == "revision":
            volume["secret"]["secretName"] = secret
    return changed


def from_secret(variable: str, secret: str, key: str) -> Json:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def image_of(spec: ServiceSpec, default: str, tag: str) -> str:
    image = spec.image or default
    return image if is_pinned(image) else image + tag


def is_pinned(image: str) -> bool:
    return ":" in image.rpartition("/")[2]


def refusal(what: str, why: str) -> RefusedError:
    return RefusedError("SettingRefused", f"{what} {why}.")


def check_flags(flags: list[str], refused: dict[str, str], refused_settings: dict[str, str] | None = None) -> None:
    """The keys of both tables are patterns. Settings are those that `--set` names."""
    for index, flag in enumerate(flags):
        # The message leaves out values, which may be secret.
        if not (match := _FLAG(flag)):
            raise refusal(f"Flag {index + 1}", "is not written as --name or --name=value")
        _check(f"The flag --{match[1]}", match[1], refused)
        if match[1] in ("set", "set-file"):
            if not match[2]:
                raise refusal(f"The flag --{match[1]}", "needs its value after =")
            for setting in re.findall(r"(?:^|,)\s*([^=,]+)=", match[2].replace("\\", "")):
                _check(f"The setting {setting}", setting, refused_settings or {})


def check_config(config: Json, refused: dict[str, str], within: str = "") -> None:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            check_config(value, refused, f"{within}{key}.")
        else:
            _check(f"spec.config.{within}{key}", within + key, refused)


def _check(what: str, name: str, refused: dict[str, str]) -> None:
    if "$" in name:
        raise refusal(what, "has a variable in its name, which could stand for any setting")
    for pattern, why in refused.items():
        if re.fullmatch(rf"({pattern})([.\[].*)?", name, re.IGNORECASE):
            raise refusal(what, why)
