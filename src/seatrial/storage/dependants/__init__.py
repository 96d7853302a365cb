"""Whatever would break if a version were no longer served: one module for each place to look."""
