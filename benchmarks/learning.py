"""The learning table of docs/benchmarks.md: each final policy's mean return, for seeds 0, 1 and 2.

    python benchmarks/learning.py [--only dqn CartPole-v1] [--seeds 1 2] [--out DIR]

A JAX environment is always compiled, and Brax's row needs Python 3.11 or later.
Exits 1 if a median misses its target. With --out, runs that have finished there are not repeated, and
one that was cut short goes on, so give a new DIR after a change of code or settings.
Several of these commands can share a DIR, each with rows or seeds of its own.
"""

import argparse
import re
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from runs import evaluation, print_row

TASKS = Path(__file__).with_name("tasks.py")
BLIND, BITS = "cartpole_without_velocities", "bit_flip"
SPREAD, SPEAKER = "mpe2.simple_spread_v3:parallel_env", "mpe2.simple_speaker_listener_v4:parallel_env"
SILENCED, TIC_TAC_TOE, CONNECT_FOUR = "silenced_speaker_listener", "tic_tac_toe", "connect_four"
SELF_PLAY = "--self-play --max-restarts 0"  # An illegal move then ends the run.
MINATAR = "--agent.replay-ratio 0.0625 --agent.hidden 128 --agent.batch 32 --agent.capacity 100000"


class Row(NamedTuple):
    """A task is an id or a factory in tasks.py. A row with no target is there for comparison."""

    agent: str
    task: str
    steps: int
    target: float | None
    published: str = ""
    flags: str = ""
    seeds: int = 3
    launcher: str | None = None
    episodes: int = 100

    @property
    def name(self) -> str:
        return f"{self.agent} {self.flags}".strip()

    def folder(self, root: Path, launcher: str, seed: int) -> Path:
        name = f"{self.name.replace('--agent.', '')} {self.task} {self.launcher or launcher} {seed}"
        return root / re.sub(r"[ /:-]+", "-", name)


ROWS = [
    Row("dqn", "CartPole-v1", 100_000, 475, "500 at 50k (Zoo)"),
    Row("dqn", "Acrobot-v1", 100_000, -90, "-76.6 (Zoo)"),
    Row("sac", "Pendulum-v1", 20_000, -175, "-157 (Zoo)"),
    Row("ppo", "CartPole-v1", 100_000, 475, "500 (Zoo)"),
    Row("ppo", "Pendulum-v1", 200_000, -220, "-172 at 100k (Zoo)"),
    Row("ddpg", "Pendulum-v1", 20_000, -175, "-152 (Zoo)"),
    Row("td3", "Pendulum-v1", 20_000, -175, "-152 (Zoo)"),
    Row("mpo", "Pendulum-v1", 50_000, -200),
    Row("a2c", "CartPole-v1", 500_000, 475, "500 (Zoo)"),
    Row("impala", "CartPole-v1", 500_000, 475),
    Row("awr", "CartPole-v1", 500_000, 475),
    Row("reinforce", "CartPole-v1", 1_000_000, 475),
    Row("r2d2", BLIND, 500_000, 400),
    Row("a2c", BLIND, 500_000, 400, flags="--agent.memory lstm"),
    Row("ppo", BLIND, 500_000, 400, "500 at 100k (Zoo)", "--agent.memory lstm --agent.epochs 4"),
    Row(
        "ppo", BLIND, 500_000, 400, flags="--agent.memory transformer --agent.epochs 4 --agent.memory-size 32"
    ),
    Row("ppo", BLIND, 500_000, None, flags="--agent.memory none --agent.epochs 4"),
    Row("bootstrapped-dqn", "deep_sea", 42_000, 0.9, "solves sizes 10 to 50 (bsuite)"),
    Row("dqn+rnd", "deep_sea", 42_000, 0.9),
    Row("dqn", "deep_sea", 42_000, None, "solves none (bsuite)"),
    Row("dqn", "minatar_breakout", 1_000_000, 9, "about 9 (MinAtar)", MINATAR, seeds=1),
    Row("pqn", "CartPole-v1", 200_000, 475),
    Row("ppo", "gymnax/CartPole-v1", 100_000, 475),
    Row("dqn", "gymnax/CartPole-v1", 100_000, 475),
    Row("pqn", "gymnax/CartPole-v1", 200_000, 475),
    Row("sac", "gymnax/Pendulum-v1", 20_000, -175),
    Row("pqn", "gymnax/Breakout-MinAtar", 10_000_000, 28, seeds=1),
    Row("ppo", "brax/inverted_pendulum", 100_000, 900, seeds=1),
]
# These take minutes or hours each. Inline, a run needs one core, so that others can run beside it.
ROWS += [
    row._replace(launcher="inline")
    for row in [
        Row("ppo", "LunarLander-v3", 1_000_000, 200, "242 on v2 (Zoo)"),
        Row("ppo", "Hopper-v5", 1_000_000, 2200, "2,383 on v4 (CleanRL)"),
        Row("ppo", "HalfCheetah-v5", 1_000_000, 3000, "1,443 on v4 (CleanRL); 5,819 on v3 (Zoo)"),
        Row("flash-sac", "Walker2d-v5", 100_000, 2500, "3,299 on v4 (FlashSAC)"),
        Row("sac", "Walker2d-v5", 100_000, None, "690 on v4 (SimbaV2)"),
        Row("flash-sac", "HalfCheetah-v5", 100_000, 7500, "9,815 on v4 (FlashSAC)"),
        Row("sac", "HalfCheetah-v5", 100_000, 4000, "6,156 on v4 (SimbaV2)", seeds=1),
        Row("flash-sac", "Humanoid-v5", 100_000, 2500, "6,138 on v4 (FlashSAC)", seeds=1),
        Row("sac", "Humanoid-v5", 100_000, None, "632 on v4 (SimbaV2)", seeds=1),
        Row("dqn+her", BITS, 40_000, 0.9, "over 0.9 on 10 bits by 5k (SB3)"),
        Row("dqn", BITS, 40_000, None),
        Row("sac+her", "highway_env:parking-v0", 100_000, -10, "-6.76 with TQC (Zoo)", seeds=1),
        Row("ppo", SPREAD, 1_000_000, -19, "random play: -27", episodes=1000),
        Row("mappo", SPREAD, 1_000_000, -19, "random play: -27", episodes=1000),
        Row("mappo", SILENCED, 500_000, None, episodes=1000),
        Row("mappo", SPEAKER, 500_000, None, episodes=1000),
        Row("ppo", TIC_TAC_TOE, 300_000, 0.85, "best possible: 0.96", SELF_PLAY, episodes=1000),
        Row("dqn", TIC_TAC_TOE, 100_000, 0.85, "best possible: 0.96", SELF_PLAY, episodes=1000),
        Row("ppo", CONNECT_FOUR, 500_000, 0.9, "", SELF_PLAY, seeds=1, episodes=1000),
    ]
]


