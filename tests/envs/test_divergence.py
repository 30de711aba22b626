"""A simulation that ends its episode with NaN costs that step. Any other NaN stops the run."""

import functools
import json
import traceback

import gymnasium
import harness
import jax.numpy as jnp
import jax_envs
import pytest
import robots

from repertory import cli
from repertory.agents import dqn
from repertory.store.result import RunFailed

A2C = {"agent.length": 16, **harness.SMALL}


def batch(num_envs, mode, **kwargs):
    members = [functools.partial(robots.Diverging, **kwargs)] * num_envs
    return gymnasium.vector.SyncVectorEnv(members, autoreset_mode=mode)


KINDS = {
    "single": (robots.Diverging, "inline"),
    "next step": (functools.partial(batch, mode="NextStep"), "inline"),
    "same step": (functools.partial(batch, mode="SameStep"), "inline"),
    "jax on the host": (robots.JaxDiverging, "inline"),
    "compiled": (robots.JaxDiverging, "compiled"),
}


@pytest.mark.parametrize("part", ["observation", pytest.param("reward", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind", [pytest.param(name, marks=[pytest.mark.slow] * (name != "single")) for name in KINDS]
)
def test_it_is_counted_and_the_run_goes_on(kind, part, tmp_path):
    env, launcher = KINDS[kind]
    settings = {"launcher": launcher, "env_kwargs": {"part": part}, "eval_episodes": 200, **A2C}
    result = robots.train("a2c", env, tmp_path, steps=4000, eval_every=4000, **settings)
    assert result.status == "finished" and 3.9 < result.eval_return <= 4 and not result.restarts
    assert 8 <= harness.last(tmp_path, "diverged_steps") <= 35  # One step in 200.
    assert 3 <= min(harness.series(tmp_path, "episode_return")) < 4


@pytest.mark.parametrize("kind", ["single", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_run_fails_if_over_one_step_in_a_hundred_diverges(kind, tmp_path):
    env, launcher = KINDS[kind]
    settings = {"launcher": launcher, "env_kwargs": {"every": 10}, "max_restarts": 0, **A2C}
    with pytest.raises(RunFailed, match=r"diverged in \d+ of .* steps, and the limit is 1%"):
        robots.train("a2c", env, tmp_path, steps=2000, **settings)


@pytest.mark.slow
def test_eval_counts_them_too(tmp_path, capsys):
    robots.train("a2c", f"{robots.__file__}:Diverging", tmp_path, steps=128, **A2C)
    assert cli.main(["eval", str(tmp_path), "--env-kwargs", '{"every": 1}', "--episodes", "5", "--json"]) == 0
    printed, said = capsys.readouterr()
    assert json.loads(printed)["diverged"] == 5 and "5 of 5 episodes ended with NaN" in said


def test_a_nan_that_does_not_end_its_episode_still_stops_the_run(tmp_path):
    kwargs = {"every": 3, "ends": False}
    with pytest.raises(RunFailed, match="NaN or infinity in observation"):
        robots.train("a2c", robots.Diverging, tmp_path, steps=2000, env_kwargs=kwargs, max_restarts=0, **A2C)


class _TakesARoot(jax_envs.Endless):
    max_episode_steps = 9

    def observation(self, state, rng, params=None):
        return jnp.ones(1)

    def reward(self, state, action, next_state, rng, params=None):
        return jnp.sqrt(3.0 - next_state["time"])


def _loss_that_takes_a_root(config, net, target, batch, key):
    loss, report = dqn.q_loss(config, net, target, batch, key)
    return jnp.sqrt(-1 - loss), report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env"),
    [("dqn", _TakesARoot), (functools.partial(dqn.make_agent, loss=_loss_that_takes_a_root), "CartPole-v1")],
)
def test_debug_raises_at_the_line_that_made_the_nan(agent, env, tmp_path):
    settings = {"agent.warmup": 40, "agent.pack": 1, "agent.hidden": [4], "envs": 1, "debug": True}
    with pytest.raises(FloatingPointError) as raised:
        robots.train(agent, env, tmp_path, steps=100, **settings)
    assert any(
        "jnp.sqrt(" in frame.line for frame in traceback.extract_tb(raised.tb) if frame.filename == __file__
    )
