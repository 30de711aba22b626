"""Pins runs whose meaning depends on the rules of the release that made them. Run it on that commit.

PYTHONPATH=tests/support python tests/release/pin_cases.py FOLDER [CASE...]
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import awkward_envs
import numpy as np

import repertory
from repertory import cli

REPLAY = {"warmup": 32, "batch": 8, "capacity": 32, "pack": 2, "encoder": "flat", "replay_ratio": 1}
ROUNDS = {"rollouts": 2, "length": 16, "learning_rate": 0.01}
UNNORMALISED = {"normalise_observations": False, "activation": "gelu", "learning_rate": 1e-4}
BOXES = {"warmup": 32, "batch": 8, "capacity": 32, "pack": 2}
# By folder: the agent, a class of `awkward_envs`, its arguments, and the agent's settings.
CASES = {
    "float-image": ("awr", "FloatImage", {}, {**REPLAY, **UNNORMALISED, "n_step": 2}),
    "normalised-float-image": ("ppo", "FloatImage", {}, {**ROUNDS, "encoder": "flat"}),
    "wide-bounds": ("ppo", "WideBounds", {"best": 50}, ROUNDS),
    "action-unit": ("ppo", "WideBounds", {"best": 3, "bound": 1000}, ROUNDS),
    "critic-keys": ("ppo", "PrivilegedState", {}, ROUNDS),
    "mask-method": ("dqn", "MaskMethod", {"strict": False}, {**REPLAY, "learning_rate": 0.02}),
    "custom-agent": ("agents:renamed_sac", "WideBounds", {"best": 50}, BOXES),
    "joint-actions": ("dqn", "TwoChoices", {"form": "dict"}, {**REPLAY, "learning_rate": 0.02}),
}


def situations(name):
    """The observation and the `info` for each of the three questions."""
    _, kind, kwargs, _ = CASES[name]
    env = getattr(awkward_envs, kind)(**kwargs)
    env.asked = 0
    for question in range(3):
        env.question = question
        yield env.observe(), env.info()


def behaviour(name, folder):
    """For each question, the greedy action, and the mean of a hundred sampled ones, as flat lists."""

    def as_numbers(action):
        return np.hstack(list(action.values()) if isinstance(action, dict) else [action]).astype(float)

    found = {}
    for sample, count in (("greedy", 1), ("sample", 100)):
        policy, rows = repertory.load_policy(folder, sample=sample == "sample"), []
        takes_mask = json.loads((folder / "policy/policy.json").read_text())["takes_mask"]
        for observation, info in situations(name):
            mask = info.get("action_mask", np.ones(3)) if takes_mask else None
            rows.append(np.mean([as_numbers(policy(observation, mask)) for _ in range(count)], 0).tolist())
        found[sample] = rows
    return found


def pin(name, folder):
    agent, kind, kwargs, config = CASES[name]
    options = {"steps": 400, "launcher": "inline", "eval_episodes": 0, "env_kwargs": kwargs}
    out = repertory.train(
        agent, f"awkward_envs:{kind}", config={"agent": {**config, "hidden": [4]}}, out=name, **options
    ).out
    unwanted = shutil.ignore_patterns(
        "logs", "tensorboard", "report.html", ".lock", "nodes.json", "trusted-*"
    )
    shutil.copytree(out, folder, ignore=unwanted)
    description = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps({**description, "import_path": []}, indent=2) + "\n")
    (folder / "behaviour.json").write_text(json.dumps(behaviour(name, folder)) + "\n")
    if name == "custom-agent":
        assert cli.main(["export", str(out), "--out", str(folder / "exported.jax")]) == 0


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for case in sys.argv[2:] or CASES:
            pin(case, target / case)
