"""Refuses for, waits for or repairs the Helm releases and owner references that name a version which goes away."""
