"""The compiled program. One call gathers experience and learns from it, until a limit that the host sets.

What a seed does next depends only on its own LoopState. So its results do not depend on where the host has
cut the run into calls, or on a resume between two of them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.agent import Context
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.compute import devices
from repertory.core.envs.jax_envs.jax_env import JaxEnv
from repertory.core.loops import fused_update
from repertory.core.loops.compiled.loop_state import Experience, Limits, LoopState, Orders, Results, Tally
from repertory.core.loops.compiled.playing import Gathered, Player
from repertory.core.loops.compiled.seed_axis import SeedAxis
from repertory.core.loops.compiled.step_count import StepCount
from repertory.core.replay.on_device import DeviceReplay, Ring
from repertory.core.replay.priorities import importance_weights
from repertory.core.run import dataset_sampler
from repertory.core.run.experiment import Experiment
from repertory.core.sources import Replay

_ROUNDING = 1e-3  # Fewer steps than this are owed no update.


class _Going(NamedTuple):
    state: LoopState
    tally: Tally


class _Keys(NamedTuple):
    """The keys for a pack of updates, and the one from which the next pack's come."""

    following: Array
    items: Array
    offsets: Array
    datasets: Array
    updates: Array

    @staticmethod
    def of(state: LoopState) -> "_Keys":
        return _Keys(*jax.random.split(state.experience.learning_key, len(_Keys._fields)))


def _add(total: Tree, more: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a + jnp.asarray(b, a.dtype), total, more)


def _is_sound(tally: Tally) -> Array:
    flags = [*map(jnp.isfinite, tally.metrics.values()), *(~fault for fault in tally.faults.values())]
    return jnp.all(jnp.stack(flags), axis=0)


