import subprocess

import pytest

from tests.support.gitops import GitOverHttp, Repository, operator_chart
from tests.support.registry import running_registry
from tests.support.sources import NEW, OLD, write_files
from tests.support.tools import path_with, tool
from tests.support.web import serving

RELEASES = {"1.0.0": OLD, "1.1.0": OLD, "2.0.0": NEW}


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_with("helm", "kustomize"))
    made = Repository(tmp_path / "fleet")
    monkeypatch.chdir(made.root)
    return made


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """The operator's releases: as charts in a repository and a registry, as files, and as tags of a git repository."""
    folder = tmp_path_factory.mktemp("site")
    upstream = Repository(folder / "acme" / "widgets")

    def helm(*arguments):
        subprocess.run([tool("helm"), *arguments], cwd=folder, check=True, capture_output=True)

    with serving(GitOverHttp, folder=folder) as server, running_registry(tmp_path_factory.mktemp("registry")) as host:
        server.registry = f"oci://{host}"
        for version, crd in RELEASES.items():
            upstream.commit(operator_chart("chart", version, crd))
            upstream.commit({"crd/widgets.yaml": crd, "crd/kustomization.yaml": "resources: [widgets.yaml]\n"})
            upstream.git("tag", f"v{version}")
            write_files({f"download/v{version}/crds.yaml": crd}, folder)
            helm("package", upstream.root / "chart")
            helm("push", "--plain-http", f"widgets-{version}.tgz", server.registry)
        helm("repo", "index", ".")
        yield server
