"""What a run leaves behind, and what can be done with it."""

import json
import os
import pty
import re
import shutil
import struct
import subprocess
import sys

import envs
import gymnasium
import harness
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import repertory
from repertory import cli
from repertory.agents import dqn
from repertory.core import Agent, Policy, Replay, Report

WORDS = ["train", "dqn", "CartPole-v1", "--launcher", "inline"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "a [bold]"
    done = harness.python("-m", "repertory", *WORDS, "--steps", "3e3", "--agent.hidden", "16", "--out", out)
    assert done.returncode == 0, done.stderr
    (out.parent / "stderr").write_text(done.stderr)
    return out


def test_the_result_and_the_metrics_agree(run):
    result, rows = harness.result(run), harness.metrics(run)
    assert result["status"] == "finished" and result["restarts"] == 0
    assert (result["env_steps"], result["updates"]) == (rows[-1]["env_steps"], rows[-1]["updates"])
    assert result["eval_return"] == harness.last(run, "eval_return")
    harness.assert_never_backwards(run)
    first, final = (row for row in [[row for row in rows if "q/loss" in row][i] for i in (0, -1)])
    assert result["first_update_seconds"] == pytest.approx(first["seconds"], abs=0.3)
    for rate, name in (("steps_per_second", "env_steps"), ("updates_per_second", "updates")):
        assert result[rate] == pytest.approx(
            (final[name] - first[name]) / (final["seconds"] - first["seconds"]), rel=0.3
        )
    assert {node["role"] for node in harness.nodes(run)} == {"replay", "learner", "actor", "evaluator"}


def test_tensorboard_events_hold_the_same_curves(run):
    (file,) = (run / "tensorboard").iterdir()
    data, curve = file.read_bytes(), []
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        curve += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "q/loss"]
    expected = [(row["env_steps"], row["q/loss"]) for row in harness.metrics(run) if "q/loss" in row]
    assert len(expected) > 1
    np.testing.assert_allclose(curve, expected, rtol=1e-6)


def test_output_that_is_no_terminal_gets_plain_lines(run):
    text = (run.parent / "stderr").read_text()
    assert "\x1b" not in text and "\r" not in text and str(run) in text
    assert re.search(r"\d+%  [\d,]+ steps", text) and "Finished after" in text


@pytest.mark.slow
def test_a_terminal_gets_a_live_display(tmp_path):
    ours, theirs = pty.openpty()
    words = [
        "train",
        harness.TICKER,
        "CartPole-v1",
        "--launcher",
        "inline",
        "--steps",
        "4000",
        "--out",
        tmp_path,
    ]
    command = [sys.executable, "-m", "repertory", *words]
    with subprocess.Popen(
        command, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "140"}
    ) as process:
        os.close(theirs)
        shown = b""
        with (
            pytest.raises(OSError),
            open(ours, "rb", buffering=0) as terminal,
        ):  # The end of a terminal's output.
            while True:
                shown += terminal.read(4096)
    assert process.returncode == 0
    assert re.search(r"\x1b\[.*100%.*return .* eval .* steps/s .* updates/s .* left", shown.decode())


@pytest.mark.slow
@pytest.mark.ci
def test_its_config_repeats_an_inline_run_bit_for_bit_and_another_seed_does_not(run, tmp_path):
    digests = [
        repertory.train(
            "dqn", "CartPole-v1", config=run / "config.toml", out=tmp_path / str(i), **flags
        ).params_sha256
        for i, flags in enumerate([{}, {"seed": 1}])
    ]
    assert digests[0] == harness.result(run)["params_sha256"] != digests[1]


def test_a_folder_that_holds_a_run_or_a_users_file_is_refused(run, tmp_path, capsys):
    before = harness.result(run)
    assert cli.main([*WORDS, "--out", str(run)]) == 2
    assert "repertory resume" in capsys.readouterr().err and harness.result(run) == before
    (tmp_path / "config.toml").write_text("mine")
    assert cli.main([*WORDS, "--out", str(tmp_path)]) == 2
    assert "config.toml of its own" in capsys.readouterr().err
    assert cli.main([*WORDS, "--out", str(tmp_path / "config.toml")]) == 2
    assert (tmp_path / "config.toml").read_text() == "mine"


def test_eval_runs_the_episodes_asked_for_and_repeats_under_one_seed(run, capsys):
    scores = []
    for seed in "112":
        assert cli.main(["eval", str(run), "--episodes", "13", "--seed", seed, "--json"]) == 0
        scores.append(json.loads(capsys.readouterr().out))
    assert scores[0] == scores[1] != scores[2]
    assert scores[0]["episodes"] == 13 and scores[0]["mean_return"] == pytest.approx(
        np.mean(scores[0]["returns"])
    )
    assert cli.main(["eval", str(run), "--env", "Acrobot-v1"]) == 2
    assert "The policy was trained on" in capsys.readouterr().err


