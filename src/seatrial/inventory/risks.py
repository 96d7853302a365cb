"""Says what will hurt at an operator's next upgrade, with a command for each risk. It does no I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from seatrial.installers.deletes import KEEP_POLICY
from seatrial.inventory.crds import CrdSummary
from seatrial.inventory.installers import CSVS, HelmRecord, Installers, Key
from seatrial.inventory.operators import Installation
from seatrial.inventory.scan import Scan
from seatrial.kube.helm_releases import SECRETS, last_deployed
from seatrial.kube.owners import Owner, OwnerKind
from seatrial.model.findings import Finding, Rule, Severity
from seatrial.model.paths import value_at
from seatrial.model.rules import inventory, storage
from seatrial.model.text import join_names

_NAMES_SHOWN = 3
_REPLACE_CRDS = '{"spec":{"upgrade":{"crds":"CreateReplace"}}}'
_HELM_RELEASES = "helmreleases.helm.toolkit.fluxcd.io"


@dataclass(frozen=True)
class Risks:
    scan: Scan
    installers: Installers
    installation: Installation
    operator: str

    def findings(self) -> Iterator[Finding]:
        yield from self._dead_webhooks()
        yield from self._stored_versions()
        yield from self._deprecated_versions()
        yield from self._failed_releases()
        yield from self._deleted_by_uninstall()
        yield from self._never_upgraded()

    def _finding(
        self,
        rule: Rule,
        crds: Sequence[CrdSummary],
        message: str,
        command: str,
        fix: str = "",
        severity: Severity | None = None,
        variant: str = "",
    ) -> Finding:
        subject = f"{self.operator} {self.installation.owner} {variant}"
        objects = sum(crd.objects or 0 for crd in crds)
        extra = {"operator": self.operator, "crds": _names(crds), "objects": objects}
        return self.scan.finding(rule, subject, message, command, fix, severity, **extra)

    def _dead_webhooks(self) -> Iterator[Finding]:
        by_service: dict[Key | None, list[CrdSummary]] = defaultdict(list)
        for crd in self.installation.crds:
            if crd.conversion_fails or crd.service_is_down:
                by_service[crd.service].append(crd)
        for service, crds in by_service.items():
            fails = any(crd.conversion_fails for crd in crds)
            effect = "fails, so some reads and writes fail" if fails else "has no ready pod, so conversions will fail"
            where = f" (Service {'/'.join(service)})" if service else ""
            message = f"The conversion webhook{where} of {_listed(crds)} {effect}."
            if service:
                command = self.scan.command("kubectl", "get", "services,endpointslices,pods", "--namespace", service[0])
            else:
                output = "--output=custom-columns=NAME:.metadata.name,URL:.spec.conversion.webhook.clientConfig.url"
                command = self.scan.command("kubectl", "get", "crd", *_names(crds), output)
            severity = None if fails else Severity.WARNING
            yield self._finding(inventory.WEBHOOK_DEAD, crds, message, command, "", severity, str(service))

    def _stored_versions(self) -> Iterator[Finding]:
        if crds := [crd for crd in self.installation.crds if crd.stored_at_removed]:
            message = f"An object of {_listed(crds)} is stored at a version that was removed, so lists fail."
            command = self.scan.command("seatrial", "migrate", *_names(crds))
            yield self._finding(storage.STORED_AT_REMOVED, crds, message, command)
        if crds := [crd for crd in self.installation.crds if len(crd.shape.stored) > 1]:
            old = sorted({version for crd in crds for version in crd.shape.stored if version != crd.shape.storage})
            message = (
                f"status.storedVersions of {_listed(crds)} still has {join_names(old)}, which no release can drop."
            )
            command = self.scan.command("seatrial", "migrate", *_names(crds))
            fix = "Migrate the objects, once you are sure that you will not roll back."
            yield self._finding(storage.OLD_VERSION_STORED, crds, message, command, fix)

    def _deprecated_versions(self) -> Iterator[Finding]:
        if crds := [crd for crd in self.installation.crds if crd.deprecated_users]:
            versions = sorted({version for crd in crds for version in crd.deprecated_users})
            users = sorted({user for crd in crds for names in crd.deprecated_users.values() for user in names})
            use = f"written by {join_names(users)}" if users else "the storage version"
            message = f"The deprecated {join_names(versions)} of {_listed(crds)} is still {use}."
            command = self.scan.command("seatrial", "storage", *_names(crds))
            yield self._finding(inventory.DEPRECATED_IN_USE, crds, message, command)

    def _failed_releases(self) -> Iterator[Finding]:
        one, owner = self.installation, self.installation.owner
        failed: list[tuple[str, str, str, str]] = []
        if one.service_version and one.service_version.has_failed:
            csv = one.service_version
            failed.append((f"The ClusterServiceVersion {csv.name}", CSVS.name, csv.namespace, csv.name))
        if owner and owner.data and _has_failed(owner):
            resource = f"{owner.kind.split()[-1].lower()}s.{str(owner.data['apiVersion']).partition('/')[0]}"
            failed.append((f"The last run of {owner}", resource, owner.namespace, owner.name))
        for subject, resource, namespace, name in failed:
            command = self.scan.command("kubectl", "describe", resource, name, "--namespace", namespace)
            fix = "Read why, and remove the cause before the next upgrade."
            yield self._finding(
                inventory.RELEASE_FAILED, one.crds, f"{subject} failed.", command, fix, variant=resource
            )
        if failed:
            return
        # The CRDs and the controller may be in two releases.
        running = self.installers.releases.get(one.workload.release) if one.workload and one.workload.release else None
        for release in (one.release, None if running is one.release else running):
            if release and release.revisions[-1].status != "deployed":
                yield self._failed_helm_release(release)

    def _failed_helm_release(self, release: HelmRecord) -> Finding:
        newest, deployed = release.revisions[-1], last_deployed(release.revisions)
        message = f"Revision {newest.number} of the Helm release {newest.key} is {newest.status}."
        if newest.is_under_way:
            message += " Unless Helm is still at work, that blocks every upgrade."
        owner = self.installation.owner
        if deployed and not (owner and owner.is_gitops):
            command = self._helm(release, "rollback", newest.release, str(deployed.number))
            fix = "`helm history` says why. Upgrade again without the cause, or go back to the deployed revision."
        else:
            command, fix = self._helm(release, "history", newest.release), "Read why, and install it again."
        crds = self.installation.crds
        return self._finding(inventory.RELEASE_FAILED, crds, message, command, fix, variant=newest.key)

    def _helm(self, release: HelmRecord, *words: str) -> str:
        newest = release.revisions[-1]
        driver = "" if newest.driver == SECRETS else "HELM_DRIVER=configmap "
        return driver + self.scan.command("helm", *words, "--namespace", newest.namespace)

    def _record_of(self, crd: CrdSummary) -> HelmRecord | None:
        return (self.installers.releases.get(crd.release) or self.installation.release) if crd.release else None

    def _is_templated(self, crd: CrdSummary) -> bool:
        record = self._record_of(crd)
        if record and record.is_read:
            return crd.name in record.templated
        owner = self.installation.owner
        is_by_flux = owner is not None and owner.kind is OwnerKind.HELM_RELEASE
        return bool(crd.release and (record or is_by_flux or not self.installers.has_all_releases))

    def _deleted_by_uninstall(self) -> Iterator[Finding]:
        """An upgrade asks the live CRD whether to keep it, and an uninstall asks the stored manifest."""
        by_release: dict[Key, list[CrdSummary]] = defaultdict(list)
        for crd in filter(self._is_templated, self.installation.crds):
            record = self._record_of(crd)
            is_kept = crd.name in record.kept if record and record.is_read else _is_annotated(crd)
            if crd.release and not is_kept:
                by_release[crd.release].append(crd)
        for key, crds in by_release.items():
            name, record, fix = "/".join(key), self._record_of(crds[0]), ""
            is_empty = all(crd.objects == 0 for crd in crds)
            loss = "There are no such objects." if is_empty else "All such objects are deleted too."
            message = f"Uninstalling the Helm release {name} deletes {_listed(crds)}. {loss}"
            bare = [crd.name for crd in crds if not _is_annotated(crd)]
            command = self.scan.command("kubectl", "annotate", "--overwrite", "crd", *bare, f"{KEEP_POLICY}=keep")
            if record and not bare:
                command = self._helm(record, "get", "values", "--all", record.revisions[-1].release)
                fix = f"Uninstall ignores the live {KEEP_POLICY}. Have a value of the chart or a post-renderer set it."
            severity = Severity.INFO if is_empty else None
            yield self._finding(inventory.UNINSTALL_DELETES_CRDS, crds, message, command, fix, severity, name)

    def _never_upgraded(self) -> Iterator[Finding]:
        owner, release = self.installation.owner, self.installation.release
        if not owner or owner.kind not in (OwnerKind.HELM, OwnerKind.HELM_RELEASE):
            return
        # A hook is applied at each upgrade, though it is no part of the manifest.
        outside = [
            crd for crd in self.installation.crds if not (self._is_templated(crd) or "helm.sh/hook" in crd.marks)
        ]
        in_folder = release.in_crds_folder if release else set()
        from_folder = [
            crd
            for crd in outside
            if crd.name in in_folder or (crd.writers & {"helm", "helm-controller"} and not crd.release)
        ]
        apply = self.scan.command("kubectl", "apply", "--server-side", "--force-conflicts")
        message = (
            f"An upgrade of {owner} leaves {_listed(from_folder)} unchanged: Helm ignores the chart's crds/ folder."
        )
        if from_folder and owner.kind is OwnerKind.HELM:
            command = f'helm show crds "${{CHART:?}}" --version "${{VERSION:?}}" | {apply} -f -'
            fix = "Apply the next CRDs before each upgrade. Set CHART and VERSION: Helm records no chart's address."
            yield self._finding(inventory.CRDS_NOT_UPGRADED, from_folder, message, command, fix)
        elif from_folder and owner.data and value_at(owner.data, ("spec", "upgrade", "crds")) != "CreateReplace":
            patch = ("patch", _HELM_RELEASES, owner.name, "--namespace", owner.namespace, "--type=merge", "--patch")
            command = self.scan.command("kubectl", *patch, _REPLACE_CRDS)
            fix = "Set spec.upgrade.crds to CreateReplace, in git too."
            yield self._finding(inventory.CRDS_NOT_UPGRADED, from_folder, message, command, fix)
        # Any other writer is the operator itself, or a job that comes with it.
        by_hand = [crd for crd in outside if crd not in from_folder and (crd.release or _is_by_kubectl(crd))]
        if by_hand:
            message = f"An upgrade of {owner} leaves {_listed(by_hand)} unchanged: its manifest has no such CRD."
            fix = "Apply the next CRDs before each upgrade. Set CRDS to their file or URL."
            command = f'{apply} -f "${{CRDS:?}}"'
            yield self._finding(inventory.CRDS_NOT_UPGRADED, by_hand, message, command, fix, variant="by hand")


def _has_failed(owner: Owner) -> bool:
    if owner.kind is OwnerKind.APPLICATION:
        return value_at(owner.data, ("status", "operationState", "phase")) in ("Failed", "Error")
    conditions = value_at(owner.data, ("status", "conditions")) or ()
    unready = [one for one in conditions if (one.get("type"), one.get("status")) == ("Ready", "False")]
    return any(one.get("reason") not in ("DependencyNotReady", "Progressing") for one in unready)


def _is_annotated(crd: CrdSummary) -> bool:
    return bool(crd.marks.get(KEEP_POLICY) == "keep")


def _is_by_kubectl(crd: CrdSummary) -> bool:
    return any(writer.startswith("kubectl") for writer in crd.writers)


def _names(crds: Sequence[CrdSummary]) -> list[str]:
    return [crd.name for crd in crds]


def _listed(crds: Sequence[CrdSummary]) -> str:
    return join_names(_names(crds), _NAMES_SHOWN)
