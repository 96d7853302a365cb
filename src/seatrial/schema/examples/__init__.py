"""Builds candidate objects from a schema. They are guesses: only a server can make one a witness."""
