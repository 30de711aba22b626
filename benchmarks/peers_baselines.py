"""SBX's and Stable-Baselines3's side of speed.py. It runs in the peers' environment.

    python benchmarks/peers_baselines.py sbx|sb3 rate|solve WORKLOAD NUMBER

`rate` prints JSON for the workload of that name in workloads/. `solve` runs RL Zoo's settings until an
evaluation meets the goal, and fails if none does. NUMBER is the seed for `solve`, and for `rate`, how
many updates SAC makes in one call.
"""

import importlib
import json
import sys
import time
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env

TIMED_SECONDS = 7
# Steps, goal, and steps between evaluations.
GOALS = {"ppo": (100_000, 475, 5_000), "sac": (20_000, -200, 1_000)}
WIDE = {"net_arch": [256, 256]}


def workload(peer: Any, name: str, fused: int) -> tuple[Any, float]:
    """The model, and its updates for each step."""
    if name == "sac":
        settings = {"learning_rate": 1e-3, "batch_size": 256, "learning_starts": 100, "policy_kwargs": WIDE}
        return peer.SAC("MlpPolicy", "Pendulum-v1", train_freq=fused, gradient_steps=fused, **settings), 1
    if name == "dqn":  # In bursts, as in RL Zoo, which is the faster way for both.
        settings = {"learning_rate": 2.3e-3, "batch_size": 64, "learning_starts": 1000, "policy_kwargs": WIDE}
        return peer.DQN("MlpPolicy", "CartPole-v1", train_freq=256, gradient_steps=128, **settings), 0.5
    settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "learning_rate": 1e-3, "gae_lambda": 0.95}
    return peer.PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), **settings), 1 / 1024


def from_zoo(peer: Any, name: str, seed: int) -> Any:
    if name == "sac":
        return peer.SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=seed)
    settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    falling = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    return peer.PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), seed=seed, **settings, **falling)


class Clock(BaseCallback):
    """Notes the time after every burst of updates. The rate leaves out the first two, which compile."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[tuple[float, int]] = []

    def _on_rollout_start(self) -> None:
        if self.model._n_updates:
            self.marks.append((time.time(), self.model.num_timesteps))

    def _on_step(self) -> bool:
        return len(self.marks) < 4 or time.time() - self.marks[2][0] < TIMED_SECONDS


def main(library: str, measure: str, name: str, number: str) -> None:
    peer = importlib.import_module({"sbx": "sbx", "sb3": "stable_baselines3"}[library])
    if measure == "solve":
        model, (steps, goal, every) = from_zoo(peer, name, seed=int(number)), GOALS[name]
        envs = make_vec_env(model.env.get_attr("spec")[0].id, 10, seed=int(number) + 1000)
        stop = StopTrainingOnRewardThreshold(goal)
        evaluation = EvalCallback(envs, stop, n_eval_episodes=10, eval_freq=every // model.n_envs, verbose=0)
        model.learn(steps, evaluation)
        if evaluation.best_mean_reward < goal:
            sys.exit(f"{library} did not reach {goal}.")
        return print("{}")
    (model, ratio), clock = workload(peer, name, fused=int(number)), Clock()
    model.learn({"sac": 6_000, "dqn": 50_000, "ppo": 200_000}[name], clock)
    (began, before), (ended, steps) = clock.marks[2], clock.marks[-1]
    rate = (steps - before) / (ended - began)
    found = {"steps_per_second": rate, "updates_per_second": rate * ratio, "first_update": clock.marks[0][0]}
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
