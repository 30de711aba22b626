"""The ray launcher: each node is a Ray actor."""
