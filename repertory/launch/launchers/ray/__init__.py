"""The ray launcher: Ray actors, with replay in the learner's memory.

`cluster.py` is its entry point. Only this folder imports Ray. It may import no other launcher.
"""
