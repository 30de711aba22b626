"""The boundary with environments: making them, stepping them in batches, their spaces and action masks.

A new kind of environment gets an adapter here, as `dm_env_adapter.py` is, and `factory.py` chooses it. If it
has names of its own, `launch/lookup/env_names.py` finds them. It may import `activity.py`, `chunk.py` and
`errors.py`.
"""
