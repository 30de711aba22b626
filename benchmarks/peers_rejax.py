"""rejax's side of speed.py, which runs it in an environment of its own, and of accelerator.py.

    python benchmarks/peers_rejax.py WORKLOAD STEPS SEEDS [ENVS BATCHES]

The networks, batches, epochs and updates for each step are those of the file of that name in workloads/.
BATCHES is the minibatches of a round, or the updates for each step of all ENVS. With those two, it trains
again and again under a Stopwatch. Otherwise it trains once, and prints JSON.
"""

import json
import sys
import time
from typing import Any

import jax
import rejax
from flax import linen
from stopwatch import Stopwatch

PPO = {
    "agent_kwargs": {"activation": "tanh", "hidden_layer_sizes": (64, 64)},
    "num_steps": 128,
    "num_epochs": 4,
    "learning_rate": 1e-3,
    "ent_coef": 0.0,
    "max_grad_norm": 0.5,
}
ENVS_WITH_REPLAY = 8


def algorithm(name: str, steps: int, sizes: tuple[int, ...]) -> tuple[Any, float]:
    """The algorithm, and its updates for each step."""
    run = {"total_timesteps": steps, "eval_freq": steps, "skip_initial_evaluation": True}
    if name in ("ppo", "ppo-wide"):
        envs, minibatches = sizes or ((8, 4) if name == "ppo" else (256, 8))
        made = rejax.PPO.create(env="CartPole-v1", num_envs=envs, num_minibatches=minibatches, **PPO, **run)
        return made, 1 / (envs * 128)
    envs, updates = sizes or (ENVS_WITH_REPLAY, ENVS_WITH_REPLAY if name == "sac" else ENVS_WITH_REPLAY // 2)
    run.update(num_envs=envs, buffer_size=2 * steps)
    if name == "sac":
        own = {"batch_size": 256, "fill_buffer": 100, "learning_rate": 1e-3, "hidden_layer_sizes": (256, 256)}
        return rejax.SAC.create(env="Pendulum-v1", num_epochs=updates, **own, **run), updates / envs
    own = {"batch_size": 64, "fill_buffer": 1000, "learning_rate": 2.3e-3, "max_grad_norm": 10, "ddqn": False}
    own.update(num_epochs=updates, target_update_freq=200, polyak=0)
    made = rejax.DQN.create(env="CartPole-v1", **own, **run)
    # `create` has no setting for the widths of DQN's network.
    return made.replace(
        agent=made.agent.clone(hidden_layer_sizes=(256, 256), activation=linen.relu)
    ), updates / envs


def main(name: str, steps: int, seeds: int, *sizes: int) -> None:
    made, ratio = algorithm(name, steps, sizes)
    made = made.replace(eval_callback=lambda *arguments: ())

    def train(key: Any) -> Any:
        state = made.train(key)[0]
        return state.global_step, [each.params for name, each in vars(state).items() if name.endswith("_ts")]

    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    function, argument = (jax.vmap(train), keys) if seeds > 1 else (train, keys[0])
    began = time.time()
    compiled = jax.jit(function).lower(argument).compile()
    started, stopwatch, total = time.time(), Stopwatch(), 0

    def steps_of_a_run() -> int:
        """The warm-up's steps cost next to nothing, and our own rate leaves them out too."""
        done, _ = jax.block_until_ready(compiled(argument))
        return int(done.sum()) - seeds * getattr(made, "fill_buffer", 0)

    while sizes:
        stopwatch(total)
        total += steps_of_a_run()
    rate = steps_of_a_run() / (time.time() - started)
    found = {"steps_per_second": rate, "updates_per_second": rate * ratio, "first_update": started}
    print(json.dumps({**found, "compile_seconds": started - began}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
