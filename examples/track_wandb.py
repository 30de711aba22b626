"""Sends a run's metrics to Weights & Biases. It works offline: `wandb sync` uploads the run later."""

import wandb

import repertory

SETTINGS = {"steps": 20_000, "seed": 0, "agent.learning_rate": 1e-3}

if __name__ == "__main__":
    with wandb.init(project="repertory", mode="offline", config=SETTINGS) as run:
        run.define_metric("*", step_metric="env_steps")
        # An evaluation is plotted at the step of the parameters that it scored.
        run.define_metric("eval_*", step_metric="eval_env_steps")
        result = repertory.train("ppo", "CartPole-v1", callback=lambda row: run.log(row), **SETTINGS)
        run.summary["final_return"] = result.eval_return
        run.log_artifact(result.out / "policy", name="policy", type="model")
