"""Runs a release's pods from their images, against the sandbox, with no cluster, Docker or root."""
