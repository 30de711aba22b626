"""Draws the README's curve: examples/custom_loss.py on CartPole-v1, inline, for seeds 0, 1 and 2.

python benchmarks/readme_curve.py RUNS_FOLDER
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure
from runs import repertory

from repertory.runtime import file_io

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    figure = Figure(figsize=(6.4, 2.2), layout="constrained")
    axes = figure.add_subplot(xlabel="environment steps", ylabel="greedy return", ylim=(0, 520))
    for seed in range(3):
        out, flags = Path(sys.argv[1], str(seed)), ["--steps", 40_000, "--seed", seed, "--launcher", "inline"]
        repertory("train", f"{ROOT}/examples/custom_loss.py:make_agent", "CartPole-v1", "--out", out, *flags)
        rows = [row for row in file_io.read_json_lines(out / "metrics.jsonl") if "eval_return" in row]
        axes.plot([row["eval_env_steps"] for row in rows], [row["eval_return"] for row in rows], label=seed)
    axes.legend(title="seed", loc="lower right")
    figure.savefig(ROOT / "docs/munchausen.png", dpi=100)
