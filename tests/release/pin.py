"""Stores a tiny run of each agent and its actions, as new fixtures. Run it on a release's commit.

python tests/release/pin.py tests/fixtures/release-VERSION
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import repertory

DISCRETE, CONTINUOUS = "CartPole-v1", "Pendulum-v1"
REPLAY = {"warmup": 64, "batch": 8, "capacity": 256}
ROUNDS = {"rollouts": 2, "length": 16}
MEMORY = {"memory_size": 4, "attention_heads": 2}
DISCRIMINATOR = {"discriminator_hidden": [4], "discriminator_batch": 8}
# By folder: the agent, its environment, and the settings that keep it tiny.
RUNS = {
    "a2c": ("a2c", DISCRETE, {**ROUNDS, **MEMORY, "memory": "lstm"}),
    "awr": ("awr", CONTINUOUS, {**REPLAY, "n_step": 8}),
    "bc": ("bc", DISCRETE, {"batch": 8}),
    "bootstrapped-dqn": ("bootstrapped-dqn", DISCRETE, {**REPLAY, "members": 2}),
    "ddpg": ("ddpg", CONTINUOUS, {**REPLAY, "noise_correlation": 0.5}),
    "dqn": ("dqn", DISCRETE, {**REPLAY, "schedule": "plateau", "accumulate": 2}),
    "impala": ("impala", DISCRETE, {**ROUNDS, **MEMORY, "memory": "transformer", "shared": True}),
    "mpo": ("mpo", CONTINUOUS, REPLAY),
    "ppo": ("ppo", CONTINUOUS, {**ROUNDS, "full_covariance": True}),
    "r2d2": ("r2d2", DISCRETE, {**REPLAY, "memory_size": 4}),
    "reinforce": ("reinforce", DISCRETE, {"episodes": 2, "max_length": 30}),
    "sac": ("sac", CONTINUOUS, REPLAY),
    "td3": ("td3", CONTINUOUS, REPLAY),
    "rnd": ("dqn+rnd", DISCRETE, {**REPLAY, "rnd_hidden": [4]}),
    "gail": ("sac+gail", CONTINUOUS, {**REPLAY, **DISCRIMINATOR, "spectral_norm": True}),
    "airl": ("ppo+airl", DISCRETE, {**ROUNDS, **DISCRIMINATOR}),
}


def random_play(env_id, steps):
    env, rows = gymnasium.make(env_id), []
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        action = env.action_space.sample()
        following, _, terminated, _, _ = env.step(action)
        rows.append((observation, action, terminated))
        observation = env.reset()[0] if terminated else following
    columns = map(np.array, zip(*rows, strict=True))
    return dict(zip(["observations", "actions", "terminals"], columns, strict=True))


def options(name):
    """The arguments of `repertory.train` for one of the tiny runs."""
    agent, env, config = RUNS[name]
    dataset = {"dataset": random_play(env, 60)} if name in ("bc", "gail", "airl") else {}
    run = {"steps": 200, "launcher": "inline", "eval_episodes": int(name == "dqn"), "eval_every": 100}
    return {"agent": agent, "env": env, "config": {"agent": {**config, "hidden": [4]}}, **run, **dataset}


def pin_run(name, folder):
    """Keeps what a resume and a policy read, and the actions that the policy takes."""
    out = repertory.train(**options(name), out=name).out
    shutil.copytree(out, folder, ignore=shutil.ignore_patterns("logs", "tensorboard", "report.html", ".lock"))
    nodes = json.loads((folder / "nodes.json").read_text())
    (folder / "nodes.json").write_text(json.dumps([{**node, "host": "example"} for node in nodes]))
    observations, policy = 3 * random_play(RUNS[name][1], 12)["observations"], repertory.load_policy(out)
    return {
        "observations": observations.tolist(),
        "actions": [policy(each).tolist() for each in observations],
    }


def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(scratch)
        actions = {name: pin_run(name, folder / "runs" / name) for name in RUNS}
    # One entry a line keeps the file short, and its diffs readable.
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in actions.items()]
    (folder / "actions.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
