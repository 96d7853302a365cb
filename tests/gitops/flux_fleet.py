"""One Flux repository with each behaviour that Seatrial imitates, and one change to it.

`test_flux.py` holds Seatrial to the results below, and `test_real_flux.py` holds Flux's controllers to the same.
"""

import json
import subprocess

from tests.support.crds import INTEGER, STRING, obj, simple_crd
from tests.support.gitops import flux_kustomization, resource, source
from tests.support.sources import write_files
from tests.support.tools import tool

OWN = {"kind": "GitRepository", "name": "flux-system"}
PROBE = """apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
data:
  seen: {{ toJson .Values | quote }}
"""
CRD_POLICIES = {
    "default": {},
    "skip": {"crds": "Skip"},
    "create": {"crds": "Create", "serverSideApply": "disabled"},
    "server-side": {"serverSideApply": "enabled"},
    "replace": {"crds": "CreateReplace"},
}
RENAMES = {
    "release-name": {"releaseName": "renamed"},
    "target": {"targetNamespace": "shop", "releaseName": "target"},
    "storage": {"storageNamespace": "shop"},
}

# This is the data of each ConfigMap after the change.
CONFIG_MAPS = {
    "pre-overlay": {"folder": "folder", "component": "component", "flux": "flux"},
    "variables": {
        "inline": "inline",
        "map": "eu-west",
        "default": "fallback",
        "function": "eu_west",
        "escaped": "${REGION}",
        "unset": "a--b",
    },
    "disabled": {"map": "${REGION}"},
    "no-variables": {"default": "${UNSET:=fallback}"},
    "files": {"seen": {"c": "prod"}},
    "git-files": {"seen": {"a": "1", "b": {"x": "default", "y": "shared"}}},
    "from": {"seen": {"a": "inline", "b": {"x": "target"}, "c": "map", "count": 7, "text": "7", "top": "inline"}},
    "patched": {"seen": {"a": "1", "b": {"x": "default"}}, "added": "second"},
    "preserved": {"seen": {"a": "1", "b": {"x": "default"}, "gone": "old", "set": "new"}},
    "same-version": {"seen": {"a": "1", "b": {"x": "default"}}},
    "revision": {"seen": {"a": "edited", "b": {"x": "default"}}},
}
# The change uninstalls these releases, and installs them again.
REINSTALLED = {*RENAMES, "chart-name", "object-name"}
DELETED_CLAIMS = {"ignored", "pruned", "cascaded", "deleted-by-policy"}
# These are the fields of the CRDs that the cluster has after the change, by the first word of their group.
CRD_FIELDS = {
    "default": {"Widget": ["shape", "size"], "Gadget": ["shape", "size"]},
    "server-side": {"Widget": ["shape", "size"], "Gadget": ["shape", "size"]},
    "skip": {"Widget": ["size"]},
    "create": {"Widget": ["size"], "Gadget": ["shape", "size"]},
    "replace": {"Widget": ["shape", "size"], "Gadget": ["shape", "size"]},
}


def data_of(config_map):
    return {key: json.loads(text) if key == "seen" else text for key, text in config_map.get("data", {}).items()}


def chart(folder, name="probe", version="1.0.0", a="1", **files):
    return {
        f"{folder}/Chart.yaml": {"apiVersion": "v2", "name": name, "version": version},
        f"{folder}/values.yaml": {"a": a, "b": {"x": "default"}},
        f"{folder}/templates/probe.yaml": PROBE,
    } | {f"{folder}/{path}": content for path, content in files.items()}


def publish(folder):
    """Makes `folder` a chart repository."""
    write_files(
        chart("1", **{"prod.yaml": {"c": "prod"}}) | chart("2", version="2.0.0", a="2") | chart("3", "other"), folder
    )
    for arguments in (["package", "1", "2", "3"], ["repo", "index", "."]):
        subprocess.run([tool("helm"), *arguments], cwd=folder, check=True, capture_output=True)


def sync(path, name, **spec):
    return flux_kustomization(path, name, **{"interval": "1h", "prune": True} | spec)


def release(name, chart="probe", version="1.0.0", of_chart=None, **spec):
    published = {"version": version, "sourceRef": {"kind": "HelmRepository", "name": "charts"}}
    template = {"chart": chart} | ({"sourceRef": OWN} if "/" in chart else published) | (of_chart or {})
    spec = {"interval": "1h", "chart": {"spec": template}} | spec
    return {f"releases/{name}.yaml": resource("helm.toolkit.fluxcd.io/v2", "HelmRelease", name, spec=spec)}


def config_map(name, **data):
    return resource("v1", "ConfigMap", name, data=data)


def claim(name, **annotations):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    data = resource("v1", "PersistentVolumeClaim", name, spec=spec)
    data["metadata"]["annotations"] = annotations
    return data


def setting(value, *keys):
    operations = [{"op": "add", "path": f"/data/{key}", "value": value} for key in keys]
    return {"target": {"kind": "ConfigMap"}, "patch": json.dumps(operations)}


def bootstrap(url):
    return [
        source("GitRepository", "flux-system", url=url, interval="1h", ref={"branch": "main"}),
        sync("./cluster", "flux-system"),
    ]


