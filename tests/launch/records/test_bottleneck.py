"""A run says where its time goes."""

import types

import agents
import envs
import harness
import pytest

import repertory
from repertory.launch.nodes import backoff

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
def test_the_profile_switch_writes_a_trace_of_the_learner(launcher, tmp_path):
    options = {"steps": 600, "eval_episodes": 0, "profile": True, "launcher": launcher, "out": tmp_path}
    repertory.train(agents.ticker, envs.Constant, **options)
    (trace,) = (tmp_path / "profile").rglob("*.xplane.pb")
    assert b"_dispatch" in trace.read_bytes()


def test_a_node_that_works_for_longer_than_it_waits_does_not_oversleep(monkeypatch):
    now, late = 1.0, []
    monkeypatch.setattr(backoff, "time", types.SimpleNamespace(monotonic=lambda: now))
    node, polls = backoff.Backoff(longest=0.02), []
    for _ in range(30):
        due = now + 0.01
        polls.append(0)
        while now < due:
            now += node.after(did_work=False)
            polls[-1] += 1
        late.append(now - due)
        now += 0.05
        node.after(did_work=True)
    assert max(late) < 0.001
    assert polls[-1] < polls[0] / 2
