"""Environments that are written in JAX: gymnax, Brax, MuJoCo Playground and Gymnasium's `FuncEnv`.

Each library has one adapter to `jax_env.JaxEnv`, and `libraries.py` chooses it. `copies.py` steps many copies
at once, inside the compiled launcher's program, or behind `on_host.py` for all other uses. Only
`libraries.py` can be imported without JAX. It may import the rest of `envs`, and what that may import.
"""
