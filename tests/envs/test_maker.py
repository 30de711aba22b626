"""Whatever a factory returns is made into the right kind of environment, and is closed again."""

import importlib.util

import games
import gymnasium
import harness
import pytest

import repertory
from repertory import cli

SHORT = {**harness.SMALL, "steps": 10, "eval_episodes": 0, "launcher": "inline"}


def test_a_game_that_also_inherits_from_gymnasium_is_a_game():
    class Both(games.Roles, gymnasium.Env):
        pass

    assert harness.prepare("ppo", Both).job.env.agents == ["left", "right"]


@pytest.mark.slow
def test_a_game_is_closed_if_it_cannot_be_recorded(tmp_path, monkeypatch, capsys):
    out, closed = tmp_path / "run", []
    repertory.train("a2c", "games:Message", out=out, **SHORT)
    monkeypatch.setattr(games.Message, "close", lambda self: closed.append(self))
    assert cli.main(["record", str(out), "--out", str(tmp_path / "data.npz")]) == 2
    assert "Give --player" in capsys.readouterr().err
    assert len(closed) == 1


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("envpool") is None, reason="needs the extra envpool")
def test_an_envpool_batch_is_filmed(tmp_path):
    out, film = tmp_path / "run", tmp_path / "film.gif"
    repertory.train("a2c", "envpool/CartPole-v1", out=out, **SHORT)
    assert cli.main(["eval", str(out), "--episodes", "1", "--max-steps", "5", "--video", str(film)]) == 0
    assert film.read_bytes().startswith(b"GIF")
