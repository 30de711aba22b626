"""The learner's update rate in a real run, as a share of the bare jitted update's.

    python benchmarks/learner_rate.py [--launcher inline] [--repeats 3]

Run it on an idle machine. The two measurements take turns, so that drift affects both alike.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import repertory
from repertory.core import fused, seeds
from repertory.core.experiment import Experiment, Node
from repertory.core.rollout import Rollout
from repertory.launch import preflight, settings, threads

WORKLOAD = Path(__file__).parent / "workloads" / "dqn.toml"
AGENT, ENV = "dqn", "CartPole-v1"


def workload() -> Experiment:
    return preflight.prepare(AGENT, ENV, Path(), [settings.as_layer(WORKLOAD)], lambda notice: None)[1]


def bare_rate(seconds: float = 8.0) -> float:
    """Updates a second of the learner's own compiled call, on one batch of real items left on the device."""
    experiment = workload()
    plan, state = experiment.plan, fused.strong(experiment.agent.init(seeds.random_key(0)))
    rollout, params = Rollout(experiment, Node("actor")), experiment.agent.publish(state)
    items = np.concatenate([rollout.gather(params, 0) for _ in range(plan.batch)])[: plan.batch]
    inputs = jax.device_put(fused.blank_inputs(experiment, {})._replace(items=experiment.items.chunk(items)))
    update = jax.jit(functools.partial(fused.updates, experiment), donate_argnums=0)
    state, _ = jax.block_until_ready(update(state, inputs))
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        state, _ = jax.block_until_ready(update(state, inputs))
        calls += 1
    return calls * plan.pack / (time.perf_counter() - start)


def best_bare_rate() -> float:
    """The faster of JAX's defaults and the learner's own XLA settings, each in a process of its own."""
    command = [sys.executable, __file__, "--bare"]
    choices = {}, threads.environment("learner", workload())
    return max(float(subprocess.check_output(command, env={**os.environ, **each})) for each in choices)


def run_rate(launcher: str | None, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        result = repertory.train(AGENT, ENV, config=WORKLOAD, launcher=launcher, seed=seed, out=out)
    assert result.updates_per_second is not None
    return result.updates_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launcher")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--bare", action="store_true", help="print the bare rate alone")
    options = parser.parse_args()
    if options.bare:
        print(bare_rate())
        return
    pairs = []
    for seed in range(options.repeats):
        pairs.append((best_bare_rate(), run_rate(options.launcher, seed)))
        print(f"bare {pairs[-1][0]:.0f} updates/s, in a run {pairs[-1][1]:.0f}", flush=True)
    bare, run = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    print(f"medians on {jax.default_backend()}: bare {bare:.0f}, in a run {run:.0f}, share {run / bare:.0%}")


if __name__ == "__main__":
    main()
