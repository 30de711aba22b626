"""Offline RL on data from a half-trained and a random policy, and online RL with prior data.

    python benchmarks/offline.py [--only iql Hopper-v5] [--seeds 1 2] [--out DIR]

It trains the teachers and records their data itself. Exits 1 if a target is missed. With --out, whatever
has finished there is not repeated, so give a new DIR after a change of code or settings.
"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from random_play import random_play
from runs import evaluation, print_row, repertory, score

INLINE = "--launcher", "inline"
TEACHER_SEED, GOAL = 100, 2000
ONLINE = "sac+rlpd", "sac", "sac-ensemble"


class Teacher(NamedTuple):
    """A policy that is trained until its greedy return first reaches `level`.

    It is recorded with its exploration or, if it `may_be_greedy`, in whichever way scores nearer to `level`.
    """

    agent: str
    env: str
    budget: int
    level: int
    eval_every: int
    recorded_steps: int
    may_be_greedy: bool = False


class Task(NamedTuple):
    teacher: Teacher
    random_episodes: int
    updates: dict[str, int]


# Each random policy gives about as many steps as the teacher beside it.
TASKS = [
    Task(
        Teacher("sac", "Pendulum-v1", 20_000, -800, 250, 20_000),
        100,
        dict.fromkeys(["bc", "iql", "td3-bc"], 20_000),
    ),
    Task(
        Teacher("ppo", "Hopper-v5", 1_000_000, 1300, 10_000, 100_000),
        4500,
        {"bc": 100_000, "iql": 60_000, "td3-bc": 100_000},
    ),
]
# This teacher may overshoot its level by 1,000, and with exploration it may return 1,000 less than without.
PRIOR = Teacher("ppo", "Hopper-v5", 1_000_000, 2500, 10_000, 100_000, may_be_greedy=True)
# RLPD's layer-normed ensemble, cut down for a CPU.
ENSEMBLE = (
    "--agent.layer-norm true --agent.hidden 128,128 --agent.batch 128 --agent.critics 5 "
    "--agent.target-critics 2 --agent.replay-ratio 4 --agent.actor-every 2 --agent.n-step 3"
)


def mean_return(data: dict[str, np.ndarray]) -> float:
    return data["rewards"].sum() / np.sum(data["terminals"] | data["timeouts"])


@functools.cache
def recording(teacher: Teacher, root: Path) -> tuple[Path, float, float]:
    """The dataset's file, the teacher's mean return in it, and its return when it acts greedily."""
    out = root / f"teacher-{teacher.env}-{teacher.level}"
    flags = "--stop-at-return", teacher.level, "--eval-episodes", 10, "--eval-every", teacher.eval_every
    with FileLock(f"{out}.lock"):  # Another of these commands may need the same teacher.
        greedy = evaluation(out, teacher.agent, teacher.env, teacher.budget, TEACHER_SEED, *INLINE, *flags)
        if not (file := out / "data.npz").exists():
            sampled = json.loads(repertory("eval", out, "--sample", "--episodes", 50, "--json"))
            ways = [(sampled, ["--sample"]), *([(greedy, [])] if teacher.may_be_greedy else [])]
            scores, way = min(ways, key=lambda each: abs(each[0]["mean_return"] - teacher.level))
            episodes = round(teacher.recorded_steps / scores["mean_length"])
            repertory("record", out, *way, "--episodes", episodes, "--out", file)
    with np.load(file) as data:
        steps, recorded = len(data["rewards"]), mean_return(data)
    print(f"{out.name}: {steps:,} steps that return {recorded:.0f}. Greedily, {greedy['mean_return']:.0f}.")
    return file, recorded, greedy["mean_return"]


def mixed_data(task: Task, root: Path) -> Path:
    file = root / f"mixed-{task.teacher.env}.npz"
    with np.load(recording(task.teacher, root)[0]) as taught, FileLock(f"{file}.lock"):
        if not file.exists():
            chance = random_play(task.teacher.env, task.random_episodes)
            print(f"Random play: {len(chance['rewards']):,} steps that return {mean_return(chance):.0f}.")
            np.savez(file, **{name: np.concatenate([taught[name], each]) for name, each in chance.items()})
    return file


def print_results(agent: str, env: str, what: str, values: list[float]) -> float:
    median = statistics.median(values)
    print_row(agent, env, what, f"{median:,.0f}", "; ".join(f"{each:,.0f}" for each in values))
    return median


def offline_misses(task: Task, root: Path, only: set[str], seeds: list[int]) -> bool:
    """Whether an agent is no better than `bc`, or below the higher of the teacher's two returns."""
    env, medians = task.teacher.env, {}
    for agent in (each for each in task.updates if only <= {each, env}):
        flags, updates = [*INLINE, "--dataset", mixed_data(task, root)], task.updates[agent]
        returns = [score(root / f"{agent}-{env}-{n}", agent, env, updates, n, *flags) for n in seeds]
        medians[agent] = print_results(agent, env, "return", returns)
    cloned = medians.pop("bc", -np.inf)
    return any(each <= cloned or each < max(recording(task.teacher, root)[1:]) for each in medians.values())


def prior_data_misses(root: Path, only: set[str], seeds: list[int]) -> bool:
    """Whether `sac+rlpd` needs over half of the steps that `sac` does. A run that fails counts its budget.

    `sac-ensemble` has the settings of `sac+rlpd` and no data, which shows how much of the gain is the data's.
    """
    env, medians = PRIOR.env, {}
    for name in (each for each in ONLINE if only <= {each, env}):
        flags = [*INLINE, "--stop-at-return", GOAL, "--eval-episodes", 10, "--eval-every", 5000]
        flags += [] if name == "sac" else ENSEMBLE.split()
        flags += ["--dataset", recording(PRIOR, root)[0]] if name == "sac+rlpd" else []
        agent = name.removesuffix("-ensemble")
        runs = [evaluation(root / f"{name}-{env}-{n}", agent, env, 500_000, n, *flags) for n in seeds]
        medians[name] = print_results(name, env, f"steps to {GOAL:,}", [run["env_steps"] for run in runs])
    return medians.get("sac+rlpd", 0) > medians.get("sac", np.inf) / 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[], help="rows that have all of these agents or tasks")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    rows = [{agent, task.teacher.env} for task in TASKS for agent in task.updates]
    if not any(set(options.only) <= row for row in [*rows, *({name, PRIOR.env} for name in ONLINE)]):
        parser.error(f"no row has {' and '.join(options.only)}")
    with tempfile.TemporaryDirectory() as scratch:
        (root := options.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        print_row("agent", "task", "measure", "median", "each seed")
        print_row(*["---"] * 5)
        chosen = root, set(options.only), options.seeds
        return int(any([*(offline_misses(task, *chosen) for task in TASKS), prior_data_misses(*chosen)]))


if __name__ == "__main__":
    sys.exit(main())
