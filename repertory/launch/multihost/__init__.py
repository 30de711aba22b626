"""Runs that span several hosts: `repertory serve`, `join` and `replay`.

It may import `core`, and the folders from `launchers` downwards in the list in `launch/__init__.py`.
"""
