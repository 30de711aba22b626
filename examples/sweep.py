"""A sweep over seeds and a setting, which stops hopeless runs early, and a page that compares them all."""

import repertory


def is_hopeless(row):
    """Receives each run's rows of metrics, and stops that run by returning True.

    This is also the place for `wandb.log`, or Optuna's `trial.report`. The report scores only the seeds
    that finish, so stopping runs suits a search, and would flatter a comparison.
    """
    return row["env_steps"] > 5_000 and row.get("eval_return", 500) < 25


if __name__ == "__main__":
    results = repertory.sweep(
        "ppo",
        "CartPole-v1",
        seeds=3,
        vary={"agent.learning_rate": [1e-4, 1e-3]},
        jobs=2,
        steps=10_000,
        eval_every=2_000,
        launcher="inline",
        callback=is_hopeless,
        out="runs/sweep",
    )
    for result in results:
        print(f"{result.out.name}: {result.status}, return {result.eval_return}")
