"""From `plan` to `report`: a rehearsed, signed and reversible upgrade."""