def result(row: Row, root: Path, launcher: str, seed: int) -> float:
    """The mean return, or on the bit-flipping task the share of episodes that reach their goal."""
    env = row.task if set(row.task) & set("/:-") else f"{TASKS}:{row.task}"
    where = ["--launcher", row.launcher] if row.launcher else ["--launcher", launcher, "--actors", 2]
    is_jax = row.task.startswith(("gymnax/", "brax/"))
    flags = [*([] if is_jax else where), *row.flags.split()]
    scores = evaluation(
        row.folder(root, launcher, seed), row.agent, env, row.steps, seed, *flags, episodes=row.episodes
    )
    return float(np.mean(np.array(scores["returns"]) > -15)) if row.task == BITS else scores["mean_return"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", default=[], help="rows that have all of these agents, tasks or values"
    )
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of each row's own")
    parser.add_argument("--launcher", default="launchpad")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    rows = [row for row in ROWS if set(options.only) <= {row.task, *row.name.split()}]
    if not rows:
        parser.error(f"no row has {' and '.join(options.only)}")
    print_row("agent", "task", "steps", "target", "median", "each seed", "published")
    print_row(*["---"] * 7)
    missed, medians = False, {}
    with tempfile.TemporaryDirectory() as scratch:
        root, launcher = options.out or Path(scratch), options.launcher
        for row in rows:
            returns = [result(row, root, launcher, seed) for seed in options.seeds or range(row.seeds)]
            median, each = statistics.median(returns), ", ".join(f"{value:.4g}" for value in returns)
            medians[row.task] = median
            if row.task == SPEAKER and SILENCED in medians:  # Speech must cut the cost by a quarter.
                row = row._replace(target=round(0.75 * medians[SILENCED], 2))
            missed |= row.target is not None and median < row.target
            name, steps = row.name.replace("--agent.", ""), f"{row.steps // 1000:,}k"
            print_row(name, row.task, steps, row.target or "", f"{median:.4g}", each, row.published)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
