"""What this machine or this cluster lacks."""

from seatrial.model.findings import Rule, Severity

PROGRAM_MISSING = Rule(
    "program-missing",
    Severity.WARNING,
    "A program that some sources or commands need is not installed. Everything else works without it.",
    "Install it, if you need what it is for.",
)
SANDBOX_UNAVAILABLE = Rule(
    "sandbox-unavailable",
    Severity.ERROR,
    "The private API server can neither be started nor downloaded, so `check` and `plan` cannot run.",
    "Run `seatrial doctor --fill-cache` where there is a network and copy the cache, or set SEATRIAL_BIN_DIR.",
)
CONFINEMENT_UNAVAILABLE = Rule(
    "confinement-unavailable",
    Severity.WARNING,
    "This machine cannot confine an image, so with `--run-operator` the operator is unverified. Everything else works.",
    "Run the command that `seatrial doctor` prints, which allows user namespaces.",
)
CLUSTER_UNREACHABLE = Rule(
    "cluster-unreachable",
    Severity.WARNING,
    "No cluster answers. Commands that read only files still work. With --for, this is an error.",
    "See whether `kubectl version` works with the same kubeconfig and context.",
)
PERMISSION_MISSING = Rule(
    "permission-missing",
    Severity.WARNING,
    "Your user lacks a permission that a command uses. It is an error if --for names a command that cannot do without.",
    "Have the role bound that `seatrial doctor --for COMMAND --print-role` prints.",
)
