"""How much input is accepted. The largest public CRDs are about 2 MiB and 40 levels deep."""

MIB = 1024 * 1024

FILE_BYTES = 256 * MIB
DOCUMENT_CHARACTERS = 16 * MIB
NESTING = 200
# What the aliases of one file may add to it.
ALIAS_EXPANSION_BYTES = 16 * MIB
ALIAS_EXPANSION_VALUES = 500_000
