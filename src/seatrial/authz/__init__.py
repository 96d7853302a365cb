"""Asks two authorization services the same requests. Each engine has a module."""

from typing import Literal, get_args

# Each names a module here, and one in `authz_operator/engines`.
EngineName = Literal["opa", "cerbos", "spicedb", "openfga"]
ENGINES = get_args(EngineName)
