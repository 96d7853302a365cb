"""Child processes and the programs that they run."""
