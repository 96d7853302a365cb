"""Flux's real controllers sync a repository to what Seatrial predicts, and are the owner that `apply` waits for."""

import shlex
import threading

import pytest

from seatrial.kube.resources import CRDS, Resource
from tests.gitops import flux_fleet as fleet
from tests.support.cluster import path_of
from tests.support.deployments import DEPLOYMENTS, deployment
from tests.support.flux import KUSTOMIZATIONS, running_flux
from tests.support.gitops import GitOverHttp, Repository, source
from tests.support.inventory import installer_of
from tests.support.upgrades import NEW, OLD, REPLICATED, SIZED, World, errors, succeeded
from tests.support.waiting import eventually
from tests.support.web import serving
from tests.upgrade import reverters

pytestmark = pytest.mark.long
CONFIG_MAPS, CLAIMS = Resource("", "v1", "configmaps"), Resource("", "v1", "persistentvolumeclaims")


@pytest.fixture(scope="module")
def flux():
    with running_flux() as running:
        yield running


@pytest.fixture
def served(tmp_path):
    """A repository, and the address of the site that has it at /acme/fleet."""
    repository = Repository(tmp_path / "site" / "acme" / "fleet")
    with serving(GitOverHttp, folder=tmp_path / "site") as server:
        yield repository, server.url


def test_the_controllers_do_what_is_predicted(flux, served, tmp_path):
    repository, site = served
    url = f"{site}/acme/fleet"
    fleet.publish(tmp_path / "site")
    repository.commit(fleet.fleet(url, site, is_changed=False))
    git, sync = fleet.bootstrap(url)
    flux.server.request("POST", "/apis/source.toolkit.fluxcd.io/v1/namespaces/system/gitrepositories", git).require(
        "add"
    )
    flux.server.apply(sync)
    flux.sync(repository)

    def by_name(resource):
        found = flux.items(resource)
        return {one["metadata"]["name"]: one for one in found if "deletionTimestamp" not in one["metadata"]}

    uids = {name: one["metadata"]["uid"] for name, one in by_name(CONFIG_MAPS).items()}
    claims = by_name(CLAIMS).keys()
    fleet.replace_files(repository, fleet.fleet(url, site, is_changed=True))
    repository.commit({})
    flux.sync(repository)

    def outcome():
        maps, crds = by_name(CONFIG_MAPS), {}
        for crd in (one["spec"] for one in flux.items(CRDS) if one["spec"]["group"].endswith(".flux.test")):
            fields = crd["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
            crds.setdefault(crd["group"].partition(".")[0], {})[crd["names"]["kind"]] = sorted(fields)
        return (
            {name: fleet.data_of(maps.get(name, {})) for name in fleet.CONFIG_MAPS},
            {name for name, uid in uids.items() if uid not in {one["metadata"]["uid"] for one in maps.values()}},
            claims - by_name(CLAIMS).keys(),
            crds,
        )

    # A chart from git is packed a moment after its Kustomization is applied.
    eventually(
        lambda: outcome()[0]["revision"] == fleet.CONFIG_MAPS["revision"] and "Gadget" in outcome()[3]["replace"]
    )
    flux.sync(repository)
    assert outcome() == (fleet.CONFIG_MAPS, fleet.REINSTALLED, fleet.DELETED_CLAIMS, fleet.CRD_FIELDS)
    # The stand-in marks objects as the real controllers do.
    for name, kind, owner in (("variables", "Kustomization", "variables"), ("files", "HelmRelease", "files")):
        marks = reverters.flux_marks(kind, owner, "system")["labels"]
        assert marks.items() <= by_name(CONFIG_MAPS)[name]["metadata"]["labels"].items()


def test_apply_refuses_until_flux_is_suspended_and_then_waits_for_it(flux, served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (repository, site), world = served, World(flux.server, "owned.upgrade.test", tmp_path)
    repository.commit({"operator/crd.yaml": world.crd({OLD: SIZED}), "operator/a.yaml": deployment("operator", "1")})
    git = source("GitRepository", "owned", url=f"{site}/acme/fleet", interval="1h", ref={"branch": "main"})
    flux.server.request("POST", "/apis/source.toolkit.fluxcd.io/v1/namespaces/system/gitrepositories", git).require(
        "add"
    )
    sync = fleet.sync("./operator", "operator", source="owned")
    flux.server.apply(sync)
    flux.sync(repository, "owned")

    def operator():
        return flux.server.request("GET", DEPLOYMENTS.path("shop", "operator")).body

    def image():
        return operator()["spec"]["template"]["spec"]["containers"][0]["image"]

    # As the stand-in does, it reverts an edit under the same manager's name.
    flux.server.apply(deployment("operator", "9"), "kubectl")
    flux.reconcile(KUSTOMIZATIONS, "operator")
    eventually(lambda: image() == "local/widgets:1")
    assert reverters.MANAGER in {entry["manager"] for entry in operator()["metadata"]["managedFields"]}

    assert installer_of(flux.server, world.name) == ("Flux", "system/operator")

    world.fill([1, 2]).describe(world.crd({NEW: REPLICATED}), deployment("operator", "2")).planned()
    refused = world.run("apply")
    assert errors(refused) == {("owner-would-revert", None, None)}
    flux.run(*shlex.split(refused.json()["findings"][0]["fix"].rpartition("flux ")[2]))
    assert reverters.SUSPENDED.items() <= flux.server.request("GET", path_of(sync)).body["spec"].items()

    def deliver():
        journal = world.record / "journal.jsonl"
        eventually(lambda: journal.exists() and '"step":"operator"' in journal.read_text(), "the operator's step")
        # The objects are converted by now, and the person commits the release.
        repository.commit(
            {"operator/crd.yaml": world.crd({NEW: REPLICATED}), "operator/a.yaml": deployment("operator", "2")}
        )
        flux.run("reconcile", "source", "git", "owned", "--namespace=system")
        flux.run("resume", "kustomization", "operator", "--namespace=system", "--wait=false")

    person = threading.Thread(target=deliver)
    person.start()
    succeeded(world.run("apply"))
    person.join()
    assert image() == "local/widgets:2"
    assert world.specs() == {f"w{size}": (NEW, {"replicas": size, "note": f"note {size}"}) for size in (1, 2)}
