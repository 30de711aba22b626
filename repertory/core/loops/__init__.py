"""The loops of the actor, the learner and the evaluator, and the metrics that they gather.

Each loop is a class whose `step` does a bounded amount of work, and knows nothing of processes. A new metric
about a run belongs in `metrics.py`; one about a loss goes in that loss's `Report`. `compiled` has the loop
that does the work of all three in one XLA program. It may import `run`, `acting`, `replay`, `storage`, the
kit, `compute`, `envs`, `chunk.py` and `errors.py`.
"""
