"""Where CRDs and objects come from."""
