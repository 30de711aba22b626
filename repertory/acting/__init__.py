"""Running a policy on a batch of environments, and exporting it."""
