"""A policy acting in copies of a JAX environment, and the items that it gathers, as pure functions.

The rows are those that an actor writes: a step of weight zero leads from an episode's last observation to the
next one's first.
"""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.acting import policy_step
from repertory.core import accelerator
from repertory.core.agent import Context
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.sources import RUNNING_RETURN, next_running_return, why_too_long
from repertory.core.spaces import choice_sizes
from repertory.envs import episodes, jax_copies, masks
from repertory.envs.episodes import InfoMeans
from repertory.envs.jax_env import Copies, JaxEnv
from repertory.envs.observations import Observations
from repertory.job.experiment import Experiment
from repertory.runtime import devices, jaxprs
from repertory.runtime.trees import named_leaves, where_rows


class InfoTotals(NamedTuple):
    """By name, the sum and the count of the finite values. `successes` is None if there is no such flag."""

    successes: Array | None
    sums: dict[str, Array]
    counts: dict[str, Array]

    @staticmethod
    def of(info: Mapping[str, Array] | None, ended: Array) -> "InfoTotals":
        """Over the steps that have `ended` an episode."""
        info = info or {}
        counted = {name: ended & jnp.isfinite(values) for name, values in info.items()}
        kept = {name: jnp.where(counted[name], values, 0) for name, values in info.items()}
        flags = episodes.success_flag(kept)
        return InfoTotals(
            None if flags is None else jnp.sum(flags, dtype=jnp.float32),
            {name: jnp.sum(values) for name, values in kept.items()},
            {name: jnp.sum(each, dtype=jnp.float32) for name, each in counted.items()},
        )

    def means(self, episodes: int) -> InfoMeans:
        """On the host."""
        return InfoMeans(
            None if self.successes is None else float(self.successes) / episodes,
            {
                name: float(total / self.counts[name])
                for name, total in self.sums.items()
                if self.counts[name] and np.isfinite(total)
            },
        )


_NAME = "repertory_seeds"
# On an accelerator, a reset of up to this many operations takes less time than the branch that would skip it.
_CHEAP_RESET = 300


class SeedAxis:
    """The seeds of one program. On the host, their arrays always have a leading dimension of `count`.

    Inside the program one seed has no such dimension and no `vmap`, under which a `cond` in an agent would
    compute both of its branches.
    """

    def __init__(self, count: int) -> None:
        self.count, self._is_mapped = count, count > 1

    def enter(self, tree: Tree) -> Tree:
        return tree if self._is_mapped else jax.tree.map(lambda leaf: leaf[0], tree)

    def leave(self, tree: Tree) -> Tree:
        return tree if self._is_mapped else jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)

    def each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Applies a function of one seed's arrays to those of all seeds."""
        return jax.vmap(function, axis_name=_NAME) if self._is_mapped else function

    def anywhere(self, flags: Array) -> Array:
        """Inside `each`, whether a flag is set for any seed. A `cond` on that runs only one branch."""
        found = jnp.any(flags)
        return jax.lax.pmax(found.astype(jnp.int32), _NAME) > 0 if self._is_mapped else found

    def only_if(self, is_active: Array, new: Tree, old: Tree) -> Tree:
        """Inside `each`, undoes the work of a seed that only ran because another one had to."""
        if not self._is_mapped:
            return new
        return jax.tree.map(lambda new, old: jnp.where(is_active, new, old), new, old)


class ActorState(NamedTuple):
    """N environments in mid-episode, whether each one's observation starts a sequence, and the memory.

    `running_return` is None unless the agent's source asks for it.
    """

    envs: Copies
    first: Array
    carry: Tree
    running_return: Array


class _Spares(NamedTuple):
    """A new episode for each environment, and whether it is still unused."""

    envs: Copies
    is_unused: Array


class Row(NamedTuple):
    """One step of N environments, in the fields of a Chunk. `carry` is the memory before the step."""

    obs: Tree
    first: Array
    action: Array
    reward: Array
    terminal: Array
    extras: Tree
    carry: Tree
    info: Mapping[str, Array]


class Episodes(NamedTuple):
    """How many episodes have ended, and the sums of their returns, lengths and last numbers.

    The last step of those that `diverged` gave NaN or infinity.
    """

    number: Array
    returns: Array
    lengths: Array
    info: InfoTotals
    diverged: Array


class Gathered(NamedTuple):
    """The result of `DeviceActor.gather`.

    Attributes:
        overlap: the last rows of the items, with which the next ones begin.
        items: one for each environment.
        steps: how many steps the environments have taken.
        faults: for each thing that can be wrong with the rows, as a sentence, whether it is.
    """

    actor_state: ActorState
    next_key: Array
    overlap: Row
    items: Chunk
    steps: Array
    episodes: Episodes
    faults: dict[str, Array]


