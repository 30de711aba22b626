"""The built-in agents and add-ons, and the grammar of an agent's name. It imports none of them.

A new agent is a file in `repertory/agents`, and a line here.
"""

import os
from typing import Any

AGENTS = {
    "a2c": "advantage actor-critic; any actions",
    "awr": "advantage-weighted regression, online or offline; any actions",
    "bc": "behaviour cloning from a dataset; any actions",
    "bootstrapped-dqn": "a DQN ensemble that explores deeply; Discrete actions",
    "ddpg": "deep deterministic policy gradient; bounded Box actions",
    "dqn": "deep Q-learning; Discrete actions",
    "flash-sac": "soft actor-critic with batch norm and categorical critics; bounded Box actions",
    "impala": "asynchronous actor-critic with V-trace; any actions",
    "iql": "implicit Q-learning from a dataset with rewards; any actions",
    "mappo": "multi-agent PPO, whose critic sees the whole game; any actions",
    "mpo": "maximum a posteriori policy optimisation; bounded Box actions",
    "ppo": "proximal policy optimisation; any actions",
    "pqn": "Q-learning on many environments at once, with no replay; Discrete actions",
    "r2d2": "recurrent DQN; Discrete actions",
    "reinforce": "Monte Carlo policy gradient; any actions",
    "sac": "soft actor-critic; bounded Box actions",
    "td3": "twin delayed DDPG; bounded Box actions",
    "td3-bc": "TD3 with behaviour cloning, from a dataset with rewards; bounded Box actions",
}
ADD_ONS = {
    "airl": "adversarial inverse RL from a dataset of demonstrations",
    "gail": "adversarial imitation of a dataset of demonstrations",
    "her": "hindsight experience replay, for environments with goals",
    "rlpd": "half of each batch from a dataset of prior experience",
    "rnd": "an exploration bonus by random network distillation",
}


def module_of(name: str) -> str:
    """The module of a built-in agent or add-on."""
    return f"repertory.agents.{name.replace('-', '_')}"


def is_built_in(name: Any) -> bool:
    """Whether a name, with any add-ons, leads only to Repertory's own code."""
    agent, *add_ons = str(name).split("+")
    return agent in AGENTS and set(add_ons) <= set(ADD_ONS)


def split_name(name: str) -> list[str]:
    """`sac+file.py:factory` as the agent and its add-ons. A plus inside a file's path stays there."""
    pieces, parts = name.split("+"), []
    while pieces:
        count = next((i + 1 for i, piece in enumerate(pieces) if ".py:" in piece), 1)
        path = os.path.expanduser("+".join(pieces[:count]).rpartition(":")[0])
        is_a_name = pieces[0] in AGENTS or pieces[0] in ADD_ONS or ":" in pieces[0]
        if is_a_name and not os.path.isfile(path):
            count = 1
        parts.append("+".join(pieces[:count]))
        del pieces[:count]
    return parts
