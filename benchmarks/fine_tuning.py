"""Whether `--init-from` keeps the source's return, and improves on it, with default settings.

    python benchmarks/fine_tuning.py [--only Hopper-v5 iql] [--seeds 1 2] [--out DIR]

It trains the sources itself. A fall is the share of the way from the source's return to a random policy's.
Exits 1 if any evaluation falls by more than a fifth. With --out, whatever has finished there is not repeated,
so give a new DIR after a change of code or settings.
"""

import argparse
import functools
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from random_play import random_play
from runs import print_row, repertory

INLINE, SMALL = ("--launcher", "inline"), ("--agent.hidden", "64,64")
SOURCE_SEED, EPISODES, LARGEST_FALL = 100, 50, 0.2


class Row(NamedTuple):
    env: str
    agent: str
    source: str
    steps: int

    def name(self, seed: int) -> str:
        return f"{self.agent}-from-{self.source.replace('/', '-')}-{seed}"


ROWS = [
    Row("Pendulum-v1", "sac", "sac", 20_000),
    Row("Pendulum-v1", "sac", "sac/best", 20_000),
    Row("Pendulum-v1", "sac", "iql", 20_000),
    Row("Pendulum-v1", "ppo", "bc", 60_000),
    Row("Hopper-v5", "sac", "sac", 20_000),
    Row("Hopper-v5", "sac", "sac/best", 20_000),
    Row("Hopper-v5", "sac", "iql", 20_000),
    Row("Hopper-v5", "ppo", "bc", 60_000),
]
TEACHERS = {
    "Pendulum-v1": "--steps 20000 --eval-every 2000",
    "Hopper-v5": "--steps 150000 --eval-every 5000 --stop-at-return 1500 --agent.hidden 64,64",
}
OFFLINE_UPDATES = {"Pendulum-v1": 4_000, "Hopper-v5": 10_000}


def has_finished(out: Path) -> bool:
    return (out / "result.json").exists() and read(out / "result.json")["status"] == "finished"


def read(file: Path) -> dict:
    return json.loads(file.read_text())


def train(out: Path, *words: object) -> None:
    if not has_finished(out):
        repertory(*(("resume", out) if out.exists() else ("train", *words, *INLINE, "--out", out)))


@functools.cache
def train_sources(env: str, root: Path) -> None:
    """Trains `sac`, and then `iql` and `bc` on 50 of its episodes."""
    teacher, data = root / env / "sac", root / env / "data.npz"
    train(teacher, "sac", env, "--seed", SOURCE_SEED, *TEACHERS[env].split())
    if not data.exists():
        repertory("record", teacher, "--sample", "--episodes", EPISODES, "--out", data)
    steps = read(teacher / "result.json")["env_steps"]
    if read(teacher / "best/score.json")["env_steps"] >= steps - 1_000:  # `policy` and `best` should differ.
        repertory("resume", teacher, "--steps", steps + 5_000, "--stop-at-return", "none")
    for agent in ("iql", "bc"):
        flags = "--dataset", data, "--steps", OFFLINE_UPDATES[env], "--eval-episodes", 0, *SMALL
        train(root / env / agent, agent, env, "--seed", SOURCE_SEED, *flags)


def saved_return(folder: Path, name: str) -> float:
    """The return of a run's saved policy, or with a name such as `sac/best`, of its best one."""
    kept = folder / f"{name.replace('/', '-')}.json"
    if not kept.exists():
        run, _, best = name.partition("/")
        flags = *(["--best"] if best else []), "--episodes", EPISODES, "--json"
        kept.write_text(repertory("eval", folder / run, *flags))
    return read(kept)["mean_return"]


@functools.cache
def random_return(env: str) -> float:
    return float(random_play(env, 100)["rewards"].sum()) / 100


def evaluations(row: Row, seed: int, root: Path) -> list[float]:
    """The run's own evaluations: by default, 10 episodes at step 0 and after each twentieth of the run."""
    out = root / row.env / row.name(seed)
    source = root / row.env / row.source
    train(out, row.agent, row.env, "--init-from", source, "--steps", row.steps, "--seed", seed)
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [each["eval_return"] for each in rows if "eval_return" in each]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[], help="rows that have all of these tasks or agents")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path)
    options, missed = parser.parse_args(), False
    if not (rows := [row for row in ROWS if set(options.only) <= set(row)]):
        parser.error(f"no row has {' and '.join(options.only)}")
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.out or Path(scratch)).resolve()
        print_row("task", "run", "steps", "source", "random", "lowest", "largest fall", "the saved policy")
        print_row(*["---"] * 8)
        for row in rows:
            train_sources(row.env, root)
            start, chance = saved_return(root / row.env, row.source), random_return(row.env)
            runs = [evaluations(row, seed, root) for seed in options.seeds]
            falls = [max(0, (start - min(run)) / (start - chance)) for run in runs]
            missed |= max(falls) > LARGEST_FALL
            print_row(
                *(row.env, f"{row.agent} from {row.source}", f"{row.steps // 1000}k"),
                *(f"{start:,.0f}", f"{chance:,.0f}"),
                "; ".join(f"{min(run):,.0f}" for run in runs),
                ", ".join(f"{fall:.0%}" for fall in falls),
                "; ".join(f"{saved_return(root / row.env, row.name(seed)):,.0f}" for seed in options.seeds),
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
