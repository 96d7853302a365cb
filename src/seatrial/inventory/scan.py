"""The reading of one cluster: what could not be read, and commands that reach that same cluster."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from seatrial.kube.client import Client
from seatrial.kube.response import ApiError
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.document import Location
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding, Rule, Severity
from seatrial.model.ledger import Ledger
from seatrial.model.rules.inventory import UNVERIFIED

_FLAGS = ("--kubeconfig", "--context", "--as", "--as-group")
_HELM_FLAGS = ("--kubeconfig", "--kube-context", "--kube-as-user", "--kube-as-group")


def command_line(options: ClusterOptions, *words: str) -> str:
    """Returns a command for a shell, with the flags that choose this cluster and this user."""
    kubeconfig, context, user, group = _HELM_FLAGS if words[0] == "helm" else _FLAGS
    flags = [(kubeconfig, options.kubeconfig), (context, options.context), (user, options.impersonate_user)]
    flags += [(group, name) for name in options.impersonate_groups]
    return shlex.join([*words, *(word for flag, value in flags if value for word in (flag, value))])


@dataclass
class Scan:
    name: str
    options: ClusterOptions
    ledger: Ledger = field(default_factory=Ledger)
    client: Client = field(init=False)

    def command(self, *words: str) -> str:
        return command_line(self.options, *words)

    def finding(
        self,
        rule: Rule,
        subject: str,
        message: str,
        command: str,
        fix: str = "",
        severity: Severity | None = None,
        **extra: object,
    ) -> Finding:
        return rule.finding(
            message,
            fix=fix,
            severity=severity,
            location=Location(cluster=self.name),
            variant=f"{self.name} {subject}",
            clusters=(self.name,),
            extra=extra | {"command": command},
        )

    def unverified(self, what: str, message: str) -> Finding:
        command = self.command("seatrial", "doctor", "--for", "inventory")
        return self.finding(UNVERIFIED, what, message, command, what=what)

    @contextlib.contextmanager
    def reading(self, check: str, what: str, consequence: str, subject: str = "") -> Iterator[None]:
        """A failure ends the block, and leaves the check unverified. Subjects with one `what` share a finding."""
        self.ledger.open(check, subject or what, lambda: self.unverified(what, f"It did not finish reading {what}."))
        try:
            yield
        except SeatrialError as error:
            reason = self.unverified(what, f"Could not read {what} ({_cause(error)}), so {consequence}.")
            self.ledger.open(check, subject or what, reason)
        else:
            self.ledger.close(check, subject or what)


def _cause(error: SeatrialError) -> str:
    """The server's own words are left out, since those of a webhook can quote an object."""
    if isinstance(error, ApiError):
        return {401: "the login was refused", 403: "forbidden"}.get(error.reply.status, f"HTTP {error.reply.status}")
    return " ".join(str(error).split())
