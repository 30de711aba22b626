"""A run from start to end: the checks before it, training, resuming, sweeps, `repertory check` and `doctor`.

It may import `core`, and the folders from `multihost` downwards in the list in `launch/__init__.py`.
"""
