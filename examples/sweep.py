"""A sweep over seeds and a setting, which stops hopeless runs early, and a page that compares them all."""

import itertools
import subprocess
import sys

import repertory


def is_hopeless(row):
    """Receives each row of metrics, and stops the run by returning True.

    This is also the place for `wandb.log`, or Optuna's `trial.report`.
    """
    return row["env_steps"] > 5_000 and row.get("eval_return", 500) < 25


if __name__ == "__main__":
    folders = []
    for rate, seed in itertools.product([1e-4, 1e-3], range(3)):
        result = repertory.train(
            "ppo",
            "CartPole-v1",
            steps=10_000,
            eval_every=2_000,
            seed=seed,
            launcher="inline",
            config={"agent": {"learning_rate": rate}},
            callback=is_hopeless,
            out=f"runs/sweep/{rate}-{seed}",
        )
        print(f"rate {rate}, seed {seed}: {result.status}, return {result.eval_return}")
        folders.append(result.out)
    subprocess.run(
        [sys.executable, "-m", "repertory", "report", *folders, "--out", "runs/sweep.html"], check=True
    )
