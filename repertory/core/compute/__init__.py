"""How JAX computes: devices, precision, random seeds, compilation and workarounds for XLA.

It may import `envs`, `chunk.py` and `errors.py`.
"""