@pytest.mark.slow
def test_loading_a_policy_imports_none_of_the_training_stack(run):
    code = (
        "import sys, repertory; print(repertory.load_policy(sys.argv[1])([0, 0, 0, 0]) in (0, 1), "
        "{'reverb', 'launchpad', 'tensorflow', 'rlax', 'haiku'} & {m.split('.')[0] for m in sys.modules})"
    )
    assert harness.python("-c", code, run).stdout == "True set()\n"


def test_a_policy_names_no_path_of_this_machine(run):
    assert not any(os.fsencode(harness.ROOT) in file.read_bytes() for file in (run / "policy").iterdir())


def test_a_loaded_policy_acts_alike_at_any_batch_size_and_samples_only_if_asked(run):
    policy, observations = repertory.load_policy(run), np.random.default_rng(0).normal(size=(400, 4))
    actions = policy(observations)
    assert set(actions[:20]) == {0, 1}, "a constant policy would pass the comparison below"
    assert [policy(each) for each in observations[:20]] == actions[:20].tolist()
    assert gymnasium.make("CartPole-v1").action_space.contains(policy(observations[0]))
    assert 0 < np.mean(repertory.load_policy(run / "policy", sample=True)(observations) != actions) < 0.1
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        policy([0, 0, 0])


def test_a_policy_whose_export_cannot_be_read_is_rebuilt_from_its_factory(run, tmp_path):
    folder, observations = (
        shutil.copytree(run / "policy", tmp_path / "p"),
        np.random.default_rng(0).normal(size=(99, 4)),
    )
    expected = repertory.load_policy(folder)(observations)
    assert set(expected) == {0, 1}, "a constant policy would pass the comparisons below"
    (folder / "greedy.jaxexport").write_bytes(b"from another age")
    np.testing.assert_array_equal(repertory.load_policy(folder)(observations), expected)

    description = json.loads((folder / "policy.json").read_text())
    (folder / "policy.json").write_text(json.dumps({**description, "agent": "theirs.py:make"}))
    with pytest.raises(ValueError, match=r"pass its agent: theirs\.py:make"):
        repertory.load_policy(folder)
    np.testing.assert_array_equal(repertory.load_policy(folder, agent=dqn.make_agent)(observations), expected)

    (folder / "policy.json").write_text(json.dumps({**description, "format": 99}))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        repertory.load_policy(folder)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["inline", "processes"])
def test_stop_at_return_saves_the_very_parameters_that_met_it(launcher, tmp_path):
    def act(params, carry, obs, context, key):  # The return is the count of updates.
        return jnp.full((len(obs), 1), params), carry, ()

    class Echo(envs.Constant):
        def __init__(self):
            super().__init__()
            self.action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

        def step(self, action):
            return np.ones(1, np.float32), action[0], True, False, {}

    agent = Agent(
        sources={"replay": Replay(batch=1, warmup=0)},
        policy=Policy(act),
        init=lambda key: jnp.zeros(()),
        update=lambda state, *rest: (state + 1, Report()),
        publish=lambda state: state,
    )
    options = {
        "steps": 10**8,
        "stop_at_return": 400,
        "eval_every": 100,
        "actors": 1,
        "launcher": launcher,
        "out": tmp_path,
    }
    result = repertory.train(lambda task: agent, Echo, **options)
    assert result.status == "finished" and result.env_steps < 10**6
    met = [row["eval_return"] for row in harness.metrics(tmp_path) if row.get("eval_return", 0) >= 400]
    assert [result.eval_return] == met == repertory.load_policy(tmp_path)([1]).tolist()


@pytest.mark.slow
def test_debug_runs_a_loss_on_plain_numbers(tmp_path):
    seen = []

    def loss(config, net, target, batch, key):
        seen.append(float(batch.reward.sum()))  # Under jit this would raise.
        return dqn.q_loss(config, net, target, batch, key)

    config = dqn.Config(hidden=(4,), warmup=16, pack=2, batch=4)
    agent = lambda task: dqn.make_agent(task, config, loss=loss)  # noqa: E731
    result = repertory.train(agent, envs.Constant, steps=24, debug=True, out=tmp_path, eval_episodes=1)
    assert len(seen) == result.updates > 0 and repertory.load_policy(tmp_path)([1]) in (0, 1)
