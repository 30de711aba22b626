"""Learning from data on Pendulum-v1, scored from a random policy (0) to the teacher (1), seeds 0, 1 and 2.

    python benchmarks/imitation.py [--only bc] [--out DIR]

It trains the teachers and records their demonstrations itself. Exits 1 if a target is missed.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from random_play import random_play
from runs import print_row, repertory, score

ENV, BAD_ENV = "Pendulum-v1", f"{Path(__file__).with_name('tasks.py')}:pendulum_reversed"
TEACHER_SEED = 100
# The agent, its data, its steps, and its target.
ROWS = [
    ("bc", "expert", 10_000, 0.85),
    ("sac+gail", "expert", 10_000, 0.85),
    ("ppo+airl", "expert", 200_000, 0.85),
    ("bc", "mixed", 10_000, None),
    ("awr", "mixed", 10_000, None),
    ("sac+gail", "bad", 5_000, 0.85),
    ("ppo+airl", "bad", 100_000, 0.85),
]


def prepare(root: Path) -> dict[str, float]:
    """Writes the three datasets, and returns each teacher's return. The bad one minimises it."""
    returns = {}
    for name, env, sign in (("expert", ENV, 1), ("bad", BAD_ENV, -1)):
        flags = "--launcher", "inline", "--agent.hidden", "64,64", "--agent.batch", 128
        returns[name] = sign * score(root / f"teacher-{name}", "sac", env, 15_000, TEACHER_SEED, *flags)
        if not (root / f"{name}.npz").exists():
            repertory("record", root / f"teacher-{name}", "--episodes", 25, "--out", root / f"{name}.npz")
    if not (root / "mixed.npz").exists():
        with np.load(root / "expert.npz") as expert:
            mixed = {
                name: np.concatenate([expert[name], values]) for name, values in random_play(ENV, 25).items()
            }
        np.savez(root / "mixed.npz", **mixed)
    return {**returns, "mixed": returns["expert"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", default=[], help="rows that have all of these agents or datasets"
    )
    parser.add_argument("--launcher", default="inline")
    parser.add_argument("--out", type=Path)
    options, medians, missed = parser.parse_args(), {}, False
    with tempfile.TemporaryDirectory() as scratch:
        root = options.out or Path(scratch)
        teachers, chance = prepare(root), random_play(ENV, 300)["rewards"].sum() / 300
        print(
            "Returns: random {0:.0f}, teacher {expert:.0f}, bad teacher {bad:.0f}\n".format(
                chance, **teachers
            )
        )
        print_row("agent", "data", "steps", "target", "median", "each seed")
        print_row(*["---"] * 6)
        for agent, data, steps, target in (row for row in ROWS if set(options.only) <= set(row)):
            flags = "--dataset", root / f"{data}.npz", "--launcher", options.launcher
            returns = [
                score(root / f"{agent}-{data}-{options.launcher}-{seed}", agent, ENV, steps, seed, *flags)
                for seed in range(3)
            ]
            scores = [(value - chance) / (teachers[data] - chance) for value in returns]
            medians[agent, data] = median = statistics.median(scores)
            missed |= target is not None and median < target
            each = ", ".join(f"{value:.2f}" for value in scores)
            print_row(agent, data, f"{steps // 1000}k", target or "", f"{median:.2f}", each)
    return int(missed or medians.get(("awr", "mixed"), np.inf) <= medians.get(("bc", "mixed"), -np.inf))


if __name__ == "__main__":
    sys.exit(main())
