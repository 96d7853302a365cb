"""Stored versions: what is stored where and who depends on it, rewriting it without loss, and removing it."""
