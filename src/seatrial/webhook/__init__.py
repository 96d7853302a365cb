"""Serves conversion rules to the API server, as a conversion webhook."""
