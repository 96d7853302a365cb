"""Keeps a CRD's labels, annotations and webhook URL out of the plan, and reads them again for `apply`.

Any of them may hold a Helm value, so only those stay that are known to be public. The CRDs that are installed today
need no second reading: no step writes them from the plan, and a rollback takes them from the record.
"""

import re
from dataclasses import replace
from pathlib import Path

from seatrial.installers.pinned_inputs import PinnedInputs, copy_chart, with_installed_values
from seatrial.kube.client import Client
from seatrial.kube.helm_releases import fingerprint, revisions
from seatrial.model.crd import Crd, CrdDelivery
from seatrial.model.document import RELEASE_NAME, RELEASE_NAMESPACE, Json, as_dict, canonical, digest_of
from seatrial.model.errors import InputError
from seatrial.model.paths import value_at
from seatrial.model.release import Release
from seatrial.model.rules.upgrade import CLUSTER_DIFFERS, PIN_CHANGED
from seatrial.model.source import ManifestSource, SourceForm, SourceOptions
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.rewrite.content import labels_and_annotations
from seatrial.upgrade.formats.plan import FurtherRelease, Hop, Plan, WithheldCrds
from seatrial.upgrade.formats.upgrade_file import UpgradeFile
from seatrial.upgrade.planning.helm_release import InstalledRelease
from seatrial.upgrade.planning.hops import as_installed
from seatrial.upgrade.planning.inputs import PlanInputs, read_release, with_further_crds
from seatrial.upgrade.preflight import pinned_upgrade_file, require_pinned

_APPROVAL = "api-approved.kubernetes.io"
_VERSION = re.compile(r"v?\d+(\.\d+){1,2}(-(alpha|beta|rc)[.\d]*)?")
_URL = ("spec", "conversion", "webhook", "clientConfig", "url")


def withhold(plan: Plan, inputs: PlanInputs, request: UpgradeFile) -> Plan:
    """Returns the plan as it may be written."""
    crds = plan.crds | {route.old: _public(plan.crds[route.old]) for route in plan.hops[0].routes if route.old}
    hops = []
    for hop, release, source in zip(plan.hops, inputs.releases, request.sources[1:], strict=True):
        withheld, chosen = {}, with_further_crds(release, inputs.further).crds
        for name, key in _new_keys(hop).items():
            whole = plan.crds[key]
            is_from_chart = release.chart or chosen[name] is not release.crds.get(name)
            is_template = is_from_chart and chosen[name].delivery is not CrdDelivery.CRDS_FOLDER
            has_login = re.search("[@?#]", str(value_at(whole, _URL)))
            if (is_template or source.form is SourceForm.KUSTOMIZE or has_login) and _public(whole) != whole:
                crds[key], withheld[name] = _public(whole), whole
        further = [
            planned.model_copy(update={"withheld": _pinned(withheld, chosen, one.release, one.installed, one.options)})
            for planned, one in zip(hop.further or [], inputs.further, strict=True)
        ]
        own = _pinned(withheld, chosen, release, inputs.installed, inputs.options)
        hops.append(hop.model_copy(update={"withheld": own, "further": further or None}))
    return plan.model_copy(update={"crds": crds, "hops": hops})


def _pinned(
    withheld: dict[str, Json],
    chosen: dict[str, Crd],
    release: Release,
    installed: InstalledRelease | None,
    options: SourceOptions,
) -> WithheldCrds | None:
    """Says how to read again those of the withheld CRDs that were chosen from this release."""
    own = {name: whole for name, whole in withheld.items() if chosen[name] is release.crds.get(name)}
    if not own:
        return None
    values_from = installed if release.chart and release.chart.values.installed else None
    return WithheldCrds(
        crds=list(own),
        # A chart may render a time or a random value, so its inputs are pinned, and not what comes out.
        pins=release.pins if release.chart else _digests(own),
        api_versions=list(options.api_versions) if release.chart else [],
        release=options.release,
        installed=fingerprint(values_from.record) if values_from else None,
        storage_namespace=values_from.storage_namespace if values_from else None,
    )


