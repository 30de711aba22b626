"""IMPALA with a network too small to matter, so that a run on Atari times everything else."""

import functools
from typing import Any

import jax.numpy as jnp

from repertory.agents import impala
from repertory.core import Agent, Task, networks


def _network(task: Task, obs: Any) -> Any:
    x = networks.mlp(obs[:, :, ::21, ::21].reshape(len(obs), -1).astype(jnp.float32) / 255, [16])
    return networks.action_distribution(task.action_space, x), networks.head(x, 1)[:, 0]


def make_agent(task: Task, config: impala.Config = impala.Config()) -> Agent:  # noqa: B008
    return impala.make_agent(task, config, network=functools.partial(_network, task))
