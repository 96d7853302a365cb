"""One upgrade in many clusters: a signed list of their plans, carried out stage by stage."""
