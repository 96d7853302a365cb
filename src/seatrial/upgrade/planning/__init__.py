"""Works out what a plan holds. Nothing here writes to a cluster."""
