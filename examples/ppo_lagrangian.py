"""PPO-Lagrangian: PPO under a limit on a cost from `info`. Here, a hopper must keep to a mean speed of 1."""

import dataclasses

import jax.numpy as jnp

import repertory
from repertory.agents import ppo
from repertory.core import Report, real_mean


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ppo.Config):
    cost_key: str = "x_velocity"
    cost_limit: float = 1.0  # For the mean over steps.
    multiplier_rate: float = 0.1


def make_agent(task, config=Config()):
    task.require_info(config.cost_key)
    agent = ppo.make_agent(task, config)

    def update(state, batches, context, key):
        (inner, multiplier), chunk = state, batches["experience"]
        cost = real_mean(chunk.info[config.cost_key], chunk.weight)
        multiplier = jnp.maximum(0, multiplier + config.multiplier_rate * (cost - config.cost_limit))
        reward = (chunk.reward - multiplier * chunk.info[config.cost_key]) / (1 + multiplier)
        inner, report = agent.update(inner, {"experience": chunk._replace(reward=reward)}, context, key)
        return (inner, multiplier), Report({**report.metrics, "cost": cost, "multiplier": multiplier})

    parts = {"init": lambda key: (agent.init(key), 0.0), "publish": lambda state: agent.publish(state[0])}
    return dataclasses.replace(agent, update=update, **parts)


if __name__ == "__main__":
    repertory.train(make_agent, "Hopper-v5", steps=300_000)
