"""What makes two states of a CRD the same one."""

from seatrial.model.crd import API_VERSION, KIND, Crd
from seatrial.model.document import Json, canonical, mapping
from seatrial.model.ownership import LAST_APPLIED
from seatrial.upgrade.formats.plan import digest_of
from seatrial.upgrade.objects.content import marks_of

ABSENT = "absent"


def spec_digest(crd: Crd | None) -> str:
    """Of a CRD that a server has defaulted. Where its webhook is, and its authority, operators fill in themselves."""
    if crd is None:
        return ABSENT
    return digest_of(canonical(crd.spec | {"conversion": crd.has_webhook}))


def portable(crd: Crd, has_authority: bool = True) -> Json:
    """As a plan embeds it."""
    marks = marks_of(crd.data)
    marks["annotations"] = {key: value for key, value in marks["annotations"].items() if key != LAST_APPLIED}
    metadata = {"name": crd.name} | {key: value for key, value in marks.items() if value}
    spec = crd.spec if has_authority else with_authority(crd.spec, None)
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}


def authority_of(spec: Json) -> str | None:
    return mapping(mapping(mapping(spec.get("conversion")).get("webhook")).get("clientConfig")).get("caBundle")


def with_authority(spec: Json, authority: str | None) -> Json:
    webhook = mapping(mapping(spec.get("conversion")).get("webhook"))
    if not webhook:
        return spec
    client = {key: value for key, value in mapping(webhook.get("clientConfig")).items() if key != "caBundle"}
    client |= {"caBundle": authority} if authority else {}
    return spec | {"conversion": spec["conversion"] | {"webhook": webhook | {"clientConfig": client}}}


def changes_nothing(old: Crd, new: Crd) -> bool:
    """False if in doubt: the server then finds that there is nothing to write."""
    before, after = marks_of(old.data), marks_of(new.data)
    return _defaulted(old) == _defaulted(new) and all(after[key].items() <= before[key].items() for key in after)


def _defaulted(crd: Crd) -> Json:
    names = {"singular": crd.kind.lower(), "listKind": f"{crd.kind}List"} | crd.spec["names"]
    return {"conversion": {"strategy": "None"}, "preserveUnknownFields": False} | crd.spec | {"names": names}
