"""Sends a run's metrics to a local MLflow store. To browse: mlflow ui --backend-store-uri sqlite:///mlflow.db"""

import re

import mlflow

import repertory

SETTINGS = {"steps": 20_000, "seed": 0, "agent.learning_rate": 1e-3}


def log(row):
    # MLflow allows only some characters in a name, and those from an environment's `info` may have any.
    metrics = {re.sub(r"[^\w./ -]", "_", name): value for name, value in row.items()}
    mlflow.log_metrics(metrics, step=row.get("eval_env_steps", row["env_steps"]))


if __name__ == "__main__":
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    mlflow.set_experiment("repertory")
    with mlflow.start_run():
        mlflow.log_params(SETTINGS)
        result = repertory.train("ppo", "CartPole-v1", callback=log, **SETTINGS)
        mlflow.log_artifacts(result.out / "policy", "policy")
