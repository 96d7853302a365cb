"""Tries a plan on a copy of the cluster."""