async def read_withheld(client: Client, plan: Plan, path: Path, scratch: Path) -> dict[str, Json]:
    """Returns those CRDs whole, by key. Raises UpgradeStoppedError unless their sources are what was signed."""
    if not any(hop.withholds_crds for hop in plan.hops):
        return {}
    request, last = pinned_upgrade_file(plan, path), plan.hops[-1]
    parts: list[tuple[Hop, Hop | FurtherRelease]] = [(hop, hop) for hop in plan.hops]
    parts += [(last, one) for one in last.further or []]
    sources = [*request.sources[1:], *request.further_sources]
    found: dict[str, Json] = {}
    for index, ((hop, part), source) in enumerate(zip(parts, sources, strict=True)):
        try:
            found |= await _read_part(client, plan, hop, part, source, scratch / f"crds-{index}", request.path.parent)
        except InputError as error:
            message = f"What {part.release} pins cannot be read: {error}"
            raise UpgradeStoppedError(PIN_CHANGED.finding(message)) from None
    return found


async def _read_part(
    client: Client, plan: Plan, hop: Hop, part: Hop | FurtherRelease, source: ManifestSource, scratch: Path, base: Path
) -> dict[str, Json]:
    if not (withheld := part.withheld):
        return {}
    source = source.through(plan.mirrors or {})
    copy = copy_chart(source, scratch, base) if source.form is SourceForm.HELM else PinnedInputs()
    if copy.chart:
        require_pinned(part.release, withheld.pins, copy.pins)
        if withheld.installed:
            copy = replace(copy, chart=with_installed_values(copy.chart, await _helm_record(client, withheld)))
    options = SourceOptions(
        kube_version=plan.cluster.kubernetes, api_versions=tuple(withheld.api_versions), release=withheld.release
    )
    release = read_release(source, copy, options, base)
    read = {
        name: as_installed(crd, hop.install_plans).data for name, crd in release.crds.items() if name in withheld.crds
    }
    if not copy.chart:
        require_pinned(part.release, withheld.pins, _digests(read))
    whole = {}
    for name, key in _new_keys(hop).items():
        if name in read:
            # The schema stays the one that was signed.
            whole[key] = _with_url(plan.crds[key], value_at(read[name], _URL)) | {"metadata": read[name]["metadata"]}
        elif name in withheld.crds:
            raise UpgradeStoppedError(PIN_CHANGED.finding(f"{part.release} no longer has this CRD.", crd=name))
    return whole


async def _helm_record(client: Client, withheld: WithheldCrds) -> Json:
    assert withheld.release and withheld.storage_namespace
    for revision in reversed(await revisions(client, withheld.storage_namespace, withheld.release[1])):
        record = await revision.read(client)
        if fingerprint(record) == withheld.installed:
            return record
    raise UpgradeStoppedError(CLUSTER_DIFFERS.finding("Helm no longer has the revision whose values the plan keeps."))


def _new_keys(hop: Hop) -> dict[str, str]:
    return {route.crd: route.new for route in hop.routes if route.new and route.changes_crd}


def _digests(crds: dict[str, Json]) -> dict[str, str]:
    return {name: digest_of(canonical(data)) for name, data in crds.items()}


def _public(crd: Json) -> Json:
    metadata = {"name": crd["metadata"]["name"]}
    for part, entries in labels_and_annotations(crd).items():
        kept = {key: value for key, value in entries.items() if _is_public(key, str(value))}
        if _APPROVAL in entries:
            # The sandbox refuses a CRD of a Kubernetes group without it.
            kept[_APPROVAL] = "unapproved, withheld from the plan"
        metadata |= {part: kept} if kept else {}
    return _with_url(crd, "https://withheld.invalid") | {"metadata": metadata}


def _is_public(key: str, value: str) -> bool:
    if key.endswith(("/version", "/bundle-version")):
        # The plan's title shows it.
        return bool(_VERSION.fullmatch(value))
    return key in (RELEASE_NAME, RELEASE_NAMESPACE) or (key, value) == ("app.kubernetes.io/managed-by", "Helm")


def _with_url(crd: Json, url: object) -> Json:
    """Leaves a CRD alone that has no URL."""
    conversion = as_dict(crd["spec"].get("conversion"))
    webhook = as_dict(conversion.get("webhook"))
    if "url" not in as_dict(webhook.get("clientConfig")):
        return crd
    webhook = webhook | {"clientConfig": webhook["clientConfig"] | {"url": url}}
    return crd | {"spec": crd["spec"] | {"conversion": conversion | {"webhook": webhook}}}
