"""A compiled run as its user sees it. `test_compiled_data.py` checks what its agent gets."""

import functools
import json
import signal

import agents
import counting
import gymnasium
import harness
import jax
import jax_envs
import launching
import numpy as np
import pytest
from harness import CONTINUOUS

import repertory
from repertory.cli import main
from repertory.core import Replay
from repertory.store import run_folder

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
DELAYED = f"{jax_envs.__file__}:Delayed"
SMALL_DQN = {"agent.hidden": [16], "agent.warmup": 100, "agent.capacity": 600, "agent.batch": 16}


def test_a_jax_environment_is_compiled_unless_the_run_needs_another_launcher():
    def launcher(agent="dqn", env=jax_envs.Delayed, **settings):
        return harness.prepare(agent, env, **{"launcher": None, **settings}).job.run.launcher

    assert launcher() == launcher(actors=4) == "compiled"
    assert launcher(debug=True) == "inline" and launcher(inference="learner") == "processes"
    assert launcher(env="CartPole-v1") != "compiled"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dqn", "CartPole-v1", "--launcher", "compiled"], "needs a JAX environment.* inline or .*processes"),
        (["dqn", DELAYED, "--agent.capacity", "1e13", "--steps", "1e13"], "would take .* GB.*agent.capacity"),
        (
            ["dqn", DELAYED, "--agent.capacity", "2000", "--envs-per-actor", "500"],
            "an item from each of the 500",
        ),
        (
            ["dqn", DELAYED, "--launcher", "compiled", "--inference", "learner"],
            "needs the processes launcher",
        ),
        (["dqn", DELAYED, "--devices", "2"], "devices is 2, and the learner has 1"),
    ],
)
def test_what_it_cannot_serve_is_refused(words, message, tmp_path):
    agent, env, *flags = words
    settings = {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    with pytest.raises(ValueError, match=message):
        repertory.train(agent, env, out=tmp_path, **settings)
    assert not (tmp_path / "run.json").exists()


def test_a_replay_too_large_for_an_accelerator_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("repertory.runtime.devices.Devices.memory_bytes", 10**6)
    with pytest.raises(ValueError, match=r"Replay would take .* on the device .* --launcher processes"):
        repertory.train("dqn", jax_envs.Delayed, out=tmp_path)


# Other tests here learn from rollouts, from replay and with an add-on.
@pytest.mark.slow
@pytest.mark.parametrize("agent", ["reinforce", "td3"])
def test_agents_on_whole_episodes_and_on_box_actions_credit_a_delayed_reward(agent, either_form, tmp_path):
    env = functools.partial(jax_envs.Delayed, continuous=agent in CONTINUOUS)
    steps = 5_000 if agent in CONTINUOUS else 20_000
    small = {"agent.hidden": [32, 32], "agent.learning_rate": 3e-3} if agent in CONTINUOUS else {}
    result = harness.train_from_a_bad_start(agent, env, steps=steps, eval_episodes=50, out=tmp_path, **small)
    assert result.eval_return > 0.93 and run_folder.settings(tmp_path)["launcher"] == "compiled"


@pytest.mark.slow
def test_a_policy_remembers(either_form, tmp_path):
    options = {"steps": 12_000, "eval_episodes": 50, "agent.memory": "lstm", "agent.memory_size": 16}
    assert harness.train_from_a_bad_start("ppo", jax_envs.Memory, out=tmp_path, **options).eval_return == 1


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["compiled", "inline"])
def test_a_mask_is_honoured_in_exploration_and_by_the_saved_policy(launcher, tmp_path):
    result = repertory.train(
        "dqn", jax_envs.Masked, steps=3000, launcher=launcher, out=tmp_path, **harness.SMALL
    )
    assert max(harness.series(tmp_path, "episode_return")) <= 1 == result.eval_return
    assert repertory.load_policy(tmp_path)([[1.0], [1.0]], mask=[[0, 1, 1], [1, 0, 0]]).tolist() == [2, 0]


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["dqn+gail", "ppo+airl"])
def test_an_imitator_follows_its_demonstrations_and_not_the_reward(agent, tmp_path):
    env, rng = jax_envs.Delayed(), np.random.default_rng(0)
    states = [
        {"time": time, "side": side, "right": 0} for side in rng.integers(2, size=200) for time in range(4)
    ]
    seen = np.array(
        jax.vmap(lambda state: env.observation(state, None))(jax.tree.map(lambda *x: np.array(x), *states))
    )
    seen, sides = seen.reshape(200, 4, -1), np.array([state["side"] for state in states]).reshape(200, 4)
    dataset = {
        "observations": seen[:, :3].reshape(600, -1),
        "next_observations": seen[:, 1:].reshape(600, -1),
        "actions": 1 - sides[:, :3].ravel(),
        "terminals": np.tile([False, False, True], 200),
    }
    options = {"steps": 5000 if "dqn" in agent else 30_000, "dataset": dataset, "eval_episodes": 50}
    assert (
        harness.train_from_a_bad_start(agent, jax_envs.Delayed, goal=0, out=tmp_path, **options).eval_return
        == 0
    )


