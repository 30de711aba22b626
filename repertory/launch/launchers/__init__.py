"""The launchers, which decide where each node runs and how it reaches replay.

A new launcher is a file or a folder here, an entry in `registry.py`, which has the interface, and a name in
`RunSettings.launcher`. `subprocesses` is not a launcher: it starts child processes for any launcher that
needs them. It may import `core`, and the folders from `supervision` downwards in the list in
`launch/__init__.py`.
"""
