"""Where operators fail. The old operator is the control: what fails under it too is unverified."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from seatrial.installers.deletes import identity
from seatrial.kube import server_errors
from seatrial.model.document import ObjectRef
from seatrial.model.findings import Finding, Rule, Severity
from seatrial.model.rules.operators import OPERATOR_FAILS, OPERATOR_UNVERIFIED, ROLLBACK_FAILS
from seatrial.model.rules.releases import OBJECT_DENIED
from seatrial.model.text import join_names, pluralize
from seatrial.pods.status import PodStatus
from seatrial.rehearsal import logs
from seatrial.rehearsal.health import Health
from seatrial.rehearsal.operators.objects import UserObject
from seatrial.rehearsal.operators.observation import ObjectId, Observation, log_of
from seatrial.rehearsal.operators.settling import newly_failing, silent

# Only the first objects get log lines, since each needs a search of the whole log.
_OBJECTS_WITH_LOG = 50
_IN_A_CLUSTER = "Rehearse it where pods run: `seatrial plan`, with a disposable cluster in rehearsal.context."
_NEEDED_SECRET = re.compile(r"Secret (\S+/\S+)")

# It holds a user, a verb and a resource.
_Request = tuple[str, str, str]


@dataclass(frozen=True)
class FailureReview:
    checked: Mapping[ObjectId, UserObject]
    # These are the two runs of the old operators.
    first: Observation
    control: Observation
    # These are the releases' Secrets that the operators did not get, each as NAMESPACE/NAME.
    withheld: Collection[str]
    redactor: logs.LogRedactor

    def of_control(self) -> list[Finding]:
        """Returns what went wrong under the old operators, apart from single objects."""
        control, findings = self.control, []
        for pod in (*control.failed_hooks, *control.failed_pods):
            message = f"Even under the old release it {self._what_failed(pod)}."
            findings.append(self._unverified_pod(pod, message))
        for user, requests in _by_user(self._forbidden_to_old).items():
            if requests := [one for one in requests if not _is_about_events(one)]:
                message = f"The old operator is forbidden to {_in_words(requests)} too, so that work was not tried."
                fix = "If your cluster grants this outside the release, rehearse in a disposable cluster."
                findings.append(self._about_requests(OPERATOR_UNVERIFIED, control, user, message, fix))
        return [*findings, *self._of_sandbox(control, "old")]

    def unverified_objects(self, refused: Mapping[ObjectId, str]) -> Iterator[tuple[ObjectId, Finding]]:
        """Yields each object that the old operators do not reconcile, or that the server `refused` to create."""
        control = self.control
        errors, unreachable = logs.errors_by_word(control.log), logs.network_errors(control.log)
        stalls = control.activity.calls_pods or bool(unreachable)
        for key, one in self.checked.items():
            log, fix = errors.get(key.name, []), self._fix_for_secrets(key.namespace)
            if key in refused:
                message, log = "It could not be created under the old release.", [refused[key]]
                fix = "See why the old release refuses it. Its webhook may need an object that was not given."
            elif not (message := self._why_not_reconciled(one, log, stalls)):
                continue
            elif control.activity.calls_pods or (logs.network_errors(log) if log else stalls):
                message += " The operator stalls on a pod or a host that it must talk to, and none runs here."
                log, fix = log or unreachable, _IN_A_CLUSTER
            finding = one.finding(OPERATOR_UNVERIFIED, message, fix=fix)
            yield key, self._with_log(finding, logs.relevant_lines(log))

    def _why_not_reconciled(self, one: UserObject, errors: Sequence[str], stalls: bool) -> str:
        """Many kinds never get a status, so it takes a further sign to say that the lack of one is a failure."""
        control, state = self.control, self.control.objects.get(one.key)
        if state is None:
            # Its kind may have no conversion webhook that answers, and then nothing is known of it.
            return "Under the old release it cannot be read." if one.key.resource in control.unreadable else ""
        if (denial := control.denied.get(one.key)) and denial.is_of_edit:
            return "The old release refuses every edit of it too, so the new webhooks were not tried on it."
        if one.key in control.with_status:
            return f"Under the old operator it is {self._conditions(state.failing)} too." if state.failing else ""
        if one.key.resource in self._kinds_with_status:
            return "The old operator writes no status for it, although it does for others of its kind."
        if any(one.crd.kind.lower() in line.lower() for line in errors):
            return "The old operator logs an error for it too, and writes no status."
        is_idle = not (control.with_status or control.with_children)
        if Health({}).has_status(one.crd) and (is_idle or (stalls and one.key in self.first.with_children)):
            return "The old operator writes no status for it either."
        return ""

    @cached_property
    def _kinds_with_status(self) -> set[str]:
        return {key.resource for key in self.first.with_status}

    def after_upgrade(self, seen: Observation) -> list[Finding]:
        findings = self._failures(seen, OPERATOR_FAILS, "new")
        return findings if self._new_failed_pods(seen) else [*findings, *self._denials(seen)]

    def after_rollback(self, seen: Observation) -> list[Finding]:
        return [replace(one, variant=f"rollback {one.variant}") for one in self._failures(seen, ROLLBACK_FAILS, "old")]

    def _failures(self, seen: Observation, rule: Rule, side: str) -> list[Finding]:
        """One cause is given once: a pod that does not run, or a right that it lacks, explains the objects."""
        of_rights = list(self.of_rights(seen, rule, side))
        of_pods = [self._of_pod(pod, rule, side) for pod in self._new_failed_pods(seen)]
        of_objects = [] if of_pods else list(self._of_objects(seen, rule, side))
        causes = [one for one in of_rights if one.severity is rule.severity]
        if causes:
            stuck = {one.object for one in causes} & {one.object for one in of_pods}
            effect = " It does not come up." if stuck else ""
            effect += f" It no longer reconciles {pluralize(len(of_objects), 'object')}." if of_objects else ""
            of_rights = [replace(one, message=one.message + effect) if one in causes else one for one in of_rights]
            of_pods, of_objects = [one for one in of_pods if one.object not in stuck], []
        of_hooks = [] if self.control.failed_hooks else [self._of_pod(one, rule, side) for one in seen.failed_hooks]
        of_sandbox = [] if of_pods else self._of_sandbox(seen, side)
        return [*of_hooks, *of_pods, *of_rights, *of_objects, *of_sandbox]

    def _new_failed_pods(self, seen: Observation) -> list[PodStatus]:
        """A pod under a new name counts only if all of the control's ran, since it may be one that failed there."""
        control = self.control
        running = {identity(pod.workload) for pod in control.pods if pod not in control.failed_pods}
        return [pod for pod in seen.failed_pods if identity(pod.workload) in running or not control.failed_pods]

    def _of_pod(self, pod: PodStatus, rule: Rule, side: str) -> Finding:
        message = f"Under the {side} release it {self._what_failed(pod)}."
        log = logs.without_lines_like(log_of(pod), self.control.log) or log_of(pod)
        lines = logs.relevant_lines(log)
        needed = _NEEDED_SECRET.search(pod.waiting)
        is_new = identity(pod.workload) not in {identity(one.workload) for one in self.control.pods}
        # A Secret that we held back, or the network that a new pod lacks, is no fault of the release.
        is_ours = pod.cannot_run or (needed and needed[1] in self.withheld)
        if is_ours or not self.control.pods or (is_new and logs.network_errors(lines)):
            return self._unverified_pod(pod, message)
        return self._with_log(rule.finding(message, object=pod.workload), lines)

    def _unverified_pod(self, pod: PodStatus, message: str) -> Finding:
        needed = _NEEDED_SECRET.search(pod.waiting)
        fix = f"Let it have that Secret: --secret {needed[1]}" if needed else self._fix_for_secrets(pod.namespace)
        finding = OPERATOR_UNVERIFIED.finding(
            message, fix=_IN_A_CLUSTER if pod.cannot_run else fix, object=pod.workload
        )
        return self._with_log(finding, logs.relevant_lines(log_of(pod)))

    def _what_failed(self, pod: PodStatus) -> str:
        exit_codes = [container.exit_codes[-1] for container in pod.containers if any(container.exit_codes)]
        if pod.cannot_run or pod.waiting:
            return f"cannot run ({self.redactor.text(pod.cannot_run or pod.waiting).removesuffix('.')})"
        if pod.is_crash_looping:
            return f"crashes with exit code {exit_codes[0]}" if exit_codes else "keeps exiting"
        if exit_codes:
            return f"exits with code {exit_codes[0]}"
        return "does not finish" if pod.workload.kind in ("Job", "Pod") else "never becomes ready"

    @property
    def _forbidden_to_old(self) -> list[_Request]:
        return sorted({*self.first.activity.forbidden, *self.control.activity.forbidden})

    def of_rights(self, seen: Observation, rule: Rule = OPERATOR_FAILS, side: str = "new") -> Iterator[Finding]:
        # The release may have renamed its service account.
        before = {request[1:] for request in self._forbidden_to_old}
        for user, requests in _by_user(
            [one for one in sorted(seen.activity.forbidden) if one[1:] not in before]
        ).items():
            account = "/".join(user.split(":")[2:])
            message = f"The {side} operator is forbidden to {_in_words(requests)}."
            fix = f"Grant that to the service account {account}, or report it to the release's authors."
            finding = self._about_requests(rule, seen, user, message, fix)
            # An operator that cannot record events goes on working.
            yield replace(finding, severity=Severity.WARNING) if all(map(_is_about_events, requests)) else finding

    def _about_requests(self, rule: Rule, seen: Observation, user: str, message: str, fix: str) -> Finding:
        pods = [pod for pod in seen.pods if pod.user == user]
        lines = logs.lines_naming((line for pod in pods for line in log_of(pod)), ["forbidden"])
        finding = rule.finding(message, fix=fix, object=pods[0].workload if pods else None, variant=user)
        return self._with_log(finding, logs.relevant_lines(lines, most=2))

    def _of_objects(self, seen: Observation, rule: Rule, side: str) -> Iterator[Finding]:
        control = self.control
        messages = dict.fromkeys(silent(seen, control), f"The {side} operator does not reconcile it any more.")
        for key, failing in newly_failing(seen, control).items():
            messages[key] = f"Under the {side} operator it becomes {self._conditions(failing)}."
        unread = control.activity.read - seen.activity.read
        denied = self._newly_denied(seen)
        for key in self.checked.keys() & control.objects.keys():
            if key.resource in seen.unreadable and key.resource not in control.unreadable:
                reason = self.redactor.text(server_errors.without_proxy_error(seen.unreadable[key.resource]))
                messages[key] = f"Under the {side} release it cannot be read: {reason}"
            elif key.resource in unread and key in seen.objects:
                messages[key] = f"The {side} operator never reads objects of this kind."
            elif key in denied and not server_errors.denier(denied[key]):
                reason = self.redactor.text(server_errors.without_proxy_error(denied[key]))
                messages[key] = f"It cannot be written any more: {reason}"
        new_lines = logs.without_lines_like(seen.log, control.log)
        for index, key in enumerate(sorted(messages.keys() & self.checked.keys())):
            log = logs.relevant_lines(new_lines, [key.name]) if index < _OBJECTS_WITH_LOG else []
            yield self._with_log(self.checked[key].finding(rule, messages[key]), log)

    def _newly_denied(self, seen: Observation) -> dict[ObjectId, str]:
        before = self.control.denied
        return {
            key: denial.message
            for key, denial in seen.denied.items()
            if key not in before or (denial.is_of_edit and not before[key].is_of_edit)
        }

    def _denials(self, seen: Observation) -> Iterator[Finding]:
        for key, message in sorted(self._newly_denied(seen).items()):
            if denier := server_errors.denier(message):
                reason = self.redactor.text(server_errors.denial_reason(message))
                # Without the object's own name, objects that share a cause share the message.
                reason = reason.replace(f' "{key.name}"', "")
                fix = "Change the object before you upgrade."
                yield self.checked[key].finding(OBJECT_DENIED, f"The new {denier} refuses it: {reason}", fix=fix)

    def _of_sandbox(self, seen: Observation, side: str) -> list[Finding]:
        findings = [
            self._with_log(_not_written(ref, side), [] if ref.kind == "Secret" else [reason])
            for ref, reason in seen.refused.items()
            if not (seen.failed_pods and server_errors.is_from_admission_webhook(reason))
        ]
        return [*findings, *of_settling(seen, side)]

    def _conditions(self, failing: Mapping[str, str]) -> str:
        return " and ".join(f"{what} ({self.redactor.text(why)})" if why else what for what, why in failing.items())

    @cached_property
    def _missing_secrets(self) -> set[str]:
        """An operator also asks for the Secrets that it is about to make."""
        made = {f"{key.namespace}/{key.name}" for key in self.control.objects if key.resource == "secrets"}
        return self.control.activity.missing_secrets - made

    def _fix_for_secrets(self, namespace: str) -> str:
        missing = sorted(name for name in self._missing_secrets if name.startswith(f"{namespace}/"))
        return (
            f"It asked for a Secret in vain. Let it have that: {' '.join(f'--secret {name}' for name in missing[:3])}"
            if missing
            else ""
        )

    def _with_log(self, finding: Finding, lines: Sequence[str]) -> Finding:
        return replace(finding, extra={"log": list(map(self.redactor.text, lines))}) if lines else finding


def of_settling(seen: Observation, side: str) -> Iterator[Finding]:
    if not seen.has_settled:
        message = f"The {side} operator kept making new requests, and was stopped before it had settled."
        yield OPERATOR_UNVERIFIED.finding(message, fix=_IN_A_CLUSTER, variant=f"{side} settles")


def _not_written(ref: ObjectRef, side: str) -> Finding:
    message = f"The {side} operator ran without it, since the sandbox refused it."
    return OPERATOR_UNVERIFIED.finding(message, fix=_IN_A_CLUSTER, object=ref, variant=side)


def _by_user(requests: Sequence[_Request]) -> dict[str, list[_Request]]:
    found: dict[str, list[_Request]] = {}
    for request in requests:
        found.setdefault(request[0], []).append(request)
    return found


def _in_words(requests: Sequence[_Request]) -> str:
    return join_names(f"{verb} {resource}" for _, verb, resource in requests)


def _is_about_events(request: _Request) -> bool:
    return request[2] in ("events", "events.events.k8s.io")
