"""The cores that a run may use, and the number of actors that follows from them."""

import os

import harness
import pytest

from repertory.launch.base import cores


@pytest.mark.parametrize(("text", "most"), [("150000 100000", 2), ("50000 100000", 1), ("max 100000", 16)])
def test_usable_cores_follow_a_containers_quota(text, most, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    (tmp_path / "cpu.max").write_text(text)
    assert cores.usable(tmp_path) == most


@pytest.mark.reverb
@pytest.mark.parametrize(("count", "replay", "rounds"), [(1, 1, 1), (2, 2, 2), (8, 6, 4), (64, 8, 4)])
def test_default_actors_follow_the_cores(count, replay, rounds, monkeypatch):
    monkeypatch.setattr(cores, "usable", lambda: count)
    for source, actors in (("replay", replay), ("rounds", rounds)):
        plan = harness.experiment(
            harness.TICKER, "CartPole-v1", launcher="launchpad", **{"agent.source": source}
        ).plan
        assert (plan.actors, plan.batch) == (actors, 4)
