"""One module for each command, found by its name. Each imports its work only when it runs."""
