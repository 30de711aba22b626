"""Whatever else fails, the learner's state is saved."""

import sys

import agents
import envs
import jax.numpy as jnp
import jax_envs
import pytest
from launching import assert_saved

import repertory
from repertory.data.replay.in_memory import MemoryServer
from repertory.launch.supervision.run_state import EventFile
from repertory.store.policy_writer import PolicyWriter


def broken(*_):
    raise MemoryError("no room")


@pytest.mark.parametrize("name", ["inline", pytest.param("processes", marks=pytest.mark.slow)])
def test_a_policy_that_cannot_be_written_costs_no_checkpoint(name, tmp_path, monkeypatch):
    monkeypatch.setattr(PolicyWriter, "save", broken)
    with pytest.raises(repertory.RunFailed, match=r"(?s)Could not record the run.*no room"):
        repertory.train(agents.ticker, envs.Constant, steps=600, eval_episodes=0, launcher=name, out=tmp_path)
    assert_saved(tmp_path)


def test_an_error_in_writing_metrics_stops_the_run_and_saves_it(tmp_path, monkeypatch):
    monkeypatch.setattr(EventFile, "add", lambda self, step, row: row.get("updates") and broken())
    with pytest.raises(repertory.RunFailed, match="no room"):
        repertory.train(agents.ticker, envs.Constant, steps=10**8, launcher="inline", out=tmp_path)
    assert_saved(tmp_path)


def test_a_replay_buffer_that_cannot_be_saved_costs_no_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(MemoryServer, "save", broken)
    repertory.train(agents.ticker, envs.Constant, steps=600, launcher="inline", out=tmp_path)
    assert "The checkpoint is without replay: MemoryError: no room." in capsys.readouterr().err
    assert_saved(tmp_path)


def test_a_callback_that_exits_saves_the_run_first(tmp_path):
    def callback(row):
        if row["updates"]:
            sys.exit(3)

    with pytest.raises(SystemExit, match="3"):
        repertory.train(agents.ticker, envs.Constant, callback=callback, launcher="inline", out=tmp_path)
    assert_saved(tmp_path)


class _PaysNan(jax_envs.Delayed):
    def reward(self, state, action, next_state, rng, params=None):
        return jnp.nan


@pytest.mark.slow
def test_a_compiled_run_whose_evaluation_fails_is_saved(tmp_path):
    with pytest.raises(repertory.RunFailed, match="NaN or infinity in reward"):
        repertory.train(agents.ticker, jax_envs.Delayed, eval_env=_PaysNan, eval_every=500, out=tmp_path)
    assert_saved(tmp_path)
