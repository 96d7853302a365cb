"""Seatrial proves that a Kubernetes operator upgrade is safe, then carries it out."""
