"""PettingZoo's environments, in which each agent is a row of the batch that a policy acts on.

`game.py` gives Parallel and AEC environments one interface. `roster.py` says how the agents are grouped, and
how an agent's own observation becomes a row. `games.py` steps several games, and `playing.py` scores policies
in them. None of them imports JAX or PettingZoo. It may import the rest of `envs`, and what that may import.
"""
