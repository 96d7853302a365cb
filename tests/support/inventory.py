"""Asks `inventory` about one CRD."""

from tests.support.command import in_process


def installer_of(server, crd):
    """Returns the tool that installs it, and the namespace and name of that tool's object."""
    (cluster,) = in_process("inventory", f"--kubeconfig={server.kubeconfig}", "-o", "json").json()["inventory"]
    (row,) = [row for row in cluster["operators"] if crd in {one["name"] for one in row["crds"]}]
    return row["installer"], row["owner"].split()[-1]
