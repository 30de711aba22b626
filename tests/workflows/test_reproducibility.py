"""One seed, one result. `test_runs.py` shows that for plain DQN, and that another seed gives another."""

import os
import signal
import time

import goal_envs
import harness
import numpy as np
import pytest

import repertory
from repertory import cli

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("agent", "env"), [("impala", "Blackjack-v1"), ("td3+gail", "Pendulum-v1")])
def test_inline_one_seed_gives_one_result(agent, env, tmp_path):
    """Between them they have a queue, replay, a dataset and exploration noise."""
    options = {"steps": 1100, "launcher": "inline", "eval_episodes": 0, "actors": 2, **harness.SMALL}
    if agent == "td3+gail":
        data = np.random.default_rng(0).random((50, 4))
        options["dataset"] = {
            "observations": data[:, :3],
            "actions": data[:, 3],
            "terminals": data[:, 1] < 0.1,
        }
    one, two = (repertory.train(agent, env, out=tmp_path / name, **options) for name in "ab")
    assert harness.trained_digest(one.out) == harness.trained_digest(two.out)


def test_inline_the_result_is_the_same_in_another_interpreter(tmp_path):
    """Its strings hash differently, which would show in the order of a set of a Dict's keys."""
    words = ["train", "dqn+her", f"{goal_envs.__file__}:Grid", "--steps", "1300", "--launcher", "inline"]
    words += ["--agent.hidden", "16", "--eval-episodes", "0", "--out"]
    environment = {**os.environ, "PYTHONHASHSEED": "random"}
    done = harness.python("-m", "repertory", *words, tmp_path / "a", env=environment)
    assert done.returncode == cli.main([*words, str(tmp_path / "b")]) == 0, done.stderr
    assert harness.trained_digest(tmp_path / "a") == harness.trained_digest(tmp_path / "b")


def test_across_processes_rounds_give_one_result_however_nodes_are_delayed(tmp_path):
    waiting = ["learner", "actor"]

    def pause_a_node(row):
        if row["updates"] and waiting:
            pid = harness.pid(tmp_path / "b", waiting.pop())
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.5)
            os.kill(pid, signal.SIGCONT)

    env = f"{harness.SUPPORT / 'envs.py'}:Jittery"
    options = {"steps": 12_000, "launcher": "processes", "actors": 2, "eval_episodes": 0, **harness.SMALL}
    one = repertory.train("ppo", env, out=tmp_path / "a", **options)
    two = repertory.train("ppo", env, out=tmp_path / "b", callback=pause_a_node, **options)
    assert not waiting and harness.trained_digest(one.out) == harness.trained_digest(two.out)
