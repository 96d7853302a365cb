"""Checks the objects of one CRD against its upgrade. Each object takes these steps:

1. `StaticChecks` finds what follows from the two CRDs alone, such as a version that is no longer served.
2. `prefilter` clears, in batches, the objects that the change cannot harm. Most objects stop here.
3. `crd_upgrade` installs the old CRD, and `baseline` stores the object and notes what works today.
4. `crd_upgrade` installs the new CRD, and `after_upgrade` tries the same again. An object that was never stored,
   because it is new, edited or converted, goes to `creation` instead.
5. `CrdCheck.finish` keeps the issues that are the upgrade's fault, and `findings` turns them into findings.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import orjson

from seatrial.conversion.errors import ConversionError
from seatrial.kube.causes import Cause
from seatrial.kube.concurrency import for_each
from seatrial.model.crd import Crd
from seatrial.model.document import Json, ObjectRef, split_api_version
from seatrial.model.findings import Severity
from seatrial.model.ledger import Ledger
from seatrial.model.managed_fields import owner_versions, version_of
from seatrial.model.paths import find, value_at
from seatrial.model.progress import Progress
from seatrial.model.release import Release
from seatrial.model.rules import objects as rules
from seatrial.model.rules.conversion import CONVERSION_FAILED
from seatrial.model.rules.crds import HELM_DELETES_CRD, HELM_SKIPS_CRD
from seatrial.model.text import join_names
from seatrial.schema.changes import Difference, Effect
from seatrial.schema.compare import renamed_crd
from seatrial.schema.rules.descriptions import notice_applies_to
from seatrial.validation.after_upgrade import check_after_upgrade
from seatrial.validation.baseline import as_stored, take_baseline
from seatrial.validation.checked_object import CheckedObject, Occurrence, dedup_key
from seatrial.validation.crd_upgrade import CrdUpdateResult, CrdUpgrade
from seatrial.validation.creation import (
    NOT_STORED,
    check_against_skipped_crd,
    check_converted,
    check_edited,
    check_new_only,
)
from seatrial.validation.issues import ObjectIssue, Unchecked, refusal_issues, unverified, without_repeats
from seatrial.validation.prefilter import BatchQueue, ChangeFilter, names_matter
from seatrial.validation.sandbox_object import EncodedObject, as_create_request
from seatrial.validation.unchecked import CrdChanges, may_have_placeholder, refused_placeholders, with_placeholders

if TYPE_CHECKING:
    from seatrial.conversion.rules import Converted, Rules

_NO_SHARED_VERSION = (
    "No version is served by both releases. Go through a release that serves both, or convert the manifest with "
    "`seatrial convert` and apply it together with the upgrade."
)
_NO_CONTENT = EncodedObject("", b"{}")
_STAYS_UNCONVERTED = unverified(
    Unchecked.EVERYTHING,
    "It was judged as the rules would leave it, but nothing runs them on a stored object when the CRD is applied.",
    "Upgrade with `seatrial plan`, which converts it. Check without --conversion to see what it loses otherwise.",
)


class CrdCheck:
    """Call `add` for each object, then `flush`, then `run`. The results are then in `objects`."""

    def __init__(
        self,
        upgrade: CrdUpgrade,
        release: Release,
        differences: Sequence[Difference],
        ledger: Ledger,
        is_exhaustive: bool,
    ) -> None:
        old, new = upgrade.old, upgrade.new
        self.upgrade = upgrade
        self.changes = CrdChanges(old, new, differences)
        # An object is dropped from memory as soon as it is known to have nothing to report.
        self.objects: list[CheckedObject] = []
        # This is true once conversion rules turn some object into one of this CRD.
        self.receives_converted = False
        self._ledger, self._differences, self._is_exhaustive = ledger, differences, is_exhaustive
        self._static_checks = old and StaticChecks(old, release, differences, runs_webhook=bool(upgrade.proxy))
        self.despite_conversion = self._static_checks.despite_conversion if self._static_checks else []
        self._helm_skips_crd = any(one.finding.rule == HELM_SKIPS_CRD.name for one in differences)
        self._keeps_kind = bool(old and new and old.kind == new.kind)
        self._change_filter = old and ChangeFilter(old, new if self._keeps_kind else None)
        self._batches = BatchQueue(upgrade)
        self._by_content: dict[bytes, CheckedObject] = {}
        self._runs_webhook = bool(upgrade.proxy) and upgrade.has_webhook
        self._names_matter = self._runs_webhook or names_matter(filter(None, [old, new]))

    @property
    def pending(self) -> list[CheckedObject]:
        """These are the objects that `run` sends to the sandbox one by one."""
        return [checked for checked in self.objects if not checked.is_cleared]

    async def add(self, data: Json, occurrence: Occurrence, is_converted: bool = False) -> CheckedObject:
        """An object that `is_converted` gets only its baseline here, and `ConversionCheck` finishes it."""
        crd = self.upgrade.old or self.upgrade.new
        assert crd
        manifest = orjson.dumps(as_create_request(data, crd))
        stored = orjson.dumps(as_stored(data, crd, self._differences)) if occurrence.is_live else b""
        encoded = EncodedObject(version_of(data), manifest, stored, occurrence.ref.namespace)
        checked = CheckedObject(encoded, [occurrence], [])
        self._ledger.open(occurrence.check, occurrence, occurrence.unchecked_finding)
        if is_converted:
            checked.is_converted = True
            self.objects.append(checked)
        elif not (self._static_checks and self._change_filter and self._is_served_by_old(data)):
            self._add_pending(checked)
        else:
            checked.static_issues = self._static_checks.issues(data, occurrence.is_live)
            is_exact = self._is_exhaustive or self._runs_webhook or checked.is_edited
            versions = None if is_exact else self._change_filter.versions_to_validate(data)
            if versions is None:
                self._add_pending(checked)
            else:
                self._take_batch(await self._batches.add(checked, versions))
        return checked

    async def flush(self) -> None:
        """Waits for the last batch."""
        self._take_batch(await self._batches.flush())
        self._by_content.clear()

    async def cancel(self) -> None:
        """Cancels a batch that is under way, so that a failed run leaves no task behind."""
        await self._batches.cancel()

    async def run(self, progress: Progress) -> None:
        """Upgrades the CRD in the sandbox, and checks each pending object before and after."""
        upgrade, pending = self.upgrade, self.pending

        async def before(checked: CheckedObject) -> None:
            if self._is_served_by_old(checked.encoded.manifest):
                is_stored = checked.needs_full_check and (self._keeps_kind or checked.is_converted)
                checked.baseline = await take_baseline(upgrade, checked.encoded, is_stored)
                checked.needs_full_check |= bool(checked.baseline.refusals)
            progress.advance()

        async def after(checked: CheckedObject) -> None:
            if not checked.is_converted:
                self.finish(checked, await self._check(checked))
            progress.advance()

        if pending or self.receives_converted or upgrade.can_be_refused:
            await upgrade.install_old()
            await for_each(pending, before)
            await upgrade.install_new(self.receives_converted or any(one.needs_full_check for one in pending))
            await for_each(pending, after)

    def finish(self, checked: CheckedObject, issues: list[ObjectIssue]) -> None:
        """Takes all the issues of an object, and closes it in the ledger unless one of them is unverified."""
        if issues or checked.baseline or (self.changes.all and may_have_placeholder(checked)):
            self._record(checked, _caused_by_upgrade(checked, issues))
        checked.baseline = None
        if not any(one.rule.unverified for one in checked.issues):
            for occurrence in checked.occurrences:
                self._ledger.close(occurrence.check, occurrence)

    def issues_of_type(self, ref: ObjectRef) -> list[ObjectIssue]:
        """Returns what follows from an apiVersion and a kind alone."""
        data = {"apiVersion": ref.api_version, "kind": ref.kind}
        if not (self._static_checks and self._is_served_by_old(data)):
            return []
        return [one for one in self._static_checks.issues(data, is_live=False) if not one.rule.unverified]

    def _add_pending(self, checked: CheckedObject) -> None:
        key = dedup_key(checked, self._names_matter)
        if key in self._by_content and not self._is_exhaustive:
            self._by_content[key].occurrences += checked.occurrences
        else:
            self._by_content[key] = checked
            self.objects.append(checked)

    def _take_batch(self, batch: list[CheckedObject]) -> None:
        for checked in batch:
            if not checked.is_cleared:
                self._add_pending(checked)
                continue
            self.finish(checked, checked.static_issues)
            if checked.issues:
                checked.encoded = _NO_CONTENT
                self.objects.append(checked)

    def _is_served_by_old(self, data: Json) -> bool:
        old = self.upgrade.old
        return bool(old and data["kind"] == old.kind and version_of(data) in old.served_versions)

    async def _check(self, checked: CheckedObject) -> list[ObjectIssue]:
        new, version, manifest = self.upgrade.new, checked.encoded.version, checked.encoded.manifest
        is_served = bool(new and manifest["kind"] == new.kind and version in new.served_versions)
        if checked.is_edited and is_served and self.upgrade.outcome is not CrdUpdateResult.NOT_INSTALLED:
            return await self._check_edited(checked)
        if checked.baseline:
            return await self._check_existing(checked)
        if checked.is_edited:
            message, fix = f"Nothing serves {version} after the change.", "Use a version that is served."
            return [ObjectIssue(rules.UNSERVED, message, ("apiVersion",), fix)]
        if is_served:
            return await check_new_only(self.upgrade, manifest, checked.encoded.namespace)
        return [ObjectIssue(rules.ALREADY_INVALID, f"Neither release serves {version}.", ("apiVersion",))]

    async def _check_existing(self, checked: CheckedObject) -> list[ObjectIssue]:
        """Checks an object of a version that is served today."""
        baseline, static_issues = checked.baseline, checked.static_issues
        assert baseline
        if not self._keeps_kind:
            return static_issues
        if self.upgrade.outcome is CrdUpdateResult.NOT_INSTALLED:
            message = "The server refuses its new CRD on an empty cluster too, so nothing would serve it."
            fix = "See the finding about the CRD."
            return [ObjectIssue(rules.UNSERVED, message, ("kind",), fix, unchecked=Unchecked.EVERYTHING)]
        if baseline.conversion_error:
            message = f"The webhook could not take it to the old storage version: {baseline.conversion_error}"
            failure = unverified(Unchecked.OTHER_VERSIONS, message, "Name a webhook that knows both versions.")
            return [*static_issues, failure, NOT_STORED]
        if not checked.needs_full_check:
            return static_issues
        if not baseline.encoded_state:
            return [*static_issues, NOT_STORED]
        return static_issues + await check_after_upgrade(self.upgrade, checked.encoded, baseline)

    async def _check_edited(self, checked: CheckedObject) -> list[ObjectIssue]:
        baseline, manifest = checked.baseline, checked.encoded.manifest
        issues = await check_edited(self.upgrade, manifest, checked.encoded.namespace)
        if self._helm_skips_crd:
            issues += check_against_skipped_crd(manifest, baseline)
        if baseline and (self.upgrade.can_be_refused or self.changes.all):
            # What the old CRD refuses or drops is the edit itself, and no stored object has it.
            existing = checked.static_issues if baseline.refusals else await self._check_existing(checked)
            issues += [
                one for one in existing if one.rule is not rules.DEFAULT_CHANGES or value_at(manifest, one.path) is None
            ]
        return without_repeats(issues)

    def _record(self, checked: CheckedObject, issues: list[ObjectIssue]) -> None:
        """A check that did not run is reported if a change could affect its result, and the object has no error."""
        manifest, version = checked.encoded.manifest, checked.encoded.version
        has_error = any(one.rule.severity is Severity.ERROR for one in issues)
        for issue in issues:
            left_open = self.changes.left_open(issue, version, manifest)
            checked.unchecked = [*checked.unchecked, *left_open]
            if not issue.rule.unverified or issue.unchecked is Unchecked.OTHER_VERSIONS:
                is_reported = True
            elif issue.unchecked is Unchecked.FIELD:
                is_reported = bool(left_open or issue.cause)
            else:
                is_reported = bool(left_open or checked.is_edited) and not has_error
            if is_reported:
                checked.issues.append(issue)


def _caused_by_upgrade(checked: CheckedObject, issues: list[ObjectIssue]) -> list[ObjectIssue]:
    """Replaces the refusals that the old CRD shares, and those of placeholders, by a note about each."""
    baseline, manifest = checked.baseline, checked.encoded.manifest
    notes: list[ObjectIssue] = []
    refusals: list[Cause] = []
    if checked.is_edited:
        # Whatever is wrong with it is the change's own fault.
        refusals = [one.cause for one in issues if one.cause]
    elif baseline and baseline.refusals:
        refusals = baseline.refusals
        issues = [one for one in issues if not baseline.has_refusal(one)]
        notes = refusal_issues(rules.ALREADY_INVALID, "The old CRD refuses it too", refusals[:1])
    if not checked.is_unrendered:
        return notes + issues
    refused = refused_placeholders(manifest, refusals)
    issues = with_placeholders(manifest, refused, issues)
    return issues if refused else notes + issues


class StaticChecks:
    """Finds the issues that follow from the CRDs alone: what is unserved, deprecated, or cannot be tried."""

    def __init__(self, old: Crd, release: Release, differences: Sequence[Difference], runs_webhook: bool) -> None:
        self._old, self._new, self._runs_webhook = old, release.crds.get(old.name), runs_webhook
        is_deleted = any(one.finding.rule == HELM_DELETES_CRD.name for one in differences)
        self._gone = _why_gone(old, release, is_deleted)
        # No conversion saves an object whose CRD is deleted.
        self.despite_conversion = [self._gone] if self._gone and is_deleted else []
        self._deprecations = [one for one in differences if one.effect is Effect.DEPRECATES]

    def issues(self, data: Json, is_live: bool) -> list[ObjectIssue]:
        if self._gone or not self._new:
            return [self._gone] if self._gone else []
        version = version_of(data)
        # A read shows a live object at whichever version was asked for; only its owners' versions say anything.
        owners = owner_versions(data) if is_live else {}
        owners = owners or {version: ""}
        found = [one for name, owner in owners.items() for one in self._of_version(self._new, name, owner)]
        return [*found, *self._deprecated_fields(data, is_live), *self._unverified(self._new, version)]

    def _of_version(self, new: Crd, version: str, owner: str) -> Iterator[ObjectIssue]:
        who = f" {owner} writes it at {version}." if owner else ""
        if version in self._old.served_versions and version not in new.served_versions:
            served = join_names(new.served_versions) or "no version"
            message = f"The new release serves {served}, and not {version}.{who}"
            fix = "" if set(new.served_versions) & set(self._old.served_versions) else _NO_SHARED_VERSION
            yield ObjectIssue(rules.UNSERVED, message, ("apiVersion",), fix, variant=version, version=version)
        for one in self._deprecations:
            if one.node is None and one.old_version == version:
                message = one.finding.message + who
                yield ObjectIssue(rules.USES_DEPRECATED, message, ("apiVersion",), variant=version, version=version)

    def _deprecated_fields(self, data: Json, is_live: bool) -> Iterator[ObjectIssue]:
        for one in self._deprecations:
            if one.node and one.old_version == version_of(data) and one.node.path[:1] != ("status",):
                for path, value in find(data, one.node.path):
                    is_set = value is not None and not (is_live and value == one.node.old.get("default"))
                    if is_set and notice_applies_to(one.finding.message, one.node.new, value):
                        yield ObjectIssue(rules.USES_DEPRECATED, one.finding.message, path)

    def _unverified(self, new: Crd, version: str) -> Iterator[ObjectIssue]:
        old = self._old
        converted_to = {new.storage_version, old.storage_version} if new.has_webhook else set()
        converted_to |= {old.storage_version} if old.has_webhook else set()
        if (others := sorted(converted_to - {version})) and not self._runs_webhook:
            message = f"A conversion webhook takes it between {version} and {join_names(others)}, and did not run here."
            yield unverified(Unchecked.OTHER_VERSIONS, message)


def _why_gone(old: Crd, release: Release, is_deleted_by_helm: bool) -> ObjectIssue | None:
    new = release.crds.get(old.name)
    if is_deleted_by_helm:
        message = "Its CRD leaves the chart's templates, so `helm upgrade` deletes the CRD and this object with it."
        fix = f"Before you upgrade: kubectl annotate crd {old.name} helm.sh/resource-policy=keep"
    elif new is None and (successor := renamed_crd(old, release)):
        message = f"The new release has no {old.name}. It has this kind in the API group {successor.group}."
        fix = "Create the object again in that group; `seatrial convert` can edit the manifest."
    elif new is None:
        message, fix = f"The new release has no {old.name}.", "Move it to what replaces this kind, or delete it."
    elif new.kind != old.kind:
        message, fix = f"The kind becomes {new.kind}.", "`seatrial convert` can edit the manifest."
    else:
        return None
    # Under another kind, the object is not validated against the new schema.
    unchecked = Unchecked.EVERYTHING if new and new.kind != old.kind else None
    return ObjectIssue(rules.UNSERVED, message, ("kind",), fix, unchecked=unchecked)


class ConversionCheck:
    """Checks each object that conversion rules change as they would leave it, and passes on the others untouched."""

    def __init__(self, rules: "Rules | None", crd_checks: Mapping[str, CrdCheck], converts_stored: bool) -> None:
        self._rules, self._converts_stored = rules, converts_stored
        self._by_kind = {(new.group, new.kind): one for one in crd_checks.values() if (new := one.upgrade.new)}
        self._results: list[tuple[CheckedObject, CrdCheck, Converted | ConversionError]] = []

    async def add(self, data: Json, occurrence: Occurrence, crd_check: CrdCheck) -> None:
        result = self._convert(data)
        checked = await crd_check.add(data, occurrence, is_converted=result is not None)
        if result is not None:
            self._results.append((checked, crd_check, result))
            if not isinstance(result, ConversionError) and (target := self._crd_check_of(result.data)):
                target.receives_converted = True

    async def run(self) -> None:
        """Call this once every `CrdCheck` has run, so that each new CRD is in place."""
        await for_each(self._results, self._finish)

    def _convert(self, data: Json) -> "Converted | ConversionError | None":
        try:
            converted = self._rules and self._rules.convert(data)
        except ConversionError as error:
            return error
        return converted if converted and converted.changes else None

    async def _finish(self, entry: "tuple[CheckedObject, CrdCheck, Converted | ConversionError]") -> None:
        checked, crd_check, result = entry
        issues = crd_check.despite_conversion or await self._check(checked, result)
        if checked.encoded.stored_json and not self._converts_stored:
            issues = [*issues, _STAYS_UNCONVERTED]
        crd_check.finish(checked, issues)

    async def _check(self, checked: CheckedObject, result: "Converted | ConversionError") -> list[ObjectIssue]:
        if isinstance(result, ConversionError):
            return [ObjectIssue(CONVERSION_FAILED, f"{result.summary}.", result.path, unchecked=Unchecked.EVERYTHING)]
        target = self._crd_check_of(result.data)
        upgrade = target.upgrade if target else None
        if upgrade and upgrade.new:
            result = replace(result, data=as_create_request(result.data, upgrade.new))
        return await check_converted(upgrade, result, checked.encoded.namespace, checked.baseline)

    def _crd_check_of(self, data: Json) -> CrdCheck | None:
        return self._by_kind.get((split_api_version(data["apiVersion"])[0], data["kind"]))
