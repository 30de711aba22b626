"""`--init-from`: a new run acts as its source did from its first step, and says what it took."""

import dataclasses
import shutil

import envs
import gymnasium
import haiku as hk
import harness
import numpy as np
import pytest
import tomlkit

import repertory
from repertory import cli
from repertory.agents import dqn
from repertory.envs.roster import GameSettings, Roster
from repertory.workflows import probes
from repertory.workflows.init_from import starting

DQN = harness.FIXTURES / "launchpad-dqn-1"  # Its own evaluation gave 88 on CartPole, where chance earns 22.
INLINE = {"launcher": "inline"}


def settings_of(out):
    return tomlkit.parse((out / "config.toml").read_text()).unwrap()


def first_evaluation(out):
    row = next(row for row in harness.metrics(out) if "eval_return" in row)
    assert row["eval_env_steps"] == row["eval_updates"] == 0
    return row["eval_return"]


@pytest.mark.slow
@pytest.mark.ci
def test_a_run_starts_with_its_sources_weights_and_then_needs_it_no_more(tmp_path, capsys):
    source, out = shutil.copytree(DQN, tmp_path / "source"), tmp_path / "run"
    flags = ["--steps", "600", "--agent.warmup", "500", "--agent.learning-rate", "1e-9"]
    flags += ["--actors", "1", "--envs-per-actor", "1", "--launcher", "inline"]
    assert (
        cli.main(["train", "dqn", "CartPole-v0", "--init-from", str(source), *flags, "--out", str(out)]) == 0
    )
    said = capsys.readouterr().err
    assert "takes 'q'" in said and "leaves the optimisers" in said and "fitted" not in said
    assert settings_of(out)["agent"]["hidden"] == settings_of(DQN)["agent"]["hidden"]
    assert first_evaluation(out) > 60 and np.mean(harness.series(out, "episode_return")) > 45
    ours, theirs = harness.final_state(out), harness.final_state(DQN)
    for name in (name for name in theirs if name.startswith(".nets")):
        for own in (name, name.replace(".nets", ".targets")):
            np.testing.assert_allclose(ours[own], theirs[name], atol=1e-5)
    shutil.rmtree(source)
    assert repertory.resume(out, steps=800, **INLINE).status == "finished"
    with pytest.raises(ValueError, match="init_from cannot change"):
        repertory.resume(out, steps=900, init_from=DQN)


def unbounded_cart_pole():
    env = gymnasium.make("CartPole-v1")
    env.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    return env


@pytest.mark.slow
def test_the_observations_may_have_other_bounds(tmp_path, capsys):
    repertory.train("dqn", unbounded_cart_pole, init_from=DQN, out=tmp_path, steps=1, **INLINE)
    said = capsys.readouterr().err
    assert "other bounds" in said and "takes 'q'" in said and "fitted" not in said
    assert first_evaluation(tmp_path) > 60


def test_a_game_may_differ_in_its_observations_bounds_and_in_no_other_space():
    def game(bound=1, size=2, action_bound=1):
        pair = gymnasium.spaces.Box(-bound, bound, (size,)), gymnasium.spaces.Box(0, action_bound, (1,))
        return Roster.of({"a": pair, "b": pair}, (), GameSettings())

    others = game(bound=5), game(size=3), game(action_bound=2), None
    assert [starting._is_same_game(game(), other) for other in others] == [True, False, False, False]


@pytest.mark.slow
def test_it_serves_a_compiled_sweep_with_a_trust_region_whatever_folder_that_is_run_from(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(DQN, tmp_path / "source"))
    settings = {"steps": 300, "agent.warmup": 200, "agent.learning_rate": 1e-9, "out": tmp_path / "all"}
    runs = repertory.sweep("dqn", "gymnax/CartPole-v1", seeds=2, init_from=".", **settings)
    assert [first_evaluation(run.out) > 60 and run.eval_return > 60 for run in runs] == [True, True]
    assert harness.final_state(runs[1].out)[".trust_region.source_score"] > 60


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "settings", "why"),
    [
        ("ppo", {}, "no such network"),
        ("dqn", {"agent.activation": "tanh"}, "agent.activation differs"),
        ("r2d2", {"agent.memory_size": 16}, "shapes differ"),
    ],
)
def test_a_policy_of_another_form_is_fitted(agent, settings, why, tmp_path, capsys):
    repertory.train(agent, "CartPole-v1", init_from=DQN, out=tmp_path, steps=1, **INLINE, **settings)
    said = capsys.readouterr().err
    assert why in said and "fitted" in said and "poor" not in said and first_evaluation(tmp_path) > 60


