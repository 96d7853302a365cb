"""Documents, field paths, findings and settings. No network and no processes."""
