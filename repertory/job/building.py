"""Builds a run's Agent from a factory. A game has one for each group, and self-play a pool of opponents.

The pool is part of the learner's state, so checkpoints keep it, and it is published with the policy.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from repertory.core import network_checks, normalise
from repertory.core.agent import Agent, Context, Policy, Report, datasets, main_source
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.errors import SpaceError, UsageError
from repertory.core.sources import RUNNING_RETURN, has_rounds
from repertory.core.task import NoGoals
from repertory.envs.roster import BY_GROUP_KEY, GROUP_KEY, OPPONENT_KEY, PLAYER_KEY, Roster
from repertory.envs.spec import EnvSpec
from repertory.job.agent_lookup import build_agent
from repertory.runtime.trees import where_rows
from repertory.runtime.user_code import Factory


class Pool(NamedTuple):
    """Earlier policies, with a leading dimension of the pool's size.

    Attributes:
        steps: the Context's steps when each was kept, so that it explores as it did then.
        progress: likewise.
        filled: how many places have had a version put into them.
        latest: the place that was written last.
    """

    params: Tree
    steps: Array
    progress: Array
    filled: Array
    latest: Array


class WithPool(NamedTuple):
    """The wrapped agent's state or parameters (`inner`), together with the pool."""

    inner: Tree
    pool: Pool


def with_pool(agent: Agent, size: int) -> Agent:
    """Place k of the pool gets the policy as it is when k / size of the run has passed.

    The versions are spread over the whole run, from the untrained one on. A policy that met only its recent
    selves would forget how to beat weaker play.
    """

    def init(key: Array) -> WithPool:
        inner = agent.init(key)
        params = jax.tree.map(lambda leaf: jnp.repeat(jnp.asarray(leaf)[None], size, 0), agent.publish(inner))
        zeros = jnp.zeros(size, jnp.float32)
        return WithPool(inner, Pool(params, zeros, zeros, jnp.int32(1), jnp.int32(0)))

    def act(params: WithPool, carry: Tree, obs: Tree, context: Context, key: Array) -> Any:
        """One call's opponents are at most two versions. Until the pool is full, versions wrap around."""
        (own_key, other_key), pool, versions = jax.random.split(key), params.pool, obs[OPPONENT_KEY]
        action, own_carry, extras = agent.policy.act(params.inner, carry, obs[PLAYER_KEY], context, own_key)

        def with_version(version: Array, acted: Tree) -> Tree:
            place = jnp.maximum(version - 1, 0) % pool.filled
            earlier, steps, progress = jax.tree.map(lambda leaf: jnp.asarray(leaf)[place], pool[:3])
            then = dataclasses.replace(context, steps=steps, progress=progress, greedy=False)
            with network_checks.exploring():
                other = agent.policy.act(earlier, carry, obs[PLAYER_KEY], then, other_key)[:2]
            return where_rows((versions == version) & (versions > 0), other, acted)

        highest = jnp.max(versions)
        acted = with_version(highest, (action, own_carry))
        if len(versions) > 1:  # An export acts on one row at a time.
            other = jnp.max(jnp.where(versions < highest, versions, 0))
            acted = jax.lax.cond(other > 0, with_version, lambda _, acted: acted, other, acted)
        return *acted, extras

    def update(state: WithPool, batches: Mapping[str, Chunk], context: Context, key: Array) -> Any:
        pool = state.pool
        # A pool has no gaps, even if one update spans several places. A resume with more steps lowers the
        # progress, and so writes places again, but never that of the untrained version.
        place = jnp.minimum(jnp.int32(context.progress * size), jnp.minimum(pool.filled, size - 1))

        def keep(pool: Pool) -> Pool:
            now = agent.publish(state.inner), context.steps, context.progress
            kept = jax.tree.map(lambda stack, leaf: stack.at[place].set(leaf), pool[:3], now)
            return Pool._make([*kept, jnp.maximum(pool.filled, place + 1), place])

        own = {name: chunk._replace(obs=chunk.obs[PLAYER_KEY]) for name, chunk in batches.items()}
        inner, report = agent.update(state.inner, own, context, key)
        is_due = (place != pool.latest) & (place > 0)
        return WithPool(inner, jax.lax.cond(is_due, keep, lambda pool: pool, pool)), report

    return Agent(
        sources=agent.sources,
        policy=Policy(act, agent.policy.reset, carry_is_noise=agent.policy.carry_is_noise),
        init=init,
        update=update,
        publish=lambda state: WithPool(agent.publish(state.inner), state.pool),
    )


def _windows_of(chunk: Chunk, index: int, count: int) -> tuple[Array, Array]:
    """The indices of `count` of a group's windows, repeated if there are too few, and which are unique."""
    is_own = chunk.obs[GROUP_KEY][:, 0] == index
    places, found = jnp.arange(count), jnp.sum(is_own)
    return jnp.argsort(~is_own, stable=True)[places % jnp.maximum(found, 1)], places < found


