"""`sweep` and `tune`: many runs, each in a worker's process."""
