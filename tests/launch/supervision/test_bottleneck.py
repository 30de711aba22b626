"""A run says where its time goes."""

import agents
import envs
import harness
import pytest

import repertory

SLOW_LOSS = {"env_kwargs": {"seconds": 0}, "agent.update_seconds": 0.015}


@pytest.mark.parametrize(
    ("part", "settings", "advice"),
    [
        ("env", {"env_kwargs": {"seconds": 0.006}}, "Raise --actors"),
        pytest.param("update", SLOW_LOSS, "Lower", marks=pytest.mark.slow),
    ],
)
def test_a_slow_env_and_a_slow_loss_are_each_named(launcher, part, settings, advice, tmp_path, capfd):
    options = {"steps": 1000, "actors": 2, "eval_episodes": 0, "launcher": launcher, "out": tmp_path}
    repertory.train(agents.ticker, envs.Paced, **options, **settings)
    assert f"The bottleneck is {part}. {advice}" in capfd.readouterr().err
    waiting = "learner_waiting" if part == "env" else "actors_waiting"
    assert min(harness.last(tmp_path, f"time/{each}") for each in (part, waiting)) > 0.5


@pytest.mark.slow
def test_inline_the_time_spent_evaluating_counts(tmp_path, capfd):
    options = {"steps": 600, "eval_every": 50, "eval_episodes": 30, "launcher": "inline", "out": tmp_path}
    repertory.train(agents.ticker, envs.Paced, **options)
    assert "The bottleneck is evaluation. Raise --eval-every" in capfd.readouterr().err
