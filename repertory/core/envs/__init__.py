"""The boundary with environments: making them, stepping them in batches, their spaces and action masks.

An actor sees only `batch.Envs`, which `batch.py` implements for single environments and `vector_batch.py` for
a vector environment. A new kind of environment gets an adapter to one of those two here, and `factory.py`
chooses it. If it has names of its own, `envs/names.py` finds them. It may import `activity.py`,
`chunk.py` and `errors.py`.
"""
