"""The steps a second of one joined actor, which reaches `repertory serve` over loopback.

    python benchmarks/joined.py [WORKLOAD...] [--baseline CHECKOUT]

With a baseline, the two checkouts take turns, and each figure is the median of its turns.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import psutil

HERE = Path(__file__).resolve().parent
_TINY_IMPALA = f"{HERE / 'tiny_impala.py'}:make_agent"
_ON_FRAMES = ["--config", str(HERE / "workloads/impala-pong.toml"), "--envs-per-actor", "8"]
# Each workload's agent, environment and flags. With `impala`, the actor sets the pace.
WORKLOADS = {
    "cartpole": ("impala", "CartPole-v1", ["--config", str(HERE / "workloads/impala.toml")]),
    "pong": (_TINY_IMPALA, "ale_py:ALE/Pong-v5", _ON_FRAMES),
    "cartpole-dqn": ("dqn", "CartPole-v1", []),
    "cartpole-ppo": ("ppo", "CartPole-v1", []),
    "noise": (_TINY_IMPALA, f"{HERE / 'joined.py'}:Noise", _ON_FRAMES),
}
_SETTLING_SECONDS, _LONGEST_START_SECONDS = 2, 180


class Noise(gymnasium.Env):
    """The worst case for a network: frames that cost nothing to make, and that cannot be compressed."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self) -> None:
        self._frames, self._steps = np.random.default_rng(0).integers(0, 256, (64, 4, 84, 84), np.uint8), 0

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self._steps = 0
        return self._frames[0].copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        return self._frames[self._steps % 64].copy(), 0.0, False, self._steps >= 500, {}


class Rates(NamedTuple):
    """Steps a second, and the CPU microseconds a step of all processes and of the two commands' own."""

    steps: float
    all_cpu: float
    commands_cpu: float


@contextlib.contextmanager
def _started(checkout: Path, folder: Path, *words: str) -> Iterator[psutil.Popen]:
    env = {**os.environ, "PYTHONPATH": str(checkout), "XDG_CONFIG_HOME": str(folder)}
    with open(folder / "output", "a") as output:
        command = [sys.executable, "-m", "repertory", *words]
        process = psutil.Popen(command, cwd=folder, env=env, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _learning_rows(folder: Path) -> list[dict[str, Any]]:
    file = folder / "run/metrics.jsonl"
    rows = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else [])
    return [row for row in rows if row["updates"]]


def _cpu_seconds(processes: list[psutil.Process]) -> np.ndarray:
    return np.array([sum(each.cpu_times()[:2]) for each in processes])


def measure(checkout: Path, workload: str, seconds: float) -> Rates:
    agent, env, flags = WORKLOADS[workload]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = ["serve", agent, env, *flags, "--port", str(port), "--actors", "0", "--out", "run"]
    serve += ["--steps", "1e9", "--eval-episodes", "0"]
    join = ["join", f"127.0.0.1:{port}", "--actors", "1", "--agent", agent, "--env", env]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        commands = [stack.enter_context(_started(checkout, folder, *words)) for words in (serve, join)]
        deadline = time.monotonic() + _LONGEST_START_SECONDS
        while not _learning_rows(folder):
            if time.monotonic() > deadline or any(each.poll() is not None for each in commands):
                sys.exit(f"{workload} did not start in {checkout}:\n{(folder / 'output').read_text()}")
            time.sleep(0.2)
        time.sleep(_SETTLING_SECONDS)
        processes = [*commands, *(child for each in commands for child in each.children(recursive=True))]
        skipped, before = len(_learning_rows(folder)), _cpu_seconds(processes)
        time.sleep(seconds)
        rows, used = _learning_rows(folder)[skipped:], _cpu_seconds(processes) - before
    rate = np.polyfit(*([row[name] for row in rows] for name in ("seconds", "env_steps")), 1)[0]
    microseconds = 1e6 * used / (rate * seconds)
    return Rates(rate, microseconds.sum(), microseconds[: len(commands)].sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["cartpole", "pong"], help=", ".join(WORKLOADS))
    parser.add_argument("--baseline", type=Path, help="another checkout of Repertory, to compare with")
    parser.add_argument("--turns", type=int, default=3, help="runs of each checkout on each workload")
    parser.add_argument("--seconds", type=float, default=10, help="how long each run is timed for")
    options = parser.parse_args()
    checkouts = {"this": HERE.parent} | ({"baseline": options.baseline.resolve()} if options.baseline else {})
    print("| workload | checkout | steps/s | each turn | CPU us a step | of which the commands' own |")
    print("|---|---|---|---|---|---|")
    for workload in options.workloads:
        turns: dict[str, list[Rates]] = {name: [] for name in checkouts}
        for turn in range(options.turns):
            for name in sorted(checkouts, reverse=bool(turn % 2)):
                turns[name].append(measure(checkouts[name], workload, options.seconds))
        medians = {name: Rates(*map(statistics.median, zip(*turns[name], strict=True))) for name in turns}
        for name, (steps, all_cpu, commands_cpu) in medians.items():
            each = ", ".join(f"{rates.steps:.0f}" for rates in turns[name])
            print(f"| {workload} | {name} | {steps:,.0f} | {each} | {all_cpu:.1f} | {commands_cpu:.1f} |")
        if options.baseline:
            share = medians["this"].steps / medians["baseline"].steps
            print(f"| {workload} | this / baseline | {share:.1%} | | | |", flush=True)


if __name__ == "__main__":
    main()