class DeviceActor:
    """Runs an experiment's policy in a JaxEnv, for one seed.

    On a CPU, resets are computed at each step at which any episode has ended. On an accelerator, that depends
    on their cost. A cheap one is always computed, which needs no branch. One that costs less than a step, as
    a robot's does, is kept as a spare until it is needed, since among thousands of copies some always end.
    """

    def __init__(self, experiment: Experiment, env: JaxEnv, seeds: SeedAxis) -> None:
        self._experiment, self._env, self._seeds = experiment, env.keeping(experiment.env.kept_info), seeds
        self._return_discount: Any = getattr(experiment.plan.source, "running_return", None)
        self._is_masked = experiment.env.masked
        self._observations = Observations(*experiment.env.unmasked_spaces)
        self._actions = experiment.env.actions
        reset, step = env.operations if accelerator.in_use() else (math.inf, 0)
        self._always_resets = reset <= _CHEAP_RESET
        self._keeps_spares = _CHEAP_RESET < reset <= step and not experiment.plan.whole_episodes

    def with_env_params(self, changed: Tree) -> "DeviceActor":
        """The same actor, in the environment with the params that a curriculum has set."""
        other = copy.copy(self)
        other._env = self._env.with_params(changed)
        return other

    def start(self, count: int, key: Array) -> ActorState:
        """The memory is blank, since the policy resets it at an episode's first observation."""
        carry = policy_step.blank_carry(self._experiment.carry_shapes, count)
        running_return = None if self._return_discount is None else jnp.zeros(count, jnp.float32)
        return ActorState(
            jax_copies.reset_copies(self._env, count, key), jnp.ones(count, bool), carry, running_return
        )

    def blank_overlap(self, actor_state: ActorState) -> Row:
        """Steps of weight zero, which stand before the first observations where windows overlap."""
        plan, shapes, count = self._experiment.plan, self._experiment.items.shapes, len(actor_state.first)
        zeros = jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape[1:]), leaf.dtype), shapes)
        row = Row(*(getattr(zeros, name) for name in Row._fields))
        row = row._replace(obs=self._observe(actor_state)[0], first=actor_state.first)
        return jax.tree.map(lambda leaf: jnp.repeat(leaf[:, None], plan.span - plan.advance, axis=1), row)

    def step(
        self,
        params: Tree,
        context: Context,
        actor_state: ActorState,
        keys: Array,
        cap: int | None = None,
        fresh: Copies | None = None,
    ) -> tuple[ActorState, Row]:
        """Acts once in every environment, with three keys. `cap` truncates episodes, as a time limit does.

        `fresh` has the next episode of each environment, if those have been made already.
        """
        obs, was_over = self._observe(actor_state)[0], actor_state.envs.ended
        acted = policy_step.step(
            self._experiment.agent.policy, params, actor_state.carry, obs, actor_state.first, context, keys[0]
        )
        actions = self._actions.decode(acted.action)
        if self._experiment.plan.whole_episodes and not context.greedy:
            stepped = jax_copies.step_copies(self._env, actor_state.envs, actions, keys[1], cap)
            envs = self._env.where(was_over, actor_state.envs, stepped)
        else:
            if self._always_resets:
                fresh = jax_copies.reset_copies(self._env, len(was_over), keys[2])
            envs = jax_copies.step_or_reset(
                self._env, actor_state.envs, actions, keys[1:], cap, self._seeds.anywhere, fresh
            )
        envs, diverged = jax_copies.drop_diverged(actor_state.envs, envs)
        is_no_step = was_over | diverged
        reward, terminal = jnp.where(was_over, 0, envs.latest.reward), envs.latest.terminated & ~is_no_step
        kept = {name: envs.latest.kept[name] for name in self._experiment.env.kept_info}  # type: ignore[index]
        info = where_rows(was_over, jax.tree.map(jnp.zeros_like, kept), kept)
        carry = jax.tree.map(lambda new, old: new.astype(old.dtype), acted.carry, actor_state.carry)
        extras, running_return = acted.extras, actor_state.running_return
        if running_return is not None:
            running_return = next_running_return(
                running_return, actor_state.first, reward, self._return_discount
            )
            extras = {**extras, RUNNING_RETURN: running_return}
        row = Row(obs, actor_state.first, acted.action, reward, terminal, extras, acted.before, info)
        return ActorState(envs, is_no_step, carry, running_return), row

    def gather(
        self, params: Tree, context: Context, actor_state: ActorState, overlap: Row, key: Array
    ) -> Gathered:
        """Steps until each environment has one more item."""
        plan, too_long = self._experiment.plan, why_too_long(self._experiment.plan.source)
        keys = jax.random.split(key, (plan.advance + 1, 3))  # On the CPU, every split is slow to compile.
        if plan.whole_episodes:
            actor_state = self.start(len(actor_state.first), keys[-1, 0])

        def one(carry: tuple[ActorState, _Spares | None], keys: Array) -> tuple[Tree, Tree]:
            (before, spares), cap = carry, plan.span if plan.whole_episodes and not too_long else None
            spares = spares and self._draw_on(spares, before.envs.ended, keys[2])
            after, row = self.step(params, context, devices.split(before), keys, cap, spares and spares.envs)
            envs, has_stepped = after.envs, ~before.envs.ended
            progress = (
                has_stepped,
                has_stepped & envs.ended,
                envs.episode_return,
                envs.length,
                envs.latest.info,
            )
            return (after, spares), (row, progress, self._observe(before)[1])

        spares = _Spares(actor_state.envs, jnp.zeros_like(actor_state.first)) if self._keeps_spares else None
        scan: Any = jax.lax.scan
        if accelerator.in_use():
            scan = functools.partial(jaxprs.scan_drawing_first, copies=self._seeds.count)
        (actor_state, _), outputs = scan(one, (actor_state, spares), keys[:-1])
        rows, (has_stepped, ended, returns, lengths, info), fits = outputs
        rows = jax.tree.map(lambda old, new: jnp.concatenate([old, new.swapaxes(0, 1)], 1), overlap, rows)
        last_obs, last_fits = self._observe(actor_state)
        obs, first = jax.tree.map(
            lambda most, last: jnp.concatenate([most, last[:, None]], 1),
            rows[:2],
            (last_obs, actor_state.first),
        )
        starts = jax.tree.map(lambda leaf: leaf[:, : plan.advance : plan.stride], rows.carry)
        items = Chunk(
            obs, first, rows.action, rows.reward, rows.terminal, rows.extras, None, starts, rows.info
        )
        diverged = jnp.sum(has_stepped & first[:, -plan.advance :].T, dtype=jnp.int32)
        returns, lengths = (jnp.sum(each, where=ended, dtype=jnp.float32) for each in (returns, lengths))
        faults = {f"{name} does not fit its space.": ~(fits[name].all() & last_fits[name]) for name in fits}
        if too_long:
            faults[too_long] = ~actor_state.envs.ended.all()
        return Gathered(
            actor_state=actor_state,
            next_key=keys[-1, 1],
            overlap=jax.tree.map(lambda leaf: leaf[:, plan.advance :], rows),
            items=items,
            steps=jnp.sum(has_stepped, dtype=jnp.int32),
            episodes=Episodes(
                jnp.sum(ended, dtype=jnp.int32), returns, lengths, InfoTotals.of(info, ended), diverged
            ),
            faults={**faults, **_not_finite(items)},
        )

    def _draw_on(self, spares: _Spares, ended: Array, key: Array) -> _Spares:
        """Makes new spares if an environment that has `ended` has none, and uses up those ones' spares."""
        lacking = jnp.any(ended & ~spares.is_unused)

        def refilled(envs: Copies) -> Copies:
            return self._seeds.only_if(lacking, jax_copies.reset_copies(self._env, len(ended), key), envs)

        envs = jax.lax.cond(self._seeds.anywhere(lacking), refilled, lambda envs: envs, spares.envs)
        return _Spares(envs, (spares.is_unused | lacking) & ~ended)

    def _observe(self, actor_state: ActorState) -> tuple[Tree, dict[str, Array]]:
        """The observations as agents see them, and whether each of their fields fits its space."""
        latest = actor_state.envs.latest
        obs, fits = self._observations.convert_traced(latest.observation, latest.terminated)
        if self._is_masked:
            shape = len(actor_state.first), sum(choice_sizes(self._env.action_space))
            obs = masks.fold(
                obs, (jnp.ones(shape) if latest.mask is None else latest.mask != 0).astype(jnp.int8)
            )
        return obs, fits


def _not_finite(items: Chunk) -> dict[str, Array]:
    return {
        f"NaN or infinity in {name[1:].replace('obs', 'observation', 1)}.": ~jnp.isfinite(leaf).all()
        for name, leaf in named_leaves(items).items()
        if jnp.issubdtype(leaf.dtype, jnp.floating)
    }
