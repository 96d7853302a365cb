"""The tests that `make test` leaves to `make test-all`, so that CI ends within 25 minutes on two cores."""

# By file, parts of the names of the tests that `make test` does run.
_QUICK_PART = {
    "faults/test_machine.py": (),
    "faults/test_seeds.py": ("migrate-1", "migrate-2"),
    "operator/test_cerbos.py": (),
    "operator/test_declared_state.py": (),
    "operator/test_leader.py": ("at_each_phase",),
    "operator/test_opa.py": ("an_upgrade_rolls_out",),
    "operator/test_spicedb.py": ("a_schema_is_tried",),
    "shipping/test_in_a_cluster.py": ("alerts", "the_job", "a_job"),
    "upgrade/test_gitops.py": ("marks_and_inventories",),
    "upgrade/test_kills.py": ("through_a_bridge", "unanswered"),
    "upgrade/test_on_nodes.py": (),
    "upgrade/test_refusals.py": ("each_owner", "signature", "no_owner", "overlap", "mistake"),
    "upgrade/test_rehearsal.py": ("consent", "no_place", "operator first", "does_nothing"),
    "upgrade/test_round_trips.py": ("a_rename", "no_plan", "changes_type", "edits_are_converted"),
    "upgrade/test_waves.py": ("canar", "about_to_go", "without_a_bridge"),
}
_SLOW_ELSEWHERE = ("an_exhaustive_check[1]", "fleet_exits_1", "one_process_leads")


def is_slow(node_id):
    file, _, name = node_id.removeprefix("tests/").partition("::")
    if any(part in name for part in _SLOW_ELSEWHERE):
        return True
    return file in _QUICK_PART and not any(part in name for part in _QUICK_PART[file])


def goes_first(node_id):
    """A file that takes minutes must not be the last to start."""
    file = node_id.removeprefix("tests/").partition("::")[0]
    return file in _QUICK_PART or file in ("shipping/test_docs.py", "storage/test_faults.py")
