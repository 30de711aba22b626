"""Trains, resumes and exports every agent on this host's devices, for `learner.py --end-to-end`.

Each row is a short run under the processes launcher or, if gymnax is installed, the compiled one. Its
rates stand beside the bare update: the run's own compiled call on a batch that stays on the device. The
export must act as the saved policy does. Every part runs in a process of its own, since only one process at a
time can have an accelerator's memory.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from random_play import random_play
from runs import print_row

import repertory
from repertory.job import agent_lookup
from repertory.loops import fused_update
from repertory.runtime import devices, process_setup, seeds, trees
from repertory.runtime.devices import Devices
from repertory.settings import settings_file
from repertory.workflows import preflight

_FRAMES = f"{Path(__file__).with_name('tasks.py')}:noise_frames"
_CONTINUOUS = ("ddpg", "flash-sac", "mpo", "sac", "td3", "td3-bc")
_ON_POLICY = ("a2c", "awr", "impala", "ppo", "pqn", "reinforce")


def _cases(dataset: Path) -> Iterator[tuple[str, str, int, list[object]]]:
    """Each run's agent, environment, steps and other flags. The first run's policy records the dataset."""
    for agent in sorted(agent_lookup.AGENTS, key=lambda name: name != "dqn"):
        env = "Pendulum-v1" if agent in _CONTINUOUS else "CartPole-v1"
        steps = 40_000 if agent in _ON_POLICY else 1_800 if agent in _CONTINUOUS else 6_000
        flags = ["--actors", 2, *(["--agent.warmup", 1000] if agent == "flash-sac" else [])]
        if agent == "td3-bc":
            np.savez(swings := dataset.with_name("pendulum.npz"), **random_play(env, 20))
            flags = ["--dataset", swings]
        yield agent, env, steps, ["--dataset", dataset] if agent in ("bc", "iql") else flags
    yield "dqn+rnd", "CartPole-v1", 6_000, ["--actors", 2]
    yield "dqn+her", _FRAMES.replace("noise_frames", "bit_flip"), 6_000, ["--actors", 2]
    for agent in ("dqn+gail", "dqn+rlpd", "ppo+airl"):
        yield agent, "CartPole-v1", 6_000, ["--actors", 2, "--dataset", dataset]
    for inference in ("actors", "learner"):
        flags = ["--actors", 2, "--agent.hidden", 512, "--inference", inference]
        yield "dqn", _FRAMES, 2_000, [*flags, "--agent.batch", 32, "--agent.replay-ratio", 0.25]
        yield "impala", _FRAMES, 3_000, flags
    if importlib.util.find_spec("gymnax"):
        yield "ppo", "gymnax/CartPole-v1", 200_000, []
        yield "dqn", "gymnax/CartPole-v1", 20_000, []
        yield "pqn", "gymnax/Breakout-MinAtar", 80_000, []


def _run(*words: object) -> str:
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, words))} failed:\n{done.stderr}")
    return done.stdout


def _check(out: Path, agent: str, env: str, steps: int, flags: Sequence[object], seconds: float) -> list[str]:
    """The cells of one row. Raises RuntimeError if any part fails."""
    launcher = "compiled" if env.startswith("gymnax/") else "processes"
    common = "--launcher", launcher, "--eval-episodes", 0, "--max-restarts", 0, "--out", out
    _run("-m", "repertory", "train", agent, env, "--steps", steps, *common, *flags)
    first = json.loads((out / "result.json").read_text())
    _run("-m", "repertory", "resume", out, "--steps", steps + steps // 2)
    resumed = json.loads((out / "result.json").read_text())
    if not 0 < first["updates"] < resumed["updates"] or first["params_sha256"] == resumed["params_sha256"]:
        raise RuntimeError(f"The resume did not go on learning: {first} became {resumed}.")
    _run("-m", "repertory", "export", out, "--out", out / "policy.jax")
    bare, device = json.loads(_run(__file__, out, agent, env, seconds).splitlines()[-1])
    rate = first["updates_per_second"]
    return [device, f"{first['steps_per_second']:,.0f}", f"{rate:,.1f}", f"{bare:,.1f}", f"{rate / bare:.0%}"]


def check_all(only: Sequence[str] | None, common_flags: Sequence[object], seconds: float) -> bool:
    """Prints a row for each run, and says whether all of them passed."""
    print_row("run", "learner's device", "steps/s", "updates/s", "bare", "share")
    print_row(*["---"] * 6)
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        dataset = Path(folder, "data.npz")
        for number, (agent, env, steps, flags) in enumerate(_cases(dataset)):
            if only and agent not in only and number:
                continue
            name = f"{agent} on frames, acting in the {flags[5]}" if env == _FRAMES else f"{agent} on {env}"
            try:
                out = Path(folder, str(number))
                print_row(name, *_check(out, agent, env, steps, [*flags, *common_flags], seconds))
                if not number:
                    _run("-m", "repertory", "record", out, "--episodes", 20, "--out", dataset)
            except RuntimeError as error:
                print_row(name, "FAILED")
                print(error, file=sys.stderr)
                passed = False
    return passed


def _check_export(out: Path, experiment: Any) -> None:
    """The export runs on the default device, and the saved policy on the CPU."""
    space, export = experiment.task.observation_space, repertory.load_export(out / "policy.jax")
    space.seed(0)
    observations = jax.tree.map(lambda *rows: np.array(rows), *(space.sample() for _ in range(64)))
    if jax.tree.leaves(experiment.carry_shapes) and not experiment.agent.policy.carry_is_noise:
        exported, _ = export.call(observations, np.zeros((64, export.in_avals[-1].shape[1]), np.uint32))
    else:
        exported = export.call(observations)
    # A GPU rounds differently, which can change a nearly tied choice.
    agreement = np.isclose(exported, repertory.load_policy(out)(observations), atol=0.02).mean()
    if agreement < 0.9:
        sys.exit(f"The export agrees with the saved policy on only {agreement:.0%} of its actions.")


def _bare_rate(experiment: Any, sampler: Any, seconds: float) -> float:
    devices, pack = Devices(experiment.devices, experiment.batches), experiment.plan.pack
    init = jax.jit(lambda key: trees.without_weak_types(experiment.agent.init(key)))
    state = devices.put(init(seeds.random_key(0)))
    inputs = fused_update.blank_inputs(experiment, sampler.draw(0, pack) if sampler else {})
    inputs = jax.device_put(inputs.on(devices))
    update = fused_update.compile_updates(experiment, devices, state, inputs, donate=True).ready()
    state, outputs = jax.block_until_ready(update(state, inputs))
    calls, began = 0, time.perf_counter()
    while (
        time.perf_counter() - began < seconds
    ):  # As in the learner, one call waits behind the one that runs.
        previous, (state, outputs), calls = outputs, update(state, inputs), calls + 1
        jax.block_until_ready(previous.metrics)
    jax.block_until_ready(outputs)
    return calls * pack / (time.perf_counter() - began)


def _examine(out: Path, agent: str, env: str, seconds: float) -> None:
    """Checks a run's export, and prints its bare rate and its device."""
    layers = [
        settings_file.as_layer(out / "config.toml"),
        ({"launcher": "inline", "inference": "actors"}, ""),
    ]
    _, experiment, sampler = preflight.prepare(agent, env, out, layers, lambda notice: None)
    os.environ.update(devices.thread_environment("learner", experiment.is_small))
    _check_export(out, experiment)
    print(json.dumps([_bare_rate(experiment, sampler, seconds), jax.devices()[0].device_kind]))


if __name__ == "__main__":
    process_setup.keep_freed_memory()
    _examine(Path(sys.argv[1]), sys.argv[2], sys.argv[3], float(sys.argv[4]))
