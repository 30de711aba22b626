"""An agent with several networks takes a user's loss and network for each, and a user's optimiser."""

import functools
import inspect

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

from repertory.agents import flash_sac, iql, td3_bc
from repertory.core import Chunk, Context, Report, Task, distrax

KEY = jax.random.PRNGKey(0)


def linear(obs, *shape):
    return hk.Linear(int(np.prod(shape)), name="mine")(obs).reshape(len(obs), *shape)


def gaussian(obs):
    return distrax.Independent(distrax.Normal(linear(obs, 2), jnp.ones(2)), 1)


def critic(*shape):
    return lambda obs, action: linear(jnp.concatenate([obs, action], 1), *shape)


def marked(loss, *inputs):
    losses, report = loss(*inputs)
    return losses, Report({"mine": 1.0}, report.error)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("module", "settings", "networks"),
    [
        (flash_sac, {"actor_every": 1}, {"actor": gaussian, "critic": critic(3, 101)}),
        (iql, {}, {"actor": gaussian, "critic": critic(3), "value": linear}),
        (td3_bc, {"delay": 1}, {"actor": lambda obs: jnp.tanh(linear(obs, 2)), "critic": critic(3)}),
    ],
    ids=["flash-sac", "iql", "td3-bc"],
)
def test_every_part_that_is_given_is_used(module, settings, networks):
    names = [name for name in inspect.signature(module.make_agent).parameters if name.endswith("_loss")]
    losses = {name: functools.partial(marked, getattr(module, name)) for name in names}
    add_one = optax.stateless(lambda updates, params: jax.tree.map(jnp.ones_like, updates))
    task = Task(observation_space=spaces.Box(-1, 1, (3,)), action_space=spaces.Box(-1, 1, (2,)))
    agent = module.make_agent(task, module.Config(**settings), optimiser=add_one, **losses, **networks)
    ones, flags = np.ones((4, 1), np.float32), np.zeros((4, 2), bool)
    extras = {"inner": (), "running_return": ones}
    chunk = Chunk(
        np.ones((4, 2, 3), "f"), flags, np.zeros((4, 1, 2), "f"), ones, flags[:, 1:], extras, ones, ()
    )
    state, report = jax.jit(agent.update)(
        jax.jit(agent.init)(KEY), dict.fromkeys(agent.sources, chunk), Context(), KEY
    )
    assert {f"{name.removesuffix('_loss')}/mine" for name in names} <= set(report.metrics) and len(names) > 1
    for name in networks:
        params = state.inner.nets[name].params
        assert list(params) == ["mine"] and (params["mine"]["b"] == 1).all()
