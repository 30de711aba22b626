"""Running a policy: one step of it, compiled for a batch of environments, and exported for use elsewhere.

It may import `replay`, `storage`, the kit, `compute`, `envs`, `chunk.py` and `errors.py`.
"""
