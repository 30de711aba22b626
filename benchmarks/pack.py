"""What `pack` does to learning and to speed, on SAC and on prioritised DQN with a sparse reward.

    python benchmarks/pack.py learning [--only Pendulum-v1]    # inline
    python benchmarks/pack.py speed                            # through Reverb; needs an idle machine

A run's score is the mean of its 20 evaluations, which shows slow learning that a final return hides.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import repertory

PACKS = [1, 4, 16, 64]
FULL_SIZE = {"hidden": [256, 256], "batch": 256, "learning_rate": 1e-3}  # SAC's defaults, not the preset.
CASES: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {"agent": "sac", "steps": 7_000, "seeds": 4, "timed_steps": 2_000, "config": FULL_SIZE},
    # The only reward is 1 at the goal, and the ice is slippery.
    "FrozenLake-v1": {"agent": "dqn", "steps": 20_000, "seeds": 10, "timed_steps": 16_000},
    # Every step costs 1, so nothing tells good from bad until the car has reached the flag by chance.
    "MountainCar-v0": {"agent": "dqn", "steps": 60_000, "seeds": 4, "timed_steps": 16_000},
}


def train(env: str, pack: int, **settings: Any) -> tuple[repertory.Result, list[float]]:
    with tempfile.TemporaryDirectory() as out:
        config = {"agent": {"pack": pack, **CASES[env].get("config", {})}}
        result = repertory.train(CASES[env]["agent"], env, actors=2, config=config, out=out, **settings)
        rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    # With a large pack an evaluation may be skipped, so take the latest score at each step count.
    scores = [(row["eval_env_steps"], row["eval_return"]) for row in rows if "eval_return" in row]
    marks = [result.env_steps * i / 20 for i in range(1, 21)] if scores else []
    return result, [max((each for each in scores if each[0] <= mark), default=scores[0])[1] for mark in marks]


def learning(env: str, pack: int) -> str:
    case = CASES[env]
    settings = {"steps": case["steps"], "launcher": "inline", "eval_episodes": 20}
    curves = [train(env, pack, seed=seed, **settings)[1] for seed in range(case["seeds"])]
    scores = [statistics.fmean(curve) for curve in curves]
    error = statistics.stdev(scores) / len(scores) ** 0.5
    final = statistics.median(curve[-1] for curve in curves)
    each = ", ".join(f"{score:.3g}" for score in scores)
    return f"score {statistics.fmean(scores):.3g} +/- {error:.2g}, median final return {final:.3g} ({each})"


def speed(env: str, pack: int) -> str:
    result, _ = train(env, pack, steps=CASES[env]["timed_steps"], launcher="launchpad", eval_episodes=0)
    return f"{result.updates_per_second:.0f} updates/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["learning", "speed"])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--packs", nargs="+", type=int, default=PACKS)
    options = parser.parse_args()
    measure = learning if options.measure == "learning" else speed
    for env in options.only:
        for pack in options.packs:
            print(f"{CASES[env]['agent']} on {env}, pack {pack}: {measure(env, pack)}", flush=True)


if __name__ == "__main__":
    main()