def fleet(url, charts_url, is_changed):
    return (
        _overlays()
        | _deletions(is_changed)
        | _values(is_changed)
        | _upgrades(is_changed)
        | {
            "cluster/git.yaml": bootstrap(url)[0],
            "cluster/sync.yaml": bootstrap(url)[1],
            "cluster/charts.yaml": source("HelmRepository", "charts", url=charts_url, interval="1h"),
            "cluster/releases.yaml": sync("./releases", "releases"),
        }
    )


def _overlays():
    component = {"apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component"}
    variables = {"substitute": {"WHO": "inline"}, "substituteFrom": [{"kind": "ConfigMap", "name": "settings"}]}
    used = {"inline": "${WHO}", "map": "${REGION}", "default": "${UNSET:=fallback}", "function": "${REGION/-/_}"}
    disabled = config_map("disabled", map="${REGION}")
    disabled["metadata"]["annotations"] = {"kustomize.toolkit.fluxcd.io/substitute": "disabled"}
    added = {"components": ["../component"], "patches": [setting("flux", "flux")], "namePrefix": "pre-"}
    return {
        "cluster/overlay.yaml": sync("./overlay", "overlay", **added),
        "overlay/kustomization.yaml": {
            "resources": ["a.yaml"],
            "namePrefix": "own-",
            "patches": [setting("folder", "folder", "flux")],
        },
        "overlay/a.yaml": config_map("overlay", folder="base"),
        "component/kustomization.yaml": component | {"patches": [setting("component", "component", "folder", "flux")]},
        "cluster/settings.yaml": config_map("settings", WHO="map", REGION="eu-west"),
        "cluster/variables.yaml": sync("./variables", "variables", postBuild=variables),
        "variables/a.yaml": config_map("variables", **used, escaped="$${REGION}", unset="a-${EMPTY}-b"),
        "variables/b.yaml": disabled,
        "cluster/no-variables.yaml": sync("./no-variables", "no-variables", postBuild={}),
        "no-variables/a.yaml": config_map("no-variables", default="${UNSET:=fallback}"),
    }


def _deletions(is_changed):
    files = {
        "cluster/claims.yaml": sync("./claims", "claims"),
        "cluster/unpruned.yaml": sync("./unpruned", "unpruned", prune=False),
        "claims/hidden/ignored.yaml": claim("ignored"),
        "claims/hidden/brought-back.yaml": claim("brought-back"),
        "unpruned/a.yaml": claim("stays"),
    }
    removed = {
        "cascaded": {},
        "orphaned": {"deletionPolicy": "Orphan"},
        "deleted-by-policy": {"prune": False, "deletionPolicy": "Delete"},
    }
    files |= {f"{name}/a.yaml": claim(name) for name in removed}
    if is_changed:
        return files | {"claims/.sourceignore": "hidden/\n!hidden/brought-back.yaml\n"}
    return (
        files
        | {f"cluster/{name}.yaml": sync(f"./{name}", name, **spec) for name, spec in removed.items()}
        | {
            "claims/pruned.yaml": claim("pruned"),
            "claims/spared.yaml": claim("spared", **{"kustomize.toolkit.fluxcd.io/prune": "disabled"}),
            "unpruned/b.yaml": claim("unpruned"),
        }
    )


def _values(is_changed):
    entries = {"values.yaml": "a: map\nc: map\n", "word": "target", "number": "7", "quoted": '"7"'}
    targets = {"b.x": "word", "top": "word", "count": "number", "text": "quoted"}
    reference = {"kind": "ConfigMap", "name": "values"}
    references = [reference, *(reference | {"valuesKey": key, "targetPath": path} for path, key in targets.items())]
    renderers = [{"kustomize": {"patches": [setting(word, "added")]}} for word in ("first", "second")]
    kept = {"values": {"set": "new"}, "version": "2.0.0"} if is_changed else {"values": {"gone": "old"}}
    return (
        {"releases/values.yaml": config_map("values", **entries), "shared.yaml": {"b": {"y": "shared"}}}
        | chart("charts/plain")
        | chart("charts/edited", a="edited" if is_changed else "1")
        | release("files", of_chart={"valuesFiles": ["prod.yaml"]})
        | release("git-files", "charts/plain", of_chart={"valuesFiles": ["charts/plain/values.yaml", "shared.yaml"]})
        | release("from", valuesFrom=references, values={"a": "inline", "b": {"x": "inline"}, "top": "inline"})
        | release("patched", postRenderers=renderers)
        | release("preserved", upgrade={"preserveValues": True}, **kept)
        | release("same-version", "charts/edited")
        | release("revision", "charts/edited", of_chart={"reconcileStrategy": "Revision"})
    )


def _upgrades(is_changed):
    files = release("chart-name", "other" if is_changed else "probe")
    files |= release("new-name" if is_changed else "object-name")
    for name, spec in RENAMES.items():
        files |= release(name, **spec) if is_changed else release(name)
    schema = obj(size=INTEGER, shape=STRING) if is_changed else obj(size=INTEGER)
    for name, policy in CRD_POLICIES.items():
        kinds = ("Widget", "Gadget") if is_changed else ("Widget",)
        crds = {f"crds/{kind}.yaml": simple_crd(schema, kind=kind, group=f"{name}.flux.test") for kind in kinds}
        files |= chart(f"charts/{name}", name, "2.0.0" if is_changed else "1.0.0", **crds)
        files |= release(name, f"charts/{name}", upgrade=policy)
    return files


def replace_files(repository, files):
    repository.git("rm", "-r", "--quiet", "--ignore-unmatch", ".")
    write_files(files, repository.root)
