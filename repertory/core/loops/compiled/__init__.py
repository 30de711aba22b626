"""The compiled launcher's loop, in which environments, acting, replay and updates are one XLA program.

`program.py` is that program, `device_actor.py` its acting, and `evaluation.py` a second one that scores a
policy. `driver.py` calls them from the host, and `seed_learner.py` keeps each seed's metrics and checkpoints.
It may import the rest of `loops`, and what that may import.
"""
