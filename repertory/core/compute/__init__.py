"""How JAX computes: devices, precision, random seeds, compilation and workarounds for XLA.

`activity.py` lets slow work, such as compiling, declare itself to a node's heartbeat.
It may import `envs`, `chunk.py` and `errors.py`.
"""