def combine(agents: Mapping[str, Agent], roster: Roster) -> Agent:
    """Each group's agent acts on all rows, and a row takes the action of its own group.

    In a round, a group learns from exactly its own rollouts. From replay it gets a batch of the full size, in
    which repeats of its own windows, with a weight of zero, stand in for those of the others.
    """
    (name, source), size = main_source(next(iter(agents.values()))), roster.row_action_space.shape[0]  # type: ignore[index]
    if any(dict(agent.sources) != {name: source} for agent in agents.values()):
        raise UsageError("Every group's agent must ask for the same Replay or Queue, since they share one.")
    has_running_return = getattr(source, "running_return", None) is not None

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> Any:
        count, carries, extras = len(obs[GROUP_KEY]), {}, {}
        actions = jnp.zeros((count, size), jnp.float32)
        for index, (group, agent) in enumerate(agents.items()):
            own, carries[group], extras[group] = agent.policy.act(
                params[group], carry[group], obs[BY_GROUP_KEY][index], context, jax.random.fold_in(key, index)
            )
            flat = own.reshape(count, math.prod(own.shape[1:])).astype(jnp.float32)
            actions = where_rows(
                obs[GROUP_KEY] == index, jnp.pad(flat, ((0, 0), (0, size - flat.shape[1]))), actions
            )
        shared = {RUNNING_RETURN: jnp.zeros(count, jnp.float32)} if has_running_return else {}
        return actions, carries, {BY_GROUP_KEY: extras, **shared}

    def own_chunk(chunk: Chunk, index: int, group: str) -> Chunk:
        extras, flat = chunk.extras[BY_GROUP_KEY][group], chunk.action.reshape(-1, size)
        action = roster.own_actions(roster.groups[group][0], flat)
        return chunk._replace(
            obs=chunk.obs[BY_GROUP_KEY][index],
            action=action.reshape(*chunk.reward.shape, *action.shape[1:]),
            extras={**extras, RUNNING_RETURN: chunk.extras[RUNNING_RETURN]} if has_running_return else extras,
            carry=chunk.carry[group],
        )

    def update(state: Tree, batches: Mapping[str, Chunk], context: Context, key: Array) -> Any:
        chunk, new, metrics, errors = batches[name], {}, dict[str, Array](), None
        total = len(chunk.reward)
        for index, (group, agent) in enumerate(agents.items()):
            count = total * len(roster.groups[group]) // len(roster.agents) if has_rounds(source) else total
            places, is_new = _windows_of(chunk, index, count)
            own = jax.tree.map(lambda leaf, places=places: leaf[places], own_chunk(chunk, index, group))
            own = own._replace(weight=own.weight * is_new[:, None])
            learned, report = agent.update(state[group], {name: own}, context, jax.random.fold_in(key, index))
            # With nothing to learn from, an optimiser's momentum would still move the weights.
            new[group] = jax.tree.map(
                functools.partial(jnp.where, jnp.any(own.weight > 0)), learned, state[group]
            )
            metrics |= {f"{group}/{metric}": value for metric, value in report.metrics.items()}
            if report.error is not None:
                errors = jnp.zeros((total, *report.error.shape[1:])) if errors is None else errors
                errors = errors.at[places].add(where_rows(is_new, report.error, jnp.zeros_like(report.error)))
        return new, Report(metrics, errors)

    def for_each(function: Any, key: Array) -> dict[str, Tree]:
        return {
            group: function(agent, jax.random.fold_in(key, i))
            for i, (group, agent) in enumerate(agents.items())
        }

    policies = [agent.policy for agent in agents.values()]
    return Agent(
        sources={name: source},
        policy=Policy(
            act,
            reset=lambda count, key: for_each(lambda agent, key: agent.policy.reset(count, key), key),
            carry_is_noise=all(each.carry_is_noise for each in policies),
        ),
        init=lambda key: for_each(lambda agent, key: agent.init(key), key),
        update=update,
        publish=lambda state: {group: agent.publish(state[group]) for group, agent in agents.items()},
    )


class Built(NamedTuple):
    """A run's whole Agent, each group's own in a game, and the spec after the factory's requests.

    `info_keys` are those that the factory has given to `Task.require_info`.
    """

    whole: Agent
    groups: dict[str, Agent]
    env: EnvSpec
    info_keys: set[str]


def build(factory: Factory, config: Any, env: EnvSpec, has_dataset: bool, add_normaliser: bool) -> Built:
    """Calls the factory once, or once for each group. Raises SpaceError if it cannot serve the actions."""
    info_keys = set[str]()

    def one(group: str | None) -> tuple[Agent, set[str]]:
        task = env.task(has_dataset, group)
        agent = build_agent(factory, task, config=config)
        if (add_normaliser or env.rules.raw_observations) and not normalise.has_observation_statistics(agent):
            granted = env.granting(task.requests).task(has_dataset, group)  # A copy of `task` may have asked.
            agent = normalise.normalise_observations(agent, granted)
        info_keys.update(task.info_keys)
        return agent, task.requests

    if env.roster is None:
        agent, requests = one(None)
        return Built(agent, {}, env.granting(requests), info_keys)
    groups, by_group = {}, []
    for group in env.roster.groups:
        try:
            groups[group], requests = one(group)
        except NoGoals as error:
            raise UsageError("Hindsight, as in +her, cannot serve a game of several agents.") from error
        except SpaceError as error:
            raise SpaceError(f"for the group {group!r}, {error}") from error
        if has_dataset or datasets(groups[group]):
            raise UsageError(
                "An agent that learns from a dataset cannot serve a game of several agents, since a dataset "
                "does not say whose its steps are."
            )
        by_group.append(requests)
    if any(each != requests for each in by_group):
        raise UsageError("The agent's factory must call task.require_state() for every group, or for none.")
    whole = combine(groups, env.roster) if len(groups) > 1 else next(iter(groups.values()))
    return Built(
        with_pool(whole, env.roster.pool) if env.roster.pool else whole,
        groups,
        env.granting(requests),
        info_keys,
    )
