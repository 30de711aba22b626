"""The learning table of docs/benchmarks.md: each final policy over 100 episodes, for seeds 0, 1 and 2.

    python benchmarks/learning.py [--only dqn CartPole-v1] [--out DIR]

Exits 1 if a median misses its target. With --out, runs that have finished there are not repeated.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

TASKS = Path(__file__).with_name("tasks.py")
BLIND = "cartpole_without_velocities"


class Row(NamedTuple):
    """A task is a Gymnasium id or a factory in tasks.py. A row with no target is there for comparison."""

    agent: str
    task: str
    steps: int
    target: float | None
    flags: str = ""
    seeds: int = 3

    @property
    def name(self) -> str:
        return f"{self.agent} {self.flags}".strip()


ROWS = [
    Row("dqn", "CartPole-v1", 100_000, 475),
    Row("dqn", "Acrobot-v1", 100_000, -90),
    Row("sac", "Pendulum-v1", 20_000, -175),
    Row("ppo", "CartPole-v1", 100_000, 475),
    Row("ppo", "Pendulum-v1", 200_000, -220),
    Row("ddpg", "Pendulum-v1", 20_000, -175),
    Row("td3", "Pendulum-v1", 20_000, -175),
    Row("mpo", "Pendulum-v1", 50_000, -200),
    Row("a2c", "CartPole-v1", 500_000, 475),
    Row("impala", "CartPole-v1", 500_000, 475),
    Row("awr", "CartPole-v1", 500_000, 475),
    Row("reinforce", "CartPole-v1", 1_000_000, 475),
    Row("r2d2", BLIND, 500_000, 400),
    Row("a2c", BLIND, 500_000, 400, "--agent.memory lstm"),
    Row("ppo", BLIND, 500_000, 400, "--agent.memory lstm"),
    Row("ppo", BLIND, 500_000, 400, "--agent.memory transformer"),
    Row("ppo", BLIND, 500_000, None),
    Row("bootstrapped-dqn", "deep_sea", 42_000, 0.9),
    Row("dqn+rnd", "deep_sea", 42_000, 0.9),
    Row("dqn", "deep_sea", 42_000, None),
    Row("ppo", "LunarLander-v3", 1_000_000, 200, seeds=1),
    Row("ppo", "Hopper-v5", 1_000_000, 2000, seeds=1),
    Row("sac", "HalfCheetah-v5", 100_000, 4000, seeds=1),
    Row("dqn", "minatar_breakout", 1_000_000, 9, seeds=1),
]


def repertory(*words: object) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "repertory", *map(str, words)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def score(row: Row, seed: int, launcher: str, folder: Path) -> float:
    out = folder / "-".join([*row.name.split(), row.task, launcher, str(seed)])
    result = out / "result.json"
    if not (result.exists() and json.loads(result.read_text())["status"] == "finished"):
        flags = ["--steps", row.steps, "--seed", seed, "--launcher", launcher, "--actors", 2, "--out", out]
        env = row.task if row.task[0].isupper() else f"{TASKS}:{row.task}"
        # The evaluator has no say in these runs, and would only take a core from them.
        repertory("train", row.agent, env, *flags, "--eval-episodes", 0, *row.flags.split())
    # Each run is scored on episodes of its own, so that one lucky set of starts cannot carry a row.
    return json.loads(repertory("eval", out, "--episodes", 100, "--seed", seed, "--json"))["mean_return"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", default=[], help="rows that have all of these agents, tasks or flags"
    )
    parser.add_argument("--launcher", default="launchpad")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    rows = [row for row in ROWS if set(options.only) <= {row.task, *row.name.split()}]
    if not rows:
        parser.error(f"no row has {' and '.join(options.only)}")
    print("| agent | task | steps | target | median | each seed |\n|---|---|---|---|---|---|", flush=True)
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        for row in rows:
            returns = [score(row, seed, options.launcher, folder) for seed in range(row.seeds)]
            median, each = statistics.median(returns), ", ".join(f"{value:.4g}" for value in returns)
            missed |= row.target is not None and median < row.target
            cells = row.name, row.task, f"{row.steps // 1000:,}k", row.target or "", f"{median:.4g}", each
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
