"""RLlib's side of speed.py. It runs in the peers' environment, and prints JSON.

python benchmarks/peers_rllib.py ppo|impala|spread ENV_RUNNERS
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

TIMED_SECONDS = 10


def as_spread(config: Any) -> Any:
    """One policy for all three agents. A batch counts the game's steps, each of which gives three rows."""
    from mpe2 import simple_spread_v3
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
    from ray.tune.registry import register_env

    register_env("spread", lambda _: ParallelPettingZooEnv(simple_spread_v3.parallel_env()))
    return config.environment("spread").multi_agent(
        policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared", count_steps_by="env_steps"
    )


def build(name: str, runners: int) -> Any:
    """The workload of that name, with its 8 environments spread over the runners."""
    from ray.rllib.algorithms import impala, ppo

    if name != "impala":
        config = ppo.PPOConfig().training(
            train_batch_size_per_learner=1024,
            minibatch_size=256,
            num_epochs=4,
            lambda_=0.95,
            use_kl_loss=False,
        )
    else:
        config = impala.IMPALAConfig().training(train_batch_size_per_learner=512)
        config = config.env_runners(rollout_fragment_length=64).reporting(min_time_s_per_iteration=2)
    model = {"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False}
    config = config.environment("CartPole-v1").training(lr=1e-3).rl_module(model_config=model)
    if name == "spread":
        config = as_spread(config)
    config = config.env_runners(num_env_runners=runners, num_envs_per_env_runner=8 // max(1, runners))
    return config.learners(num_learners=0).build_algo()


def main(name: str, runners: str) -> None:
    import ray

    ray.init(address="local", num_cpus=4, include_dashboard=False, log_to_driver=False)
    algorithm, marks = build(name, int(runners)), []
    while len(marks) < 3 or time.time() - marks[1][0] < TIMED_SECONDS:
        steps = algorithm.train().get("env_runners", {}).get("num_env_steps_sampled_lifetime", 0)
        marks.append((time.time(), steps))
    (began, before), (ended, steps) = marks[1], marks[-1]
    print(json.dumps({"steps_per_second": (steps - before) / (ended - began)}), flush=True)
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        main(*sys.argv[1:])
