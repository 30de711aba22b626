"""A run says where its time goes."""

import agents
import envs
import harness
import pytest

import repertory
from repertory.core import Replay
from repertory.runtime import machine
from repertory.settings.run_settings import RunSettings
from repertory.workflows import advice
from repertory.workflows.placement import Machine, useful_actors

RUN = {"launcher": "processes", "actors": 2, "envs_per_actor": 4, "inference": "actors", "replay_on": "host"}
RUN |= {"port": "none"} | dict.fromkeys(
    ["agent.hidden", "agent.batch", "agent.pack", "agent.replay_ratio"], 1
)
GPU = machine.Accelerator("1 x H100", 10**10)


@pytest.mark.parametrize(
    ("part", "cores", "accelerator", "changed", "expected"),
    [
        ("env", 6, None, {}, "Use more cores, with --actors 4 --envs 8."),
        (
            "env",
            2,
            None,
            {"launcher": "inline"},
            "Use more cores, with --launcher processes --actors 2 --envs 8.",
        ),
        ("env", 2, None, {}, "More actors would help only if"),
        (
            "env",
            16,
            None,
            {"envs_per_actor": 1},
            "Cores are spare, with too few environments to share. Raise --envs",
        ),
        ("env", None, None, {}, "Raise --actors"),
        ("acting", 2, None, {}, "Raise --envs,"),
        ("acting", 2, None, {"agent.rollouts": 8}, "Raise --agent.rollouts,"),
        ("acting", 2, GPU, {}, "Act on the accelerator, with --inference learner."),
        ("acting", 2, GPU, {"inference": "learner"}, "Raise --envs,"),
        ("replay", 2, None, {}, "Raise --agent.pack."),
        ("replay", 2, GPU, {}, "Keep replay on the accelerator"),
        ("update", 2, None, {}, "Lower --agent.replay-ratio or --agent.batch,"),
        ("evaluation", 2, None, {}, "Raise --eval-every"),
    ],
)
def test_the_advice_is_for_the_largest_share_and_fits_the_agent_and_the_machine(
    part, cores, accelerator, changed, expected, monkeypatch
):
    monkeypatch.setattr(machine, "usable_cores", lambda: cores)
    monkeypatch.setattr(machine, "learners_accelerator", lambda: accelerator)
    row = {"time/update": 0.1, "time/env": 0.2, "time/learner_waiting": 0.9, f"time/{part}": 0.6}
    settings, source = RUN | changed, Replay()
    run = RunSettings(actors=settings["actors"], envs_per_actor=settings["envs_per_actor"])
    here = cores and advice.Here(
        Machine(), True, useful_actors(run, source, harness.spec_of(envs.Constant), Machine())
    )
    said = advice.about(row, settings, here)
    assert f"{part} 60%" in said and f"The bottleneck is {part}. {expected}" in said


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