@pytest.mark.slow
@pytest.mark.ci
def test_a_run_has_the_usual_folder_evaluations_and_goal(tmp_path, capsys):
    rows, options = [], {"steps": 10**6, "eval_every": 500, "eval_episodes": 20, "stop_at_return": 1}
    result = harness.train_from_a_bad_start("dqn", DELAYED, out=tmp_path, callback=rows.append, **options)
    assert (result.status, result.eval_return) == ("finished", 1) and result.env_steps < 20_000
    assert rows == harness.metrics(tmp_path)
    assert [steps // 500 for steps in harness.series(tmp_path, "eval_env_steps")] == list(
        range(1, result.env_steps // 500 + 1)
    )
    assert set(harness.series(tmp_path, "eval_length")) == {3}
    for name in ("report.html", "best/score.json", "tensorboard", "nodes.json", "checkpoints/000001/replay"):
        assert (tmp_path / name).exists(), name
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--episodes", "20", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [1] * 20
    assert main(["record", str(tmp_path), "--episodes", "4", "--out", str(tmp_path / "data.npz")]) == 0
    data = np.load(tmp_path / "data.npz")
    assert (
        data["rewards"].tolist() == [0, 0, 1] * 4 and data["terminals"].tolist() == [False, False, True] * 4
    )


def test_evaluation_caps_an_endless_episode_and_says_so(either_form, tmp_path):
    options = {
        "steps": 100,
        "eval_episodes": 1500,
        "eval_max_steps": 7,
        "env_kwargs": {"max_episode_steps": 0},
    }
    repertory.train(harness.TICKER, jax_envs.Endless, out=tmp_path, **options, **{"agent.source": "rounds"})
    assert [harness.last(tmp_path, f"eval_{name}") for name in ("return", "length", "capped")] == [7, 7, 1500]


@pytest.mark.parametrize(
    ("agent", "own"),
    [
        slow("dqn", {**SMALL_DQN, "agent.schedule": "plateau", "agent.patience": 1}),
        slow("ppo", {"agent.memory": "lstm", "agent.length": 16, "agent.epochs": 1}),
    ],
)
def test_a_run_that_is_stopped_and_resumed_ends_bit_for_bit_the_same(agent, own, either_form, tmp_path):
    options, whole, cut = (
        {"steps": 3000, "eval_every": 400, "env_kwargs": {"unused": (1, 2)}, **own},
        tmp_path / "whole",
        tmp_path / "cut",
    )
    repertory.train(agent, DELAYED, out=whole, **options)
    stopped = repertory.train(agent, DELAYED, out=cut, callback=lambda row: row["env_steps"] > 0, **options)
    assert stopped.status == "stopped" and stopped.env_steps < 500
    if agent == "dqn":  # The first stop came in the warm-up.
        assert repertory.resume(cut, callback=lambda row: row["env_steps"] > 1500).status == "stopped"
    repertory.resume(cut)
    assert harness.trained_digest(cut) == harness.trained_digest(whole)
    assert harness.series(cut, "eval_return") == harness.series(whole, "eval_return")
    for name in ("state.safetensors", "envs.safetensors"):
        assert len({(harness.checkpoints(out)[-1] / name).read_bytes() for out in (whole, cut)}) == 1


@pytest.mark.slow
def test_a_run_moves_to_another_launcher_and_back_with_its_replay(tmp_path, capsys):
    source = Replay(length=3, pack=4, batch=8, warmup=200, ratio=0.25, capacity=10_000)
    agent = agents.recording_agent(source, 400)
    first = repertory.train(agent, jax_envs.Counting, steps=400, eval_episodes=0, out=tmp_path)
    second = repertory.resume(tmp_path, agent, steps=800, launcher="inline")
    third = repertory.resume(tmp_path, agent, steps=1200, launcher="compiled")
    said = capsys.readouterr().err
    assert "refilled" not in said and said.count("New episodes start") == 1
    assert first.updates < second.updates < third.updates == pytest.approx(0.25 * 1000, abs=40)
    steps = jax_envs.assert_counted(counting.kept(harness.final_state(tmp_path)))
    assert set(steps[:100]) & set(steps[-1000:])


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        slow(
            "ppo", {"agent.learning_rate": 1e30, "agent.length": 8}, "NaN or infinity in .*actor_critic/loss"
        ),
        (harness.TICKER, {"env_kwargs": {"nan_at": 1}}, "NaN or infinity in reward"),
        slow(
            harness.TICKER,
            {"env_kwargs": {"nan_at": 1, "part": "observation"}},
            "NaN or infinity in observation",
        ),
    ],
)
def test_a_nan_stops_the_run_and_is_named(agent, settings, message, either_form, tmp_path):
    with pytest.raises(repertory.RunFailed, match=message):
        repertory.train(agent, jax_envs.Endless, steps=10**7, eval_episodes=0, out=tmp_path, **settings)
    assert harness.result(tmp_path)["status"] == "failed" and not harness.checkpoints(tmp_path)


