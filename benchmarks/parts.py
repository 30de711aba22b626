"""Where a DQN update's time and a PPO step's go. Each figure is the least of many turns, in microseconds.

NPROC=1 python benchmarks/parts.py
"""

import time
from collections.abc import Callable
from typing import Any

import bare
import gymnasium
import jax
import numpy as np

from repertory.core import seeds
from repertory.core.experiment import Node
from repertory.core.rollout import Rollout


def race(parts: dict[str, tuple[Callable[[], Any], int]]) -> None:
    """Each part is a call, and how many updates or steps that makes."""
    least = dict.fromkeys(parts, np.inf)
    for _ in range(40):
        for name, (call, count) in parts.items():
            began = time.perf_counter()
            jax.block_until_ready(call())
            least[name] = min(least[name], 1e6 * (time.perf_counter() - began) / count)
    for name, micros in least.items():
        print(f"{micros:7.1f}  {name}")


def dqn() -> None:
    def products(carry: Any, _: None) -> Any:
        x, w = carry
        y = x @ w @ w
        return (jax.lax.dot_general(y, w, (([1], [1]), ([], []))), x.T @ y), None

    scanned = jax.jit(lambda *carry: jax.lax.scan(products, carry, length=16)[0])
    x, w = jax.device_put((np.zeros((64, 256), np.float32), np.zeros((256, 256), np.float32)))
    plain = {"agent.optimiser": "sgd", "agent.momentum": 0, "agent.max_grad_norm": None}
    parts = {
        "dqn: its four large matrix products alone": lambda: scanned(x, w),
        "dqn: an update with plain SGD": bare.update_call(bare.workload("dqn", **plain)),
        "dqn: an update": bare.update_call(bare.workload("dqn")),
    }
    race({name: (call, 16) for name, call in parts.items()})


def ppo() -> None:
    experiment = bare.workload("ppo", launcher="inline")
    params = experiment.agent.publish(jax.jit(experiment.agent.init)(seeds.random_key(0)))
    rollout, env = Rollout(experiment, Node("actor")), gymnasium.make("CartPole-v1", disable_env_checker=True)
    actions = np.random.default_rng(0).integers(2, size=(128, 8))
    env.reset(seed=0)
    parts = {
        "ppo: CartPole-v1 alone": lambda: sum(bool(env.step(a)[2] and env.reset()) for a in actions.ravel()),
        "ppo: our batch of eight": lambda: [rollout.envs.step(row) for row in actions][-1],
        "ppo: that, acting and packing": lambda: rollout.gather(params, 0),
        "ppo: a step's share of the update": bare.update_call(experiment),
    }
    race({name: (call, 1024) for name, call in parts.items()})


if __name__ == "__main__":
    dqn()
    ppo()
