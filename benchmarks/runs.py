"""Training and scoring through the command line, as a user does. A run that has finished is not repeated."""

import json
import subprocess
import sys
from pathlib import Path


def repertory(*words: object) -> str:
    command = [sys.executable, "-m", "repertory", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def score(out: Path, agent: str, env: str, steps: int, seed: int, *flags: object) -> float:
    """The final policy's mean return over 100 episodes."""
    kept = out / "score.json"
    if not kept.exists():
        if (out / "run.json").exists():
            repertory("resume", out)
        else:
            # These runs need no evaluator, which would only take a core from them.
            repertory(
                "train",
                agent,
                env,
                "--steps",
                steps,
                "--seed",
                seed,
                "--eval-episodes",
                0,
                "--out",
                out,
                *flags,
            )
        # Each run is scored on episodes of its own, so that one lucky set of starts cannot inflate a result.
        kept.write_text(repertory("eval", out, "--episodes", 100, "--seed", seed, "--json"))
    return json.loads(kept.read_text())["mean_return"]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
