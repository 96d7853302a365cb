"""The ways to stop, replace and restore an operator."""
