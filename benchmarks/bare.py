"""What a workload's parts can do with nothing around them: the jitted update, and the environment.

    python benchmarks/bare.py sac|dqn|ppo|impala|pong

Under a Stopwatch, for accelerator.py:

    python benchmarks/bare.py update AGENT ENV SETTINGS_AS_JSON
    python benchmarks/bare.py games COUNT
"""

import contextlib
import itertools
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
from stopwatch import Stopwatch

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
    init = jax.jit(lambda key: trees.without_weak_types(experiment.agent.init(key)))
    plan, state, running = experiment.plan, init(seeds.random_key(0)), None
    rollout, params = (
        Rollout(experiment.actor_setup, Node("actor")),
        jax.device_get(experiment.agent.publish(state)),
    )
    rounds = -(-plan.batch // plan.envs_per_actor)
    items = np.concatenate([rollout.gather(params, 0) for _ in range(rounds)])[: plan.batch]
    inputs = jax.device_put(
        fused_update.blank_inputs(experiment, {})._replace(items=experiment.items.chunk(items))
    )
    devices = Devices(1, experiment.batches)
    update = fused_update.compile_updates(experiment, devices, state, inputs, donate=True).ready()

    def call() -> None:
        """On an accelerator, one call waits behind the one that runs."""
        nonlocal state, running
        before, (state, running) = running, update(state, inputs)
        jax.block_until_ready(running if devices.used[0].platform == "cpu" else before)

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


def pong_step(games: int) -> Callable[[], Any]:
    """ale-py's vector environment with its default threads, on random actions."""
    from ale_py.vector_env import AtariVectorEnv

    batch = AtariVectorEnv(
        "pong", games, repeat_action_probability=0.25, reward_clipping=False, use_fire_reset=False
    )
    batch.reset(seed=0)
    return lambda: batch.step(np.random.randint(6, size=games))


def under_stopwatch(call: Callable[[], Any], steps: int, updates: int) -> None:
    stopwatch = Stopwatch()
    for calls in itertools.count():
        call()
        stopwatch(calls * steps, calls * updates)


if __name__ == "__main__":
    process_setup.keep_freed_memory()
    name = sys.argv[1]
    if name == "pong":
        print(json.dumps({"steps_per_second": 16 * calls_a_second(pong_step(16), 5.0)}))
    elif name == "games":
        under_stopwatch(pong_step(int(sys.argv[2])), int(sys.argv[2]), 0)
    elif name == "update":
        layers = [({**json.loads(sys.argv[4]), "launcher": "inline", "replay_on": "host"}, "")]
        built = preflight.prepare(*sys.argv[2:4], Path(), layers, lambda notice: None).experiment
        under_stopwatch(update_call(built), 0, built.plan.pack)
    elif sys.argv[2:] == ["--update"]:
        print(update_rate(workload(name)))
    else:
        print(json.dumps({"updates_per_second": best_update_rate(name), "steps_per_second": env_rate(name)}))
