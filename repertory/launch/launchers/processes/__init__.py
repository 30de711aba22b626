"""The processes launcher: child processes on one machine, which exchange data through shared memory.

`launcher.py` is its entry point. Replay is in the learner's memory, and so is the policy under
`--inference learner`. It may import `subprocesses`, and no other launcher.
"""
