"""Conversion rules, as pure functions from an object to an object. Start at `rules.load_rules`."""
