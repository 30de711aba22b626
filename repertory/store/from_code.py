"""Builds a saved policy's agent again from its factory, for what its exported function cannot do."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from repertory.core.agent import Agent, Context
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.core.task import Task
from repertory.envs.roster import Roster
from repertory.envs.spec import EnvSpec
from repertory.job import agent_lookup, building
from repertory.runtime import console, seeds, x64
from repertory.runtime.trees import named_leaves
from repertory.settings import fields


class Rebuilt(NamedTuple):
    """An agent, with the saved parameters as a tree, and the shapes of one episode's carry.

    For one agent of a game, all of these are its group's, and the policy takes that agent's own observations.

    Attributes:
        init: makes the learner's whole state.
        own_part: picks this agent's part out of that state.
    """

    agent: Agent
    config: Any
    task: Task
    params: Tree
    carry: Tree
    init: Callable[[Array], Tree]
    own_part: Callable[[Tree], Tree]


def _for_player(agent: Agent, roster: Roster, player: str) -> Agent:
    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> Any:
        count = len(jax.tree.leaves(obs)[0])
        return agent.policy.act(params, carry, roster.for_group(player, obs, count), context, key)

    return dataclasses.replace(agent, policy=dataclasses.replace(agent.policy, act=act))


def rebuild(saved: Any, agent: Any, why: str) -> Rebuilt:
    """`saved` is a SavedPolicy. Custom code runs only if the caller has named it as `agent`.

    `why` says what the code is needed for, as the start of a sentence. The agent is built in the policy's own
    64-bit mode, in which the caller must also trace it.
    """
    with x64.mode(saved.has_64_bits):
        return _rebuild(saved, agent, why)


def _rebuild(saved: Any, agent: Any, why: str) -> Rebuilt:
    description, env, key = saved.description, saved.env, seeds.random_key(0)
    if agent is None and not agent_lookup.is_built_in(description.agent):
        name = console.inert(description.agent or "the factory that it was trained with")
        raise UsageError(
            f"{why}. To rebuild the policy, pass its agent: {name}. Use --agent, or agent= in Python."
        )
    factory = agent_lookup.find_agent(agent or description.agent)
    config = fields.override(agent_lookup.default_config(factory), description.config, "agent.")
    how = description.has_dataset, description.add_normaliser
    with seeds.global_generators(description.seed, "agent"):
        whole, groups, *_ = building.build(factory, config, env, *how)
    shapes = jax.eval_shape(lambda key: whole.publish(whole.init(key)), key)
    stored = {name: array.shape for name, array in zip(description.params, saved.params, strict=True)}
    if {name: leaf.shape for name, leaf in named_leaves(shapes).items()} != stored:
        raise UsageError(f"{why}, and the saved parameters do not fit the agent's networks.")
    params = jax.tree.unflatten(jax.tree.structure(shapes), list(map(jnp.asarray, saved.params)))
    own, task = whole, env.task(how[0])

    def own_part(tree: Tree) -> Tree:
        if saved.player is None:
            return tree
        tree = tree.inner if env.roster.pool else tree
        return tree[env.roster.group_of(saved.player)] if len(groups) > 1 else tree

    if saved.player is not None:
        own = _for_player(groups[env.roster.group_of(saved.player)], env.roster, saved.player)
        task = EnvSpec(None, saved.observation_space, saved.action_space, rules=env.rules).task()
    carry = jax.eval_shape(lambda key: own.policy.reset(1, key), key)
    return Rebuilt(own, config, task, own_part(params), carry, whole.init, own_part)
