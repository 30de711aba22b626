"""What a workload's parts can do with nothing around them: the jitted update, and the environment.

python benchmarks/bare.py sac|dqn|ppo|impala|pong
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np
from speed import ENVS

from repertory.job.experiment import Experiment
from repertory.loops import fused_update
from repertory.loops.actor import Rollout
from repertory.runtime import devices, process_setup, seeds, trees
from repertory.runtime.devices import Devices
from repertory.runtime.nodes import Node
from repertory.settings import settings_file
from repertory.workflows import preflight

WORKLOADS = Path(__file__).with_name("workloads")


def workload(name: str, **flags: Any) -> Experiment:
    layers = [settings_file.as_layer(WORKLOADS / f"{name}.toml"), (flags, "")]
    return preflight.prepare(name, ENVS[name], Path(), layers, lambda notice: None)[1]


def calls_a_second(call: Callable[[], Any], seconds: float) -> float:
    call()
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        call()
        calls += 1
    return calls / (time.perf_counter() - start)


def update_call(experiment: Experiment) -> Callable[[], None]:
    """The learner's fused call, on one batch of real items left on the device."""
    plan, state = experiment.plan, trees.without_weak_types(experiment.agent.init(seeds.random_key(0)))
    rollout, params = Rollout(experiment.actor_setup, Node("actor")), experiment.agent.publish(state)
    rounds = -(-plan.batch // plan.envs_per_actor)
    items = np.concatenate([rollout.gather(params, 0) for _ in range(rounds)])[: plan.batch]
    inputs = jax.device_put(
        fused_update.blank_inputs(experiment, {})._replace(items=experiment.items.chunk(items))
    )
    devices = Devices(1, experiment.batches)
    update = fused_update.compile_updates(experiment, devices, state, inputs, donate=True).ready()

    def call() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(update(state, inputs))

    return call


def update_rate(experiment: Experiment) -> float:
    return experiment.plan.pack * calls_a_second(update_call(experiment), 3.0)


def best_update_rate(name: str) -> float:
    """The faster of JAX's defaults and the learner's own count of threads, each in a process of its own."""
    command = [sys.executable, __file__, name, "--update"]
    choices = {}, devices.thread_environment("learner", workload(name).is_small)
    return max(float(subprocess.check_output(command, env={**os.environ, **each})) for each in choices)


def env_rate(name: str) -> float:
    with contextlib.closing(gymnasium.make(ENVS[name], disable_env_checker=True)) as env:
        env.reset(seed=0)
        actions = [env.action_space.sample() for _ in range(1000)]

        def call() -> None:
            for action in actions:
                if any(env.step(action)[2:4]):
                    env.reset()

        return len(actions) * calls_a_second(call, 1.0)


def pong_rate() -> float:
    """ale-py's vector environment with 16 games and its default threads, on random actions."""
    from ale_py.vector_env import AtariVectorEnv

    batch = AtariVectorEnv(
        "pong", 16, repeat_action_probability=0.25, reward_clipping=False, use_fire_reset=False
    )
    batch.reset(seed=0)
    return 16 * calls_a_second(lambda: batch.step(np.random.randint(6, size=16)), 5.0)


if __name__ == "__main__":
    process_setup.keep_freed_memory()
    name = sys.argv[1]
    if name == "pong":
        print(json.dumps({"steps_per_second": pong_rate()}))
    elif sys.argv[2:] == ["--update"]:
        print(update_rate(workload(name)))
    else:
        print(json.dumps({"updates_per_second": best_update_rate(name), "steps_per_second": env_rate(name)}))
