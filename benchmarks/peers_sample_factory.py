"""Sample Factory's side of speed.py: its MuJoCo example on HalfCheetah. It runs in an environment of its own.

    python benchmarks/peers_sample_factory.py WORKERS

The 64 environments are shared among the workers. The rate runs from the third batch to the last.
"""

import json
import sys
import time
from typing import Any

from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.train import make_runner
from sf_examples.mujoco.train_mujoco import parse_mujoco_cfg, register_mujoco_components

STEPS = 61_440


class Clock(AlgoObserver):
    """Notes the time of every update that the learner reports."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def on_training_step(self, runner: Any, training_iteration_since_resume: int) -> None:
        self.marks.append((time.time(), training_iteration_since_resume * runner.cfg.rollout * 64))


def main(workers: int) -> None:
    register_mujoco_components()
    flags = ["--env=mujoco_halfcheetah", "--device=cpu", "--train_dir=.", f"--train_for_env_steps={STEPS}"]
    _, runner = make_runner(
        parse_mujoco_cfg([*flags, f"--num_workers={workers}", f"--num_envs_per_worker={64 // workers}"])
    )
    runner.register_observer(clock := Clock())
    runner.init()
    runner.run()
    (began, before), (ended, steps) = clock.marks[2], clock.marks[-1]
    print(
        json.dumps(
            {"steps_per_second": (steps - before) / (ended - began), "first_update": clock.marks[0][0]}
        )
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
