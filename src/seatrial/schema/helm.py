"""What `helm upgrade` does to a CRD, which depends on where the chart keeps it."""

from collections.abc import Iterator

from seatrial.model.crd import Crd, Delivery
from seatrial.model.document import Json
from seatrial.model.release import Release
from seatrial.model.rules.crds import HELM_CANNOT_ADOPT_CRD, HELM_DELETES_CRD, HELM_SKIPS_CRD
from seatrial.schema.claims import Effect
from seatrial.schema.difference import Difference


def helm_traps(old: Release, new: Release) -> Iterator[Difference]:
    for name, before in old.crds.items():
        if is_deleted_by_helm(before, new):
            message = "It leaves the chart's templates, so `helm upgrade` deletes it with all of its objects."
            finding = HELM_DELETES_CRD.finding(message, crd=name, location=new.crds.get(name, before).origin.start)
            yield Difference(finding, Effect.UNSERVES)
    for name, after in new.crds.items():
        installed = old.crds.get(name)
        about: Json = {"crd": name, "location": after.origin.start}
        if after.delivery is Delivery.CRDS_FOLDER and (installed is None or _content(installed) != _content(after)):
            message = "It is new or changed, and lies in the chart's crds/ folder, which `helm upgrade` ignores."
            yield Difference(HELM_SKIPS_CRD.finding(message, **about))
        elif after.delivery is Delivery.TEMPLATE and installed and installed.delivery is Delivery.CRDS_FOLDER:
            message = (
                "It moves from crds/ into the templates, and `helm upgrade` refuses what the release does not own."
            )
            yield Difference(HELM_CANNOT_ADOPT_CRD.finding(message, **about))


def is_deleted_by_helm(installed: Crd, new: Release) -> bool:
    successor = new.crds.get(installed.name)
    leaves = new.is_chart and (successor is None or successor.delivery is not Delivery.TEMPLATE)
    is_kept = installed.annotations.get("helm.sh/resource-policy") == "keep"
    return installed.delivery is Delivery.TEMPLATE and leaves and not is_kept


def _content(crd: Crd) -> object:
    """Without what a server fills in or leaves out, so that an installed CRD equals its file."""
    versions = {name: (v.get("schema"), crd.subresources(name)) for name, v in crd.versions.items()}
    return versions, crd.served_versions, crd.storage_version, crd.has_webhook
