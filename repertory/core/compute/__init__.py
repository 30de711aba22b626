"""How JAX computes: devices, precision, random seeds, compilation and workarounds for XLA.

Nothing here knows about reinforcement learning. It may import `envs`, `chunk.py` and `errors.py`.
"""
