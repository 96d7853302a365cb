"""Runs the real installer of each release against a sandbox: install, upgrade and rollback. `run.py` has the order."""
