"""The plan and the shapes of one experiment, which every node works out alike.

Anything that actors and the learner must agree on belongs here. It may import `acting`, `replay`, `storage`,
the kit, `compute`, `envs`, `chunk.py` and `errors.py`.
"""
