"""Keeping a run alive: the one supervisor, stall detection, restarts, recovery and signals.

It is the same for every launcher. It may import `core`, and the folders from `nodes` downwards in the list in
`launch/__init__.py`.
"""
