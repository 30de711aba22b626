"""On generated environments, the loss's data, logged returns, `eval` and each export agree with the truth.

`REPERTORY_WORLDS=50` tries that many environments of each kind, for a longer search.
"""

import functools
import importlib.util
import itertools
import json
import os
import tempfile
import zlib
from pathlib import Path

import harness
import hypothesis
import jax
import numpy as np
import pytest
import worlds

import repertory
from repertory import cli
from repertory.core import spaces
from repertory.loops.actor import Rollout
from repertory.runtime.nodes import Node


def for_worlds(kind, launchers, count, check):
    @hypothesis.seed(zlib.crc32(kind.encode()))
    @hypothesis.settings(
        max_examples=int(os.environ.get("REPERTORY_WORLDS", count)), phases=[hypothesis.Phase.generate]
    )
    @hypothesis.given(worlds.worlds(kind, launchers))
    def each(world):
        check(world)

    each()


@pytest.mark.parametrize("kind", worlds.KINDS)
def test_actors_store_the_true_steps_and_report_the_true_returns(kind):
    def check(world):
        env, options = worlds.settings(world)
        agent = functools.partial(worlds.oracle, world)
        experiment = harness.experiment(agent, env, envs_per_actor=worlds.MEMBERS, **options)
        rollout = Rollout(experiment.actor_setup, Node("actor"))
        chunk = experiment.items.chunk(
            np.concatenate([rollout.gather(experiment.params.zeros(), 0) for _ in range(12)])
        )
        real = ~chunk.first[:, 1:]
        ends = {(world.training_reward(length - 1), True) for length in world.lengths if world.terminates}
        others = {(world.training_reward(t), False) for t in range(max(world.lengths) - world.terminates)}
        assert set(zip(chunk.reward[real], chunk.terminal[real], strict=True)) == ends | others
        true = [world.true_return(length) for length in world.lengths]
        assert {each[0] for each in rollout.take_episodes()} == {
            *([np.mean(true)] if kind in worlds.GAMES else true)
        }

    for_worlds(kind, ["inline"], 2 if kind == "jax" else 4, check)


def assert_deployed_rightly(world, out, folder):
    """`load_policy` and both exports give the right action for every observation, stacked."""
    player = {"player": "player_0"} if world.kind in worlds.GAMES else {}
    states = list(itertools.product(range(world.length), range(2), [0]))

    def stacked(function):
        return jax.tree.map(lambda *rows: np.stack(rows), *(function(*state) for state in states))

    observations, masks = stacked(world.observe), [stacked(world.allowed)] * bool(world.mask)
    actions = [
        repertory.load_policy(out)(observations, *masks, agent=player.get("player")),
        repertory.load_export(repertory.export(out, folder / "a.jax", **player)).call(observations, *masks),
    ]
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        agent = functools.partial(worlds.oracle, world)
        session = onnxruntime.InferenceSession(
            repertory.export(out, folder / "a.onnx", agent=agent, **player)
        )
        own = spaces.leaves(worlds.OBSERVATIONS[world.observation])
        fields = [spaces.pick(observations, path).astype(leaf.dtype) for path, leaf in own]
        names = sorted((each.name for each in session.get_inputs()), key=lambda name: name == "action_mask")
        actions.append(session.run(None, dict(zip(names, [*fields, *masks], strict=True))))
    for each in actions:
        for given, right in zip(*map(jax.tree.leaves, (each, stacked(world.right_action))), strict=True):
            np.testing.assert_allclose(given, right, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "launchers"),
    [
        ("single", ["processes", "inline"]),
        ("NextStep", ["inline"]),
        pytest.param("SameStep", ["inline"], marks=pytest.mark.ci),
        ("Disabled", ["inline", "processes"]),
        pytest.param("jax", ["compiled", "inline"], marks=pytest.mark.ci),
        ("parallel", ["inline"]),
        pytest.param("aec", ["inline"], marks=pytest.mark.ci),
        pytest.param("SameStep", ["launchpad"], marks=pytest.mark.reverb),
    ],
)
def test_a_whole_run_agrees_with_the_truth(kind, launchers, capsys):
    def check(world):
        with tempfile.TemporaryDirectory() as folder:
            (env, options), out = worlds.settings(world), Path(folder, "run")
            options |= {"actors": 1, "envs_per_actor": worlds.MEMBERS, "eval_episodes": 3, "eval_every": 80}
            result = repertory.train(
                functools.partial(worlds.oracle, world), env, steps=80, out=out, **options
            )
            counts = [each for name, each in harness.final_state(out).items() if each.shape == (2,)]
            assert counts and all(real > 10 and wrong == 0 for real, wrong in counts)
            true = [world.true_return(length) for length in world.lengths]
            assert result.eval_return == np.mean(true)
            assert all(min(true) <= each <= max(true) for each in harness.series(out, "episode_return"))
            capsys.readouterr()
            assert cli.main(["record", str(out), "--episodes", "2", "--out", f"{folder}/a.npz"]) == 0
            recorded = np.load(f"{folder}/a.npz")
            assert recorded["rewards"].sum() == 2 * np.mean(true) * (1 + (kind in worlds.GAMES))
            assert recorded["terminals"].any() == world.terminates
            capsys.readouterr()
            assert cli.main(["eval", str(out), "--episodes", "2", "--json"]) == 0
            assert json.loads(capsys.readouterr().out)["mean_return"] == np.mean(true)
            assert_deployed_rightly(world, out, Path(folder))

    for_worlds(kind, launchers, 2, check)
