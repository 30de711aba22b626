"""The launchpad launcher: child processes from a Launchpad program, with replay on Reverb.

`program.py` is its entry point. It may import `subprocesses`, and no other launcher.
"""
