"""A run says where its time goes."""

import agents
import envs
import harness
import pytest

import repertory
from repertory.launch.supervision import display


@pytest.mark.parametrize(
    ("part", "advice"),
    [
        ("env", "Raise --actors"),
        ("acting", "Raise --envs-per-actor"),
        ("replay", "Raise --agent.pack."),
        ("update", "Lower --agent.replay-ratio or --agent.batch."),
        ("evaluation", "Raise --eval-every"),
    ],
)
def test_the_advice_is_for_the_largest_share_and_names_only_the_agents_own_settings(part, advice):
    row = {"time/update": 0.1, "time/env": 0.2, "time/learner_waiting": 0.9, f"time/{part}": 0.6}
    said = display.bottleneck_advice(row, ["hidden", "batch", "pack", "replay_ratio"])
    assert f"{part} 60%" in said and f"The bottleneck is {part}. {advice}" in said


SLOW_ENV = {"env_kwargs": {"seconds": 0.004}}
SLOW_LOSS = {"env_kwargs": {"seconds": 0}, "agent.update_seconds": 0.015}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "part", "waiting", "settings"),
    [
        ("processes", "env", "learner_waiting", SLOW_ENV),
        ("inline", "update", "actors_waiting", SLOW_LOSS),
    ],
)
def test_a_slow_env_and_a_slow_loss_are_each_named(launcher, part, waiting, settings, tmp_path, capfd):
    options = {"steps": 800, "actors": 1, "eval_episodes": 0, "launcher": launcher, "out": tmp_path}
    repertory.train(agents.ticker, envs.Paced, **options, **settings)
    assert f"The bottleneck is {part}." in capfd.readouterr().err
    assert min(harness.last(tmp_path, f"time/{each}") for each in (part, waiting)) > 0.5


@pytest.mark.slow
def test_inline_the_time_spent_evaluating_counts(tmp_path, capfd):
    options = {"steps": 600, "eval_every": 50, "eval_episodes": 20, "launcher": "inline", "out": tmp_path}
    repertory.train(agents.ticker, envs.Paced, **options)
    assert "The bottleneck is evaluation." in capfd.readouterr().err
