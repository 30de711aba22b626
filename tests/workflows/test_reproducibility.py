"""One seed, one result."""

import os
import signal
import time

import goal_envs
import harness
import numpy as np
import pytest

import repertory
from repertory.job import agent_lookup

pytestmark = [pytest.mark.slow, pytest.mark.ci]


@pytest.mark.parametrize("agent", [*agent_lookup.AGENTS, "dqn+rnd", "dqn+her", "td3+gail", "sac+rlpd"])
def test_inline_one_seed_gives_one_result(agent, tmp_path):
    continuous = agent.partition("+")[0] in (*harness.CONTINUOUS, "td3-bc")
    options = {"steps": 1300, "launcher": "inline", "eval_episodes": 0, "actors": 2}
    options["config"] = {"agent": harness.QUICK_FLASH_SAC if agent == "flash-sac" else {"hidden": [8]}}
    if agent in (*harness.OFFLINE, "td3+gail", "sac+rlpd"):
        data = np.random.default_rng(0).random((50, 4))
        options["dataset"] = {"observations": data[:, : 4 - continuous], "actions": data[:, 0].round()}
        options["dataset"].update(terminals=data[:, 1] < 0.1, rewards=data[:, 2])
    env = "Pendulum-v1" if continuous else goal_envs.Grid if agent == "dqn+her" else "CartPole-v1"
    one, two = (repertory.train(agent, env, out=tmp_path / name, **options) for name in "ab")
    assert harness.trained_digest(one.out) == harness.trained_digest(two.out)


def test_inline_the_result_is_the_same_in_another_interpreter(tmp_path):
    words = ["train", "dqn", "Blackjack-v1", "--steps", 1300, "--launcher", "inline", "--agent.hidden", 8]
    for name in "12":
        done = harness.python(
            "-m", "repertory", *words, "--out", tmp_path / name, env={**os.environ, "PYTHONHASHSEED": name}
        )
        assert done.returncode == 0, done.stderr
    assert harness.trained_digest(tmp_path / "1") == harness.trained_digest(tmp_path / "2")


@pytest.mark.parametrize("agent", ["ppo", "a2c", "reinforce"])
def test_across_processes_rounds_give_one_result_however_nodes_are_delayed(apart, agent, tmp_path):
    words = [
        "train",
        agent,
        f"{harness.SUPPORT / 'envs.py'}:Jittery",
        "--steps",
        12_000,
        "--eval-episodes",
        0,
    ]
    for name in "ab":
        out = tmp_path / name
        with harness.background(*words, *harness.flags(apart), "--agent.hidden", 8, "--out", out) as run:
            harness.wait_until(lambda out=out: harness.is_learning(out))
            for role in ("actor", "learner") * (name == "b"):
                os.kill(harness.pid(out, role), signal.SIGSTOP)
                time.sleep(1.5)
                os.kill(harness.pid(out, role), signal.SIGCONT)
            assert run.wait(120) == 0
    assert harness.trained_digest(tmp_path / "a") == harness.trained_digest(tmp_path / "b")
