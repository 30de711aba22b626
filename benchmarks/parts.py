"""Where the time goes in an update, and in a PPO step. Figures are medians of many turns, in microseconds.

python benchmarks/parts.py sac|dqn|ppo
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import bare
import gymnasium
import jax
import numpy as np

from repertory.loops.actor import Rollout
from repertory.runtime import devices, seeds
from repertory.runtime.nodes import Node
from repertory.runtime.xla import BackgroundCompile


def time_parts(parts: dict[str, tuple[Callable[[], Any], int]]) -> None:
    """Times each part, which is a function and the number of updates or steps that one call makes."""
    seconds: dict[str, list[float]] = {name: [] for name in parts}
    for _ in range(60):
        for name, (call, count) in parts.items():
            began = time.perf_counter()
            jax.block_until_ready(call())
            seconds[name].append((time.perf_counter() - began) / count)
    for name, turns in seconds.items():
        print(f"{1e6 * np.median(turns):7.1f}  {name}")


def products(
    batch: int, forward: int, to_inputs: int, to_weights: int, small: int | None
) -> Callable[[], Any]:
    """The matrix products of a 256x256 layer in 16 updates, for the forward pass and the gradients."""

    def update(carry: Any, _: None) -> Any:
        x, w = carry
        chain = [x]
        for weights in [w] * forward + [w.T] * to_inputs:
            chain.append(chain[-1] @ weights)
        y, w = chain[-1], sum(each.T @ chain[-1] for each in chain[:to_weights])
        return (y, w), None

    arrays = jax.device_put((np.zeros((batch, 256), np.float32), np.zeros((256, 256), np.float32)))
    function = jax.jit(lambda *carry: jax.lax.scan(update, carry, length=16)[0])
    scanned = BackgroundCompile(function, *arrays, small=small).ready()
    return lambda: scanned(*arrays)


def updates(name: str, alone: Callable[[], Any]) -> None:
    plain = {"agent.optimiser": "sgd", "agent.momentum": 0, "agent.max_grad_norm": None}
    parts = {
        f"{name}: its large matrix products alone": alone,
        f"{name}: an update with plain SGD": bare.update_call(bare.workload(name, **plain)),
        f"{name}: an update": bare.update_call(bare.workload(name)),
    }
    time_parts({part: (call, 16) for part, call in parts.items()})


def ppo() -> None:
    experiment = bare.workload("ppo", launcher="inline")
    params = experiment.agent.publish(jax.jit(experiment.agent.init)(seeds.random_key(0)))
    rollout, env = (
        Rollout(experiment.actor_setup, Node("actor")),
        gymnasium.make("CartPole-v1", disable_env_checker=True),
    )
    actions = np.random.default_rng(0).integers(2, size=(128, 8))
    native = gymnasium.make_vec("CartPole-v1", 8, "vector_entry_point")
    env.reset(seed=0)
    native.reset(seed=0)
    parts = {
        "ppo: CartPole-v1 alone": lambda: sum(bool(env.step(a)[2] and env.reset()) for a in actions.ravel()),
        "ppo: Gymnasium's native vector of eight": lambda: [native.step(row) for row in actions][-1][0],
        "ppo: our batch of eight, acting and packing": lambda: rollout.gather(params, 0),
        "ppo: a step's share of the update": bare.update_call(experiment),
    }
    time_parts({name: (call, 1024) for name, call in parts.items()})


if __name__ == "__main__":
    devices.call_directly()
    devices.fit_inline(bare.workload(sys.argv[1]).is_small)
    {
        "sac": lambda: updates("sac", products(256, forward=8, to_inputs=5, to_weights=3, small=None)),
        "dqn": lambda: updates("dqn", products(64, forward=2, to_inputs=1, to_weights=1, small=3)),
        "ppo": ppo,
    }[sys.argv[1]]()
