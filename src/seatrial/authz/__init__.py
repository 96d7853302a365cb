"""Asks two authorization services the same requests. One module for each engine."""
