"""`plan` and `apply` fetch a release through the mirrors of the settings."""

from tests.support.crds import INTEGER, STRING, obj
from tests.support.deployments import deployment
from tests.support.sources import write_files
from tests.support.upgrades import OLD, succeeded
from tests.support.web import Files, serving


def test_apply_fetches_what_is_pinned_through_the_mirror_that_the_plan_used(world):
    world.has_roles = False
    world.install(world.crd({OLD: obj(size=INTEGER)}), sizes=())
    operator = deployment("operator", "2", namespace="shop")
    operator["spec"]["replicas"] = 0
    with serving(Files, folder=world.folder / "new") as site:
        release = world.crd({OLD: obj(size=INTEGER, note=STRING)}), operator
        world.describe(*release, steps=None, to=f"{site.url}/unreachable/all.yaml")
        settings = {
            "apiVersion": "seatrial.dev/v1",
            "kind": "Settings",
            "mirrors": {f"{site.url}/unreachable": site.url},
        }
        write_files({"settings.yaml": settings}, world.folder)
        world.planned(f"--settings={world.folder / 'settings.yaml'}")
        site.requests.clear()
        succeeded(world.run("apply", "--dry-run"))
        assert set(site.requests) == {"GET /all.yaml"}
