"""Asks two authorization services the same requests. One module for each engine."""

from typing import Literal, get_args

# Each names a module here, and one in `operator/engines`.
EngineName = Literal["opa", "cerbos", "spicedb"]
ENGINES = get_args(EngineName)
