"""How each engine runs in a pod. One module for each."""
