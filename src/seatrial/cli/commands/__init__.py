"""One module for each command, named after it. `seatrial --help` prints this table, and so imports none of them."""

SUMMARIES = {
    "Check an upgrade": {
        "check": "Say what an upgrade does to your objects.",
        "diff": "Say what changed in the CRDs, and what that could break.",
        "inventory": "List each cluster's operators, and what will hurt at their next upgrade.",
        "explain": "Say what a rule means and how to fix it.",
        "comment": "Keep one comment on a pull request up to date.",
    },
    "Convert and migrate": {
        "convert": "Move manifests to a new schema.",
        "webhook": "Serve the same rules as a conversion webhook.",
        "storage": "Show what is stored at which version, and who uses an old one.",
        "migrate": "Rewrite stored objects at the storage version, without loss.",
        "repair": "Move Helm releases and owner references off an old version.",
        "retire": "Stop serving an old version of a CRD, then remove it.",
    },
    "Run a change": {
        "plan": "Rehearse an upgrade, and write down an order that works.",
        "approve": "Sign a plan.",
        "apply": "Carry out a signed plan, and roll back if it fails.",
        "status": "Say where a run stands, and what comes next.",
        "rollback": "Restore the operator, the CRDs and the objects.",
        "report": "Describe a change before it is signed, or after it has run.",
    },
    "Run authorization services": {
        "authz": "Compare their decisions, and promote a held change.",
        "operator": "Roll them out from declared state.",
    },
    "Set up": {
        "doctor": "Say what is missing here, and how to get it.",
        "completion": "Print a shell's completion script.",
    },
}
