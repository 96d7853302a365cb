"""`check --changed-since` in a Flux repository of many releases, against `check` of one of them alone.

Each release has a chart, a folder and a Kustomization of its own. The bumped chart has a CRD that gains a field.
"""

import io
import json
import os
import tarfile
import tempfile
from pathlib import Path

from benchmarks.measuring import Targets, medians, timed_seatrial
from tests.support.crds import INTEGER, STRING, manifest, obj, simple_crd
from tests.support.deployments import deployment
from tests.support.gitops import Repository, flux_kustomization, helm_release, source
from tests.support.sources import write_files
from tests.support.tools import path_with
from tests.support.web import Files, serving

RELEASES, ROUNDS = int(os.environ.get("RELEASES", 200)), int(os.environ.get("ROUNDS", 3))
SCHEMAS = {"1.0.0": obj(size=INTEGER), "1.1.0": obj(size=INTEGER, shape=STRING)}


def publish(site, count):
    charts = [(f"app-{number}", "1.0.0") for number in range(count)] + [("widgets", version) for version in SCHEMAS]
    entries = {}
    for name, version in charts:
        metadata = {"apiVersion": "v2", "name": name, "version": version}
        files = {"Chart.yaml": metadata, "templates/deployment.yaml": deployment(name, version)}
        if name == "widgets":
            files["templates/crd.yaml"] = simple_crd(SCHEMAS[version])
        with tarfile.open(site / f"{name}-{version}.tgz", "w:gz") as archive:
            for path, data in files.items():
                member, content = tarfile.TarInfo(f"{name}/{path}"), json.dumps(data, indent=1).encode()
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        entries.setdefault(name, []).append(metadata | {"urls": [f"{name}-{version}.tgz"]})
    write_files({"index.yaml": {"apiVersion": "v1", "entries": entries}}, site)


def fleet(folder, count, url):
    files = {
        "README.md": "A fleet.\n",
        "cluster/sync.yaml": flux_kustomization("./cluster", "flux-system"),
        "cluster/charts.yaml": source("HelmRepository", url=url),
        "cluster/shop.yaml": flux_kustomization("./shop", "shop"),
        "shop/basket.yaml": manifest({"size": 1}),
    }
    for name in ["widgets", *(f"app-{number}" for number in range(count - 1))]:
        release = helm_release(values={})
        release["metadata"]["name"] = release["spec"]["chart"]["spec"]["chart"] = name
        files[f"cluster/{name}.yaml"] = flux_kustomization(f"./apps/{name}", name, targetNamespace="system")
        files[f"apps/{name}/kustomization.yaml"] = {"resources": ["release.yaml"]}
        files[f"apps/{name}/release.yaml"] = release
    repository = Repository(folder)
    repository.commit(files)
    return repository


def main(targets, folder):
    (folder / "site").mkdir()
    publish(folder / "site", 10 * RELEASES)
    env = {"PATH": path_with("helm", "kustomize")} | {f"HELM_{one}_HOME": str(folder) for one in ("CACHE", "CONFIG")}
    with serving(Files, folder=folder / "site") as site:

        def check(repository, **more):
            return timed_seatrial("check", "--changed-since=HEAD", cwd=repository.root, env=env | more, statuses=(0,))

        def fetched():
            names = {Path(request).name for request in site.requests}
            site.requests.clear()
            return sorted(name for name in names if ".tgz" in name)

        small, large = (fleet(folder / str(count), count, site.url) for count in (RELEASES, 10 * RELEASES))
        small.edit("README.md", "A", "The")
        run, charts = check(small, SEATRIAL_BIN_DIR="/nonexistent"), fetched()
        targets.show(
            "a change to no manifest starts no server, and fetches no chart", f"{run.seconds:.1f} s", not charts
        )

        small.edit("shop/basket.yaml", '"size": 1', '"size": 2')
        check(small)
        charts = fetched()
        targets.show("an edited object fetches only the chart of its CRD", f"{len(charts)} fetched", len(charts) == 1)

        small.git("checkout", "--quiet", ".")
        for repository in (small, large):
            repository.edit("apps/widgets/release.yaml", "1.0.0", "1.1.0")
        check(small)
        charts = fetched()
        targets.show(
            f"one bump among {RELEASES} releases fetches two charts", f"{len(charts)} fetched", len(charts) == 2
        )

        releases = [f"helm:{site.url}/widgets@{version}" for version in SCHEMAS]
        alone, among, tenfold = medians(
            ROUNDS,
            lambda: timed_seatrial("check", *releases, "-r", "shop", cwd=small.root, env=env, statuses=(0,)).seconds,
            lambda: check(small).seconds,
            lambda: check(large).seconds,
        )
    figures = f"{among:.1f} s against {alone:.1f} s, {among / alone:.2f} times"
    targets.show("it takes at most 1.5 times the check of that release alone", figures, among <= 1.5 * alone)
    figures = f"{tenfold:.1f} s against {among:.1f} s, {tenfold / among:.2f} times"
    targets.show("ten times the repository takes at most ten times as long", figures, tenfold <= 10 * among)


if __name__ == "__main__":
    results = Targets()
    with tempfile.TemporaryDirectory(prefix="seatrial-bench-") as scratch:
        main(results, Path(scratch))
    results.exit()
