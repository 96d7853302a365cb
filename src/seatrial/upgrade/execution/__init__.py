"""Carries a plan out, or undoes it. A rehearsal and a real run share all of this."""
