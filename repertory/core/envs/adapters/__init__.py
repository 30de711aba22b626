"""Other libraries' environments behind Gymnasium's interfaces: Atari, dm_env and EnvPool.

A kind of environment that needs more than one module has a folder beside this one. It may import the rest of
`envs`, and what that may import.
"""