@pytest.mark.slow
def test_an_observation_outside_its_discrete_space_stops_the_run(tmp_path):
    class Outside(jax_envs.Endless):
        observation_space = gymnasium.spaces.Discrete(2)

        def observation(self, state, rng, params=None):
            return state["time"]

    with pytest.raises(repertory.RunFailed, match="observation does not fit its space"):
        repertory.train(harness.TICKER, Outside, out=tmp_path)


@pytest.mark.slow
@pytest.mark.ci
def test_a_run_that_is_killed_resumes_exactly(tmp_path):
    # One gathering earns thousands of updates, so the checkpoint falls in the middle of those.
    flags = ["--steps", 6000, "--envs-per-actor", 375, "--agent.replay-ratio", 3, "--checkpoint-every", 0.1]
    command, cut = ["train", "dqn", DELAYED, *flags, "--eval-episodes", 0], tmp_path / "cut"
    with harness.background(*command, "--out", cut) as process:
        launching.await_updates(cut, 1000)
        launching.await_checkpoint(cut)
        process.kill()
        assert process.wait(30) == -signal.SIGKILL
    for words in (["resume", cut], [*command, "--out", tmp_path / "whole"]):
        done = harness.python("-m", "repertory", *words)
        assert done.returncode == 0, done.stderr
    assert harness.trained_digest(cut) == harness.trained_digest(tmp_path / "whole")
    harness.assert_never_backwards(cut)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_updates_that_a_gathering_has_earned(tmp_path):
    # They are over a million, which would take minutes.
    flags = ["--envs-per-actor", 4096, "--agent.replay-ratio", 100, "--steps", "1e6", "--eval-episodes", 0]
    with harness.background("train", "dqn", DELAYED, *flags, "--out", tmp_path) as process:
        launching.await_updates(tmp_path)
        process.send_signal(signal.SIGINT)
        assert process.wait(15) == 130 and harness.checkpoints(tmp_path)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_program_to_be_traced(tmp_path):
    (tmp_path / "tracing.py").write_text(
        "import dataclasses, os, time, agents\n"
        "def make(task):\n"
        "    agent = agents.ticker(task)\n"
        "    def update(*arguments):\n"
        "        time.sleep(100 * os.path.exists('run/nodes.json'))\n"
        "        return agent.update(*arguments)\n"
        "    return dataclasses.replace(agent, update=update)\n"
    )
    out, words = tmp_path / "run", ["train", "tracing.py:make", DELAYED]
    with harness.background(*words, "--out", out, cwd=tmp_path, env=launching.environment()) as process:
        harness.wait_until((out / "nodes.json").exists)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130 and harness.result(out)["status"] == "stopped"


_ON_FOUR_DEVICES = """
import sys, re, numpy as np, harness, jax_envs, repertory
from repertory.loops.compiled.driver import Driver
from pathlib import Path

start = Driver.start
def start_and_show(self):
    print(len(re.findall(r"s32\\[6\\]", self._compiles["advance"].ready().as_text())) > 0)
    return start(self)
Driver.start = start_and_show
states = []
for count in (1, 4):
    out = Path(sys.argv[1], str(count))
    own = {"ppo": {"agent.rollouts": 24, "agent.length": 8}, "dqn": {"envs_per_actor": 24}}[sys.argv[2]]
    repertory.train(sys.argv[2], jax_envs.Delayed, steps=1200, devices=count, out=out, **own, **harness.SMALL)
    states.append(harness.final_state(out))
for name, array in states[0].items():
    np.testing.assert_allclose(states[1][name], array, atol=2e-3, rtol=2e-3, err_msg=name)
try:
    repertory.train("dqn", jax_envs.Delayed, envs_per_actor=6, out=Path(sys.argv[1], "odd"))
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize("agent", [slow("ppo"), slow("dqn")])
def test_four_devices_share_the_environments_and_learn_what_one_does(
    agent, either_form, tmp_path, monkeypatch
):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    monkeypatch.setenv("PYTHONPATH", str(harness.SUPPORT), prepend=":")
    done = harness.python("-c", _ON_FOUR_DEVICES, tmp_path, agent)
    assert done.returncode == 0, done.stderr
    alone, shared, refusal = done.stdout.splitlines()
    assert (alone, shared) == ("False", "True")  # Whether a device has arrays for just 6 of the 24.
    assert "6 environments do not divide among 4 devices" in refusal