class Program:
    """Builds the pure functions `init` and `advance`, whose arguments have a leading dimension of seeds."""

    def __init__(self, experiment: Experiment, env: JaxEnv, seeds: SeedAxis, used: devices.Devices) -> None:
        self._experiment, self._plan, self._seeds = experiment, experiment.plan, seeds
        self._player, self._budget = Player(experiment, env, seeds), StepCount.of(experiment.plan.steps)
        source = experiment.plan.source
        self._source = source if isinstance(source, Replay) else None
        self.replay = DeviceReplay(experiment.table, experiment.items)
        # Both are traced for their shapes before the loop is. With jit, those traces are used again.
        self._gather = jax.jit(self._player.gather)
        self._updates = jax.jit(fused_update.bound(fused_update.updates, experiment, used))

    def init(self, keys: Array) -> LoopState:
        """Takes four keys for each seed: for the agent, the environments, acting and learning."""

        def one(keys: Array) -> LoopState:
            playing = self._player.start(self._plan.envs_per_actor, keys[1])
            return LoopState(
                agent=fused_update.without_weak_types(self._experiment.agent.init(keys[0])),
                experience=Experience(playing, self._player.blank_overlap(playing), keys[2], keys[3]),
                ring=self.replay.empty() if self._source else None,
                steps=jax.tree.map(jnp.asarray, StepCount.of(0)),
                owed=jnp.float32(-self._source.warmup if self._source else 0),
            )

        return self._seeds.leave(self._seeds.each(one)(self._seeds.enter(keys)))

    def advance(
        self, state: LoopState, orders: Orders, limits: Limits, datasets: Tree
    ) -> tuple[LoopState, Results, Tree, Limits]:
        """Returns the new state, the results, the published parameters, and how much of `limits` it used."""
        each, (state, orders) = self._seeds.each, self._seeds.enter((state, orders))

        def repeat(work: Callable[..., _Going], may: Callable[..., Array], limit: Array, carry: Any) -> Any:
            return jax.lax.while_loop(
                lambda carry: (carry[1] < limit) & may(carry[0]),
                lambda carry: (each(functools.partial(work, datasets))(carry[0], orders), carry[1] + 1),
                carry,
            )

        def may_learn(going: _Going) -> Array:
            return jnp.any(self._may_learn(going, orders))

        def may_gather(going: _Going) -> Array:
            return jnp.any(self._may_gather(going, orders)) & ~may_learn(going)

        def turn(carry: tuple[_Going, Limits]) -> tuple[_Going, Limits]:
            going, gathers = repeat(
                self._fill_replay, may_gather, limits.gathers, (carry[0], carry[1].gathers)
            )
            going, packs = repeat(self._learn_from_replay, may_learn, limits.packs, (going, carry[1].packs))
            return going, Limits(gathers, packs)

        def has_work(carry: tuple[_Going, Limits]) -> Array:
            going, used = carry
            return jnp.where(
                may_learn(going),
                used.packs < limits.packs,
                may_gather(going) & (used.gathers < limits.gathers),
            )

        going = _Going(state, each(functools.partial(self._blank_tally, datasets))(state, orders))
        if self._source:
            going, used = jax.lax.while_loop(has_work, turn, (going, Limits(jnp.int32(0), jnp.int32(0))))
        else:
            going, rounds = repeat(self._round, may_gather, limits.gathers, (going, jnp.int32(0)))
            used = Limits(rounds, rounds)
        is_waiting = ~(self._may_gather(going, orders) | self._may_learn(going, orders))
        params = each(self._experiment.agent.publish)(going.state.agent)
        results = Results(going.tally, going.state.steps, is_waiting)
        state, results, params = self._seeds.leave((going.state, results, params))
        return state, results, params, used

    def _may_gather(self, going: _Going, orders: Orders) -> Array:
        return orders.is_running & _is_sound(going.tally) & (going.state.steps.minus(orders.pause_at) < 0)

    def _may_learn(self, going: _Going, orders: Orders) -> Array:
        """Whether updates from replay are due. Steps beyond the budget earn none."""
        state = going.state
        if state.ring is None:
            return jnp.zeros_like(orders.is_running)
        is_due = state.owed - jnp.maximum(state.steps.minus(self._budget), 0) > _ROUNDING
        return (
            orders.is_running & _is_sound(going.tally) & is_due & (state.ring.held >= self._plan.warmup_items)
        )

    def _context(self, position: Array) -> Context:
        return Context(steps=position, progress=jnp.minimum(position / np.float32(self._plan.steps), 1))

    def _gather_from(self, state: LoopState, experience: Experience) -> tuple[Experience, Gathered]:
        rank = np.linspace(0, 1, self._plan.envs_per_actor, dtype=np.float32)
        context = dataclasses.replace(self._context(state.steps.as_float()), rank=rank)
        params = self._experiment.agent.publish(state.agent)
        found = self._gather(params, context, experience.playing, experience.overlap, experience.acting_key)
        return Experience(found.playing, found.overlap, found.next_key, experience.learning_key), found

    def _update(
        self, datasets: Tree, state: LoopState, orders: Orders, items: Chunk, importance: Array, keys: _Keys
    ) -> tuple[Tree, fused_update.Outputs]:
        """Runs a pack of updates. Schedules follow the steps that have had their updates."""
        plan, context = self._plan, self._context(state.steps.as_float() - state.owed)
        offsets = (jax.random.bits(keys.offsets, (plan.batch,), jnp.uint32) % plan.pack).astype(jnp.int32)
        items, offsets, importance = devices.split((items, offsets, importance))
        inputs = fused_update.Inputs(
            items,
            offsets,
            importance,
            dataset_sampler.draw_on_device(datasets, self._experiment.agent, plan.pack, keys.datasets),
            dataclasses.replace(context, evaluations=orders.evaluations, score=orders.score),
            keys.updates,
        )
        return self._updates(state.agent, inputs)

    def _blank_tally(self, datasets: Tree, state: LoopState, orders: Orders) -> Tally:
        def shapes_of_a_call() -> Tally:
            _, found = self._gather_from(state, state.experience)
            items = jax.tree.map(
                lambda leaf: jnp.resize(leaf, (self._plan.batch, *leaf.shape[1:])), found.items
            )
            importance = jnp.ones(self._plan.batch, jnp.float32)
            _, outputs = self._update(datasets, state, orders, items, importance, _Keys.of(state))
            metrics = {name: jnp.float32(0) for name in _metrics(outputs)}
            return Tally(jnp.int32(0), found.episodes, metrics, found.faults)

        return jax.tree.map(jnp.zeros_like, jax.eval_shape(shapes_of_a_call))

    def _round(self, datasets: Tree, going: _Going, orders: Orders) -> _Going:
        """Fills a batch with the present parameters, and makes one update from it."""
        (state, tally), plan = going, self._plan

        def gather(experience: Experience, _: None) -> tuple[Experience, Tree]:
            experience, found = self._gather_from(state, experience)
            return experience, (found.items, (found.steps, found.episodes, found.faults))

        if (groups := plan.batch // plan.envs_per_actor) == 1:  # A scan of one would only slow tracing down.
            experience, (items, (steps, episodes, faults)) = gather(state.experience, None)
        else:
            experience, (items, counts) = jax.lax.scan(gather, state.experience, length=groups)
            items = jax.tree.map(lambda leaf: leaf.reshape(plan.batch, *leaf.shape[2:]), items)
            steps, episodes, faults = jax.tree.map(lambda leaf: leaf.sum(0).astype(leaf.dtype), counts)
        keys = _Keys.of(state)
        agent, outputs = self._update(datasets, state, orders, items, jnp.ones(plan.batch, jnp.float32), keys)
        new = _Going(
            state._replace(
                agent=agent,
                experience=experience._replace(learning_key=keys.following),
                steps=state.steps.plus(steps),
            ),
            _add(tally, Tally(1, episodes, _metrics(outputs), faults)),
        )
        return self._seeds.only_if(self._may_gather(going, orders), new, going)

    def _fill_replay(self, datasets: Tree, going: _Going, orders: Orders) -> _Going:
        (state, tally), has_turn = going, self._may_gather(going, orders)
        assert state.ring is not None
        experience, found = self._gather_from(state, state.experience)
        new = _Going(
            state._replace(
                experience=experience, steps=state.steps.plus(found.steps), owed=state.owed + found.steps
            ),
            tally._replace(episodes=_add(tally.episodes, found.episodes), faults=found.faults),
        )
        return self._with_ring(self.replay.insert(state.ring, found.items, has_turn), has_turn, new, going)

    def _learn_from_replay(self, datasets: Tree, going: _Going, orders: Orders) -> _Going:
        (state, tally), has_turn, source = going, self._may_learn(going, orders), self._source
        assert state.ring is not None and source is not None
        ring, keys = state.ring, _Keys.of(state)
        places, items, importance = self.replay.sample(ring, self._plan.batch, keys.items)
        if source.priority:
            progress = self._context(state.steps.as_float() - state.owed).progress
            importance = importance_weights(importance, source.priority.importance, progress)
        agent, outputs = self._update(datasets, state, orders, items, importance, keys)
        if outputs.errors is not None:
            ring = self.replay.update_priorities(ring, places, outputs.errors, has_turn)
        # With no replay ratio, one pack of updates follows each gathering.
        owed = state.owed - source.pack / source.ratio if source.ratio else jnp.zeros_like(state.owed)
        new = _Going(
            state._replace(
                agent=agent, experience=state.experience._replace(learning_key=keys.following), owed=owed
            ),
            tally._replace(packs=tally.packs + 1, metrics=_add(tally.metrics, _metrics(outputs))),
        )
        return self._with_ring(ring, has_turn, new, going)

    def _with_ring(self, ring: Ring, has_turn: Array, new: _Going, old: _Going) -> _Going:
        """Does what `only_if` does, for all but the ring, which is too large to copy."""
        both = (each._replace(state=each.state._replace(ring=None)) for each in (new, old))
        state, tally = self._seeds.only_if(has_turn, *both)
        return _Going(state._replace(ring=ring), tally)


def _metrics(outputs: fused_update.Outputs) -> dict[str, Array]:
    """An update's metrics. The largest error joins them only so that it is checked, and is never logged."""
    errors = {} if outputs.errors is None else {fused_update.ERROR_NAME: jnp.max(outputs.errors)}
    return {**outputs.metrics, **errors}
