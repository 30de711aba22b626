"""Checkpoints, and the file formats that they are made of.

Nothing here writes a pickle. It may import the kit, `compute`, `envs`, `chunk.py` and `errors.py`.
"""
