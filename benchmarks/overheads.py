"""What the host spends around an accelerator's work. These figures need no accelerator.

python benchmarks/overheads.py [learner] [sweep]
"""

import dataclasses
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import psutil
from runs import print_row
from runs import repertory as command

import repertory
from repertory.core import Agent, Policy, Queue, Replay, Report, Task

HERE, SECONDS, REPETITIONS = Path(__file__).parent, 6, 3


@dataclasses.dataclass(frozen=True)
class Config:
    pack: int = 0  # With none, it learns from rollouts, as IMPALA does.


def costless(task: Task, config: Config = Config()) -> Agent:
    """An agent whose policy and update compute next to nothing."""

    def act(params: Any, carry: Any, obs: Any, context: Any, key: Any) -> Any:
        return (obs.reshape(len(obs), -1)[:, 0] > params).astype(int), carry, ()

    def update(state: Any, batches: Any, context: Any, key: Any) -> Any:
        return state + 1, Report({"reward": batches["experience"].reward[0, 0]})

    source = Replay(batch=32, pack=config.pack) if config.pack else Queue(length=32, batch=128, max_lag=2)
    return Agent(
        sources={"experience": source},
        policy=Policy(act),
        init=lambda key: jnp.zeros(()),
        update=update,
        publish=lambda state: state,
    )


def _microseconds(env: str, unit: str, **settings: Any) -> float:
    """The CPU time of the learner's process, in all of its threads, for each update or step."""
    marks: list[tuple[float, float, int]] = []
    with tempfile.TemporaryDirectory() as out:

        def callback(row: Mapping[str, Any]) -> bool:
            if len(marks) > 2 and marks[-1][0] - marks[1][0] > SECONDS:
                return True
            if row["updates"] > 1:
                nodes = json.loads(Path(out, "nodes.json").read_text())
                learner = psutil.Process(next(node["pid"] for node in nodes if node["role"] == "learner"))
                marks.append((time.monotonic(), sum(learner.cpu_times()[:2]), row[unit]))
            return False

        settings |= {"steps": 10**12, "eval_episodes": 0, "launcher": "processes", "checkpoint_replay": False}
        repertory.train(f"{HERE / 'overheads.py'}:costless", env, out=out, callback=callback, **settings)
    _, first, *_, last = marks
    return 1e6 * (last[1] - first[1]) / (last[2] - first[2])


def learner() -> None:
    os.environ["REPERTORY_FORM"] = "accelerator"
    print_row("the learner's CPU time", "microseconds")
    for pack in 16, 1:
        found = _microseconds("CartPole-v1", "updates", replay_on="device", actors=1, **{"agent.pack": pack})
        print_row(f"an update, with replay on the device and pack {pack}", f"{found:.1f}")
    found = _microseconds("ALE/Pong-v5", "env_steps", inference="learner", actors=2, envs=128)
    print_row("a step of Pong, with acting in the learner", f"{found:.1f}")
    del os.environ["REPERTORY_FORM"]


def _sweep_seconds(seeds: int, cache: str) -> float:
    os.environ["XDG_CACHE_HOME"] = cache
    with tempfile.TemporaryDirectory() as out:
        flags, began = (
            ["--config", HERE / "workloads/ppo.toml", "--steps", 1024, "--out", out],
            time.monotonic(),
        )
        command("sweep", "ppo", "gymnax/CartPole-v1", "--seeds", seeds, *flags)
        return time.monotonic() - began


def sweep() -> None:
    """Seconds from the start to the exit of a compiled sweep that has next to nothing to learn."""
    times: dict[str, list[list[float]]] = {"empty": [], "filled": []}
    for _ in range(REPETITIONS):
        with tempfile.TemporaryDirectory() as cache:
            for each in times.values():
                each.append([_sweep_seconds(seeds, cache) for seeds in (2, 128)])
    print_row("compilation cache", "2 seeds", "128 seeds", "ratio")
    for name, each in times.items():
        few, many = map(statistics.median, zip(*each, strict=True))
        print_row(name, f"{few:.1f}", f"{many:.1f}", f"{many / few:.2f}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["learner", "sweep"]:
        {"learner": learner, "sweep": sweep}[name]()