@pytest.mark.slow
@pytest.mark.parametrize(("source", "agent"), [("bc", "ppo"), ("iql", "sac")])
def test_an_offline_agent_is_fine_tuned_online(source, agent, tmp_path, capsys):
    """Aim's observations are near 100, so a lost normaliser would show. A random policy earns about -2."""
    env = envs.Aim()
    rows = [(env.reset(seed=seed)[0], np.float32(env.best[env.side])) for seed in range(500)]
    data = dict(zip(("observations", "actions"), map(np.array, zip(*rows, strict=True)), strict=True))
    data |= {
        "rewards": np.full(500, -5.0),
        "terminals": np.ones(500, bool),
        "next_observations": data["observations"],
    }
    small = {"agent.hidden": [32, 32], "agent.learning_rate": 3e-3}
    taught = repertory.train(
        source, envs.Aim, dataset=data, steps=1500, out=tmp_path / "a", **INLINE, **small
    )
    repertory.train(agent, envs.Aim, init_from=taught.out, out=(out := tmp_path / "b"), steps=900, **INLINE)
    said = capsys.readouterr().err
    assert "the observations' normaliser" in said and ("'critic'" in said.partition("takes")[2]) == (
        source != "bc"
    )
    assert taught.eval_return > -0.05 and first_evaluation(out) == pytest.approx(taught.eval_return, abs=0.02)
    assert np.mean(harness.series(out, "episode_return")) > -0.3, "the warm-up's actions were random"
    action = repertory.load_policy(out)(np.array([99.0]))
    assert np.abs(envs.Aim.miss(action, 0)).max() < 0.2 and repertory.load_agent(out).values([99.0]) < 1


@pytest.mark.slow
def test_a_source_and_a_run_that_know_only_a_dataset_serve_too(tmp_path):
    data = probes.demonstrations(probes.Aim, at_random=False, steps=300)
    source = repertory.train("bc", dataset=data, steps=500, out=tmp_path / "a", **INLINE).out
    repertory.train("awr", dataset=data, init_from=source, steps=1, out=tmp_path / "b", **INLINE)
    wanted = repertory.load_policy(source)(np.eye(2))
    np.testing.assert_allclose(repertory.load_policy(tmp_path / "b")(np.eye(2)), wanted, atol=0.3)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(dqn.Config):
    width: int = 8


def own_agent(task, config=Config()):
    return dqn.make_agent(task, config, network=lambda obs: hk.nets.MLP([config.width, 2])(obs))


@pytest.mark.slow
def test_a_users_own_setting_is_adopted_if_it_shapes_a_network(tmp_path):
    settings = {"steps": 1, "eval_episodes": 0, **INLINE}
    source = repertory.train(
        own_agent, "CartPole-v1", out=tmp_path / "a", **settings, **{"agent.width": 5, "agent.batch": 7}
    )
    repertory.train(own_agent, "CartPole-v1", out=tmp_path / "b", init_from=source.out, **settings)
    assert [settings_of(tmp_path / "b")["agent"][name] for name in ("width", "batch")] == [5, 64]


@pytest.mark.slow
def test_the_scale_of_the_rewards_is_adopted_since_the_values_are_in_its_units(tmp_path, capsys):
    settings = {"steps": 1, "eval_episodes": 0, **INLINE}
    source = repertory.train("pqn", "CartPole-v1", out=tmp_path / "a", **settings).out
    repertory.train("pqn", "CartPole-v0", out=tmp_path / "b", init_from=source, **settings)
    assert "agent.reward_scale = 0.1" in capsys.readouterr().err
    assert settings_of(tmp_path / "b")["agent"]["reward_scale"] == 0.1


@pytest.mark.parametrize(
    ("agent", "env", "source", "message"),
    [
        ("dqn", "Acrobot-v1", DQN, "Nothing in .* fits this run, whose spaces differ"),
        ("dqn", "CartPole-v1", "nowhere", "Cannot start from nowhere. There is no folder"),
        pytest.param(
            harness.TICKER, "CartPole-v1", DQN, "Nothing in .* fits.*no Trainer", marks=pytest.mark.slow
        ),
    ],
)
def test_it_refuses_when_nothing_fits(agent, env, source, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        repertory.train(agent, env, init_from=source, out=tmp_path / "run", **INLINE)
    assert not (tmp_path / "run").exists()
