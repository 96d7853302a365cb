"""What a run has shown, derived from its plan and its journal alone, so that `apply` and `report` say the same."""

from seatrial.installers.manifests import BACKUP_LABEL, backed_up
from seatrial.installers.selection import step_name
from seatrial.model.document import Json
from seatrial.model.findings import CheckCount
from seatrial.model.install_plan import InstallPlan, digest_of_images
from seatrial.model.ledger import Ledger
from seatrial.model.rules.upgrade import OPERATOR_UNVERIFIED
from seatrial.model.text import join_names
from seatrial.upgrade.execution.operator_steps import OPERATOR_CHECK
from seatrial.upgrade.execution.own_checks import LOG
from seatrial.upgrade.execution.run import APPLY
from seatrial.upgrade.formats.plan import Action, Hop, Order
from seatrial.upgrade.formats.record import Record, RunStatus

DELIVERY, STOP = "operatorDelivery", "operatorStop"
_WHEN = "Once you will no longer roll back"
_MAY_BE_OLD = "The operator that reconciles these objects may still be the old one."
_NO_SIGN = (
    "Nothing shows that the new operator reconciles these objects. They look healthy, but no status has been seen to "
    "change since it started, so each may be the old operator's."
)


def ledger_of(record: Record) -> Ledger:
    """It is empty unless the run was applied. A journal without `checked` events shows nothing of the operator."""
    ledger = Ledger()
    if record.status is RunStatus.APPLIED:
        for index, hop in enumerate(record.plan.hops):
            if hop.operator:
                _add_operator_checks(ledger, record, index, hop, hop.operator)
    return ledger


def _add_operator_checks(ledger: Ledger, record: Record, index: int, hop: Hop, install_plan: InstallPlan) -> None:
    state = record.state(index) or {"healthy": {}, "operator": {}}

    def open_pair(check: str, message: str, fix: str = "", crd: str | None = None) -> None:
        finding = OPERATOR_UNVERIFIED.finding(message, fix=fix, crd=crd, variant=f"{check} {index}")
        ledger.open(check, (index, crd), finding)

    doubt = _unseen_delivery(install_plan, state["operator"])
    open_pair(DELIVERY, f"The operator of {hop.release} was not seen to arrive: {doubt}.")
    if not doubt:
        ledger.close(DELIVERY, (index, None))
    if hop.order is Order.STOPPED and not _is_stop_attested(record):
        message = "The plan names no workload of the operator, so nothing was stopped while the objects moved."
        open_pair(STOP, message, "If an operator ran meanwhile, check what it made of the objects.")
        if install_plan.workloads:
            ledger.close(STOP, (index, None))
    checked_crds = [one.crd for one in hop.routes if (one.new or one.copies_to) and state["healthy"].get(one.crd)]
    if not checked_crds:
        message = f"No object was reconciled before, so nothing shows that the operator of {hop.release} works."
        open_pair(
            OPERATOR_CHECK, message, "Check it by hand. Next time, say in spec.reconciled what a healthy object has."
        )
    for name in checked_crds:
        open_pair(OPERATOR_CHECK, _MAY_BE_OLD if doubt else _NO_SIGN, crd=name)
        if record.journal.find("checked", check=OPERATOR_CHECK, hop=index + 1, crd=name) and not doubt:
            ledger.close(OPERATOR_CHECK, (index, name))


def _unseen_delivery(install_plan: InstallPlan, before: Json) -> str:
    if install_plan.by == "hand":
        return "it has no manifests, so a person was to replace it"
    had = {name: digest_of_images(images) for name, images in before.get("images", {}).items()}
    if install_plan.by == "gitops" and install_plan.image_digests.items() <= had.items():
        return "its workloads had the same images before, so nothing showed that the GitOps tool delivered it"
    return ""


def _is_stop_attested(record: Record) -> bool:
    return bool(record.journal.find("run", assumesStopped=True) or record.journal.find("attested"))


def about_operator(checks: dict[str, CheckCount]) -> list[str]:
    if OPERATOR_CHECK not in checks:
        return []
    if checks[OPERATOR_CHECK].is_complete:
        return ["The new operator was seen to reconcile objects of each kind."]
    return ["The new operator is unverified" + (" for some kinds." if checks[OPERATOR_CHECK].checked else ".")]


def attestations(record: Record) -> list[str]:
    """Returns what a person vouched for, and Seatrial did not see."""
    said = []
    for event in record.journal.events:
        who = event.get("user") or "An unknown user"
        if event.get("assumesStopped"):
            said.append(f"{who} attested with --assume-stopped that the operator was stopped.")
        if event.get("assumesSuspended"):
            said.append(f"{who} attested with --assume-suspended that its GitOps owners were suspended.")
        if event["event"] == "attested":
            said.append(f"{who} answered that the operator was stopped.")
    return list(dict.fromkeys(said))


def not_checked(record: Record) -> list[str]:
    if record.status is RunStatus.ROLLED_BACK:
        return ["that the old operator acts again, beyond the status that its objects have"]
    if record.status is RunStatus.APPLIED and not any(hop.operator for hop in record.plan.hops):
        return ["the operator's behaviour, since the release has none"]
    return []


def secrets_in_record(record: Record) -> str:
    printed = f" So may what your checks printed, in {LOG}." if (record.folder / LOG).exists() else ""
    return (
        "The record holds no Secret. Its objects, its CRDs and the operator's old manifests may hold passwords, in "
        f"snapshot.jsonl, objects.jsonl and state-*.json.{printed} {_WHEN}, keep the report, and "
        f"delete the folder {record.folder}."
    )


def secrets_in_cluster(record: Record) -> list[str]:
    """Says where the run has left copies of Secrets, and how to remove them."""
    found = []
    for number, hop in enumerate(record.plan.hops, 1):
        install_plan, state = hop.operator, record.state(number - 1)
        if not (install_plan and state and record.journal.has_begun(APPLY, number - 1, Action.OPERATOR)):
            continue
        for by_helm in (one for one in hop.install_plans if one.by == "helm"):
            selector = f"owner=helm,name={by_helm.release},status in (superseded,failed)"
            namespace = by_helm.storage_namespace or by_helm.namespace
            found.append(
                f"Helm keeps the values and the Secrets of each earlier revision of {by_helm.release}. {_WHEN}: "
                f"kubectl delete secret --namespace {namespace} --selector '{selector}'"
            )
        # A rollback deletes its copies.
        if install_plan.by == "manifests" and record.status is not RunStatus.ROLLED_BACK:
            secrets = backed_up(install_plan, state["operator"])
            selector = f"{BACKUP_LABEL}={step_name(record.id, number)}"
            for namespace in sorted({str(ref.namespace) for ref in secrets}):
                names = join_names(str(ref.name) for ref in secrets if ref.namespace == namespace)
                found.append(
                    f"The namespace {namespace} has a copy of each Secret that was replaced ({names}). {_WHEN}: "
                    f"kubectl delete secret --namespace {namespace} --selector {selector}"
                )
    return list(dict.fromkeys(found))
