"""Runs the releases' own operators from their images, and says what they do.

They get a sandbox of their own. Helm never runs there, so it holds neither Helm's records nor a Secret that was copied
for Helm, and an operator that may read every Secret finds only those that were meant for it.

`install` puts a release in place, `settling` waits for its operator, `observation` notes the result, and `findings`
compares the results. `check` is the whole of `check --run-operator`.
"""
