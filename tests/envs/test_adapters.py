"""A new library of environments takes one adapter module, and its name in one list."""

import functools
import json
import sys
import textwrap

import pytest

import repertory
from repertory import cli
from repertory.envs import adapters

LIBRARY = """
    class Coin:
        price = 1.0

        def start(self):
            self.left = 3

        def guess(self, side):
            self.left -= 1
            return self.price * (side == 1), self.left == 0

    GAMES = {"Coin": Coin}
"""
ADAPTER = """
    from gymnasium import spaces

    from repertory.envs.adapters import AdaptedEnv, Adapter, Library, is_a

    class FromCasino(AdaptedEnv):
        observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

        def __init__(self, game):
            self.adapted = game

        def reset(self, *, seed=None, options=None):
            self.adapted.start()
            return 0, {}

        def step(self, action):
            return 0, *self.adapted.guess(action), False, {}

    def make(name, /):
        import casino

        return casino.GAMES[name]()

    ADAPTER = Adapter(
        recognises=lambda made: is_a(made, "Coin"),
        adapt=FromCasino,
        libraries={"casino": Library("casino", "casino", lambda module: module.GAMES, make)},
    )
"""


@pytest.fixture
def casino(tmp_path, monkeypatch):
    for folder, source in (("library", LIBRARY), ("adapter", ADAPTER)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "casino.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path / "library")
    monkeypatch.setattr(adapters, "__path__", [*adapters.__path__, str(tmp_path / "adapter")])
    monkeypatch.setattr(adapters, "_MODULES", (*adapters._MODULES, "casino"))
    monkeypatch.setattr(adapters, "_adapters", functools.cache(adapters._adapters.__wrapped__))
    yield
    for name in ("casino", "repertory.envs.adapters.casino"):
        sys.modules.pop(name, None)


@pytest.mark.slow
@pytest.mark.ci
def test_its_ids_train_follow_a_curriculum_and_are_evaluated(casino, tmp_path, capsys):
    def raise_the_price(row, envs):
        envs.set_attr("price", 2.0)

    out, settings = tmp_path / "run", {"agent.hidden": [16], "agent.warmup": 100, "agent.learning_rate": 0.01}
    repertory.train(
        "dqn", "casino/Coin", steps=1000, launcher="inline", out=out, callback=raise_the_price, **settings
    )
    assert max(row.get("episode_return", 0) for row in repertory.load_metrics(out)) > 3
    capsys.readouterr()
    assert cli.main(["eval", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == 3
    with pytest.raises(ValueError, match="Did you mean 'casino/Coin'"):
        repertory.train("dqn", "casino/Con", out=tmp_path / "other")
