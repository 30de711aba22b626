"""The learning table of docs/benchmarks.md: each final policy over 100 episodes, for three seeds.

    python benchmarks/learning.py [--only dqn] [--seeds 0 1 2] [--out DIR]

Exits 1 if a median misses its target. With --out, runs that have finished there are not repeated.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROWS = [
    ("dqn", "CartPole-v1", 100_000, 475),
    ("dqn", "Acrobot-v1", 100_000, -90),
    ("sac", "Pendulum-v1", 20_000, -175),
    ("ppo", "CartPole-v1", 100_000, 475),
    ("ppo", "Pendulum-v1", 200_000, -220),
]


def repertory(*words: object) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "repertory", *map(str, words)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def score(agent: str, env: str, steps: int, seed: int, launcher: str, folder: Path) -> float:
    out = folder / f"{agent}-{env}-{launcher}-{seed}"
    result = out / "result.json"
    if not (result.exists() and json.loads(result.read_text())["status"] == "finished"):
        flags = ["--steps", steps, "--seed", seed, "--launcher", launcher, "--actors", 2, "--out", out]
        repertory("train", agent, env, *flags)
    # Each run is scored on episodes of its own, so that one lucky set of starts cannot carry a row.
    return json.loads(repertory("eval", out, "--episodes", 100, "--seed", seed, "--json"))["mean_return"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[], help="agents or tasks")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--launcher", default="launchpad")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    rows = [row for row in ROWS if not options.only or set(options.only) & set(row)]
    if not rows:
        parser.error(f"no row has {' or '.join(options.only)}")
    print("| agent | task | steps | target | median | each seed |\n|---|---|---|---|---|---|", flush=True)
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        for agent, env, steps, target in rows:
            returns = [score(agent, env, steps, seed, options.launcher, folder) for seed in options.seeds]
            median, each = statistics.median(returns), ", ".join(f"{value:.1f}" for value in returns)
            missed |= median < target
            print(f"| {agent} | {env} | {steps // 1000}k | {target} | {median:.1f} | {each} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
