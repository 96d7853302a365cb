"""What `apply` and `rollback` say when they end."""

from seatrial.model.findings import Coverage, Gate, Report
from seatrial.upgrade.apply import Execution
from seatrial.upgrade.reports import dependant_report, plan_report, run_report
from seatrial.upgrade.reports.run_status import RunState

_ENDINGS = {
    "applied": "`seatrial report {0}` shows the evidence, and `seatrial rollback {0}` undoes it.",
    "rolled-back": "`seatrial report {0}` shows the evidence.",
}


def report_of(execution: Execution) -> Report:
    return _dry_run_report(execution) if execution.is_dry_run else _run_report(execution)


def _dry_run_report(execution: Execution) -> Report:

    assert execution.plan
    coverage = Coverage(not_checked=execution.not_checked, checks=execution.ledger.counts())
    findings = list({one.id: one for one in execution.findings}.values())
    report = Report(findings, coverage, title=plan_report.title(execution.plan))
    outcome = "would-refuse" if report.fails(Gate.ERROR) else "would-apply"
    if execution.record and execution.record.status == "applied" and outcome == "would-apply":
        outcome = "applied"
    report.outcome, report.extra = outcome.replace("-", " "), {"outcome": outcome, "dryRun": True}
    report.remarks = ["This was a dry run. Nothing was changed."]
    return report


def _run_report(execution: Execution) -> Report:

    plan, record, folder = execution.plan, execution.record, execution.folder
    report = Report(execution.findings, Coverage(checks=execution.ledger.counts()), outcome="refused")
    report.title = plan_report.title(plan) if plan else ""
    report.extra = {"outcome": record.status if record else "refused", "record": str(folder)}
    if not record:
        report.remarks = ["Nothing was changed."]
    elif record.status == "applied" and report.fails(Gate.ERROR):
        report.remarks = ["The upgrade is still in place."]
    else:
        ledger, attested = run_report.ledger_of(record), run_report.attestations(record)
        report.outcome = record.status.replace("-", " ")
        report.findings = report.findings + ledger.findings()
        report.coverage.checks |= ledger.counts()
        report.coverage.not_checked = run_report.not_checked(record)
        report.extra["attested"] = attested
        report.remarks = [*run_report.about_operator(ledger.counts()), *attested]
        if record.status == "applied" and plan_report.unverified_findings(record.plan):
            report.remarks.append(plan_report.accepted_risks(record.plan))
        if record.status == "applied":
            report.remarks += run_report.secrets_in_cluster(record)
        if record.status == "rolled-back":
            report.remarks += dependant_report.after_rollback(record)
        if record.status in _ENDINGS:
            report.remarks.append(_ENDINGS[record.status].format(folder))
        else:
            state = RunState(record)
            report.remarks += [*state.warnings(), *map(str, state.next_commands())]
    return report
