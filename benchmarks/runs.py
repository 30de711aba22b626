"""Training and scoring through the command line, as a user does. A run that has finished is not repeated."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def repertory(*words: object) -> str:
    command = [sys.executable, "-m", "repertory", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def train(out: Path, agent: str, env: str, steps: int, seed: int, *flags: object) -> None:
    """Trains, or goes on with a run that was cut short. There is no evaluator unless `flags` ask for one."""
    if (out / "run.json").exists():
        repertory("resume", out)
    else:
        no_evaluator = () if "--eval-episodes" in flags else ("--eval-episodes", 0)
        repertory("train", agent, env, "--steps", steps, "--seed", seed, "--out", out, *no_evaluator, *flags)


def evaluation(
    out: Path, agent: str, env: str, steps: int, seed: int, *flags: object, episodes: int = 100
) -> dict[str, Any]:
    """What `repertory eval --json` says of the final policy, and the run's `env_steps`."""
    kept = out / "score.json"
    if not kept.exists():
        train(out, agent, env, steps, seed, *flags)
        # Each run is scored on episodes of its own, so that one lucky set of starts cannot inflate a result.
        scores = json.loads(repertory("eval", out, "--episodes", episodes, "--seed", seed, "--json"))
        last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
        kept.write_text(json.dumps({**scores, "env_steps": last["env_steps"], "seconds": last["seconds"]}))
    return json.loads(kept.read_text())


def score(out: Path, agent: str, env: str, steps: int, seed: int, *flags: object) -> float:
    """The final policy's mean return over 100 episodes."""
    return evaluation(out, agent, env, steps, seed, *flags)["mean_return"]


def steps_to_reach(out: Path, goal: float) -> str:
    """The steps before a run's first evaluation of at least `goal`, as a table's cell."""
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    reached = (row["eval_env_steps"] for row in rows if row.get("eval_return", goal - 1) >= goal)
    return next((f"{steps:,}" for steps in reached), f"over {rows[-1]['env_steps']:,}")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_table(usage: str, *tables: Callable[[Path, Sequence[int]], None]) -> None:
    """A script's command line, which names one of these functions of a folder and the seeds."""
    by_name = {each.__name__: each for each in tables}
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=by_name)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        by_name[options.table]((options.out or Path(scratch)).absolute(), options.seeds)
