"""Builds GitOps repositories, with the objects of Flux and Argo CD, and serves them over HTTP."""

import json
import subprocess
from pathlib import Path

from seatrial.gitops.change import open_change
from seatrial.model.progress import Progress
from seatrial.model.source import SourceOptions
from tests.support.sources import write_files
from tests.support.web import Files

WIDGETS = "widgets.example.com"


class Repository:
    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.run(["git", *identity, *arguments], cwd=self.root, check=True, capture_output=True).stdout

    def commit(self, files):
        write_files(files, self.root)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message=change")

    def edit(self, file, old, new):
        """Returns the place of the edit."""
        text = (self.root / file).read_text()
        (self.root / file).write_text(text.replace(old, new))
        return f"{file}:{text[: text.index(old)].count(chr(10)) + 1}"


class GitOverHttp(Files):
    """Files, and git's own server for the repositories among them."""

    def do_GET(self):
        if self.path.endswith("/info/refs?service=git-upload-pack"):
            self._upload_pack("advertisement", b"001e# service=git-upload-pack\n0000", b"", "--advertise-refs")
        else:
            super().do_GET()

    def do_POST(self):
        self._upload_pack("result", b"", self.rfile.read(int(self.headers["Content-Length"])))

    def _upload_pack(self, kind, prefix, request, *flags):
        folder = Path(self.directory, *self.path.split("/")[1:3])
        command = ["git", "upload-pack", "--stateless-rpc", *flags, folder]
        answer = subprocess.run(command, input=request, capture_output=True).stdout
        self.send_response(200)
        self.send_header("Content-Type", f"application/x-git-upload-pack-{kind}")
        self.end_headers()
        self.wfile.write(prefix + answer)


def operator_chart(folder, version, crd):
    return {
        f"{folder}/Chart.yaml": f"apiVersion: v2\nname: widgets\nversion: {version}\n",
        f"{folder}/values.yaml": "crds: false\n",
        f"{folder}/with-crds.yaml": "crds: true\n",
        f"{folder}/templates/crds.yaml": f"{{{{ if .Values.crds }}}}\n{json.dumps(crd, indent=1)}\n{{{{ end }}}}\n",
    }


def resource(api_version, kind, name="widgets", **rest):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": "system"}} | rest


def source(kind, name="widgets", **spec):
    return resource("source.toolkit.fluxcd.io/v1", kind, name, spec=spec)


def helm_release(version="1.0.0", **spec):
    chart = {"chart": "widgets", "version": version, "sourceRef": {"kind": "HelmRepository", "name": "widgets"}}
    given = {} if "chartRef" in spec else {"chart": {"spec": chart}}
    values = {} if "valuesFrom" in spec else {"values": {"crds": True}}
    return resource("helm.toolkit.fluxcd.io/v2", "HelmRelease", spec=given | values | spec)


def flux_kustomization(path, name="widgets", source="flux-system", **spec):
    spec = {"path": path, "sourceRef": {"kind": "GitRepository", "name": source}} | spec
    return resource("kustomize.toolkit.fluxcd.io/v1", "Kustomization", name, spec=spec)


def application(*sources, name="widgets"):
    spec = {"source": sources[0]} if len(sources) == 1 else {"sources": list(sources)}
    return resource("argoproj.io/v1alpha1", "Application", name, spec=spec)


def umbrella(repository, version="1.0.0"):
    dependency = {"name": "widgets", "version": version, "repository": repository}
    return {"apiVersion": "v2", "name": "umbrella", "version": "0.1.0", "dependencies": [dependency]}


def change_since(reference="HEAD", **settings):
    with open_change(reference, SourceOptions(**settings), Progress()) as change:
        return change


def objects_of(change, kind="Widget"):
    """The distinct objects of one kind that were rendered, in any cluster."""
    found = (one.document for cluster in change.clusters.values() for one in cluster.objects.deployed)
    return list({(str(one.data), one.origin.start): one for one in found if one.data["kind"] == kind}.values())


def fields_of(change):
    """The fields of each changed CRD before and after, or None where there is no such CRD."""
    return [
        tuple(crd and sorted(crd.schema("v1")["properties"]["spec"]["properties"]) for crd in (pair.old, pair.new))
        for pair in change.pairs
    ]


def warnings_of(change):
    return [f"{finding.location} {finding.message}" for finding in change.ledger.findings()]


LOSES_COLOUR = [(["colour", "size"], ["size"])]
