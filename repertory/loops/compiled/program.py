"""The compiled program and its state. A call gathers experience and learns, up to a limit from the host.

What a seed does next depends only on its own LoopState. So its results do not depend on where the host has
cut the run into calls, or on a resume between two of them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.agent import Context
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.sources import Replay
from repertory.data.replay.on_device import Ring
from repertory.envs.jax_env import JaxEnv
from repertory.job.experiment import Experiment
from repertory.loops.compiled.device_actor import ActorState, DeviceActor, Episodes, Gathered, Row, SeedAxis
from repertory.loops.device_updates import DeviceUpdates, Keys
from repertory.loops.progress import Progress, StepCount
from repertory.runtime import devices, trees


class Experience(NamedTuple):
    """The environments and the random streams. With these in a checkpoint, a resume is exact."""

    actor_state: ActorState
    overlap: Row
    acting_key: Array
    learning_key: Array


class LoopState(NamedTuple):
    """All that one seed keeps on the device.

    Attributes:
        ring: replay, or None for an agent that learns in rounds.
    """

    agent: Tree
    experience: Experience
    ring: Ring | None
    progress: Progress

    def with_items(self, items: Chunk | None) -> "LoopState":
        """The same state with other items in its ring, if it has one."""
        return self._replace(ring=self.ring and self.ring._replace(items=items))  # type: ignore[arg-type]


class HostInputs(NamedTuple):
    """What the host tells one seed for a call. The seed gathers nothing more once it is at `pause_at`.

    `env_params` has those of the environment's params that a curriculum has set.
    """

    is_running: Array
    pause_at: StepCount
    evaluations: Array
    score: Array
    env_params: dict[str, Array]


class Limits(NamedTuple):
    """How often one call may gather items, and how often it may run a pack of updates."""

    gathers: Array
    packs: Array


class CallTotals(NamedTuple):
    """What one seed did in a call. It stops at its first fault, and at the first metric that is not finite.

    Attributes:
        packs: how often it ran a pack of updates.
        metrics: the sums, over those, of the updates' mean metrics.
        faults: as in `Gathered`.
    """

    packs: Array
    episodes: Episodes
    metrics: dict[str, Array]
    faults: dict[str, Array]


class Results(NamedTuple):
    """What a call gives the host, for each seed. `is_waiting` says that it has nothing left to do."""

    totals: CallTotals
    steps: StepCount
    is_waiting: Array


class _Loop(NamedTuple):
    state: LoopState
    totals: CallTotals


def _add(total: Tree, more: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a + jnp.asarray(b, a.dtype), total, more)


def _is_sound(totals: CallTotals) -> Array:
    flags = [*map(jnp.isfinite, totals.metrics.values()), *(~fault for fault in totals.faults.values())]
    return jnp.all(jnp.stack(flags), axis=0)


class Program:
    """Builds the pure functions `init` and `advance`, whose arguments have a leading dimension of seeds."""

    def __init__(self, experiment: Experiment, env: JaxEnv, seeds: SeedAxis, used: devices.Devices) -> None:
        self._experiment, self._plan, self._seeds = experiment, experiment.plan, seeds
        self._actor = DeviceActor(experiment, env, seeds)
        source = experiment.plan.source
        self._source = source if isinstance(source, Replay) else None
        self._updates = DeviceUpdates(experiment, used)
        self.replay = self._updates.replay
        # `_blank_totals` traces this to learn its shapes. With jit, the loop reuses that trace.
        self._gather = jax.jit(
            lambda changed, *arguments: self._actor.with_env_params(changed).gather(*arguments)
        )

    def init(self, keys: Array, env_params: Tree) -> LoopState:
        """Takes four keys for each seed: for the agent, the environments, acting and learning."""

        steps, steps_to_learn = Progress.at_start(self._plan)

        def one(keys: Array, env_params: Tree) -> LoopState:
            actor_state = self._actor.with_env_params(env_params).start(self._plan.envs_per_actor, keys[1])
            return LoopState(
                agent=trees.without_weak_types(self._experiment.agent.init(keys[0])),
                experience=Experience(actor_state, self._actor.blank_overlap(actor_state), keys[2], keys[3]),
                ring=self.replay.empty() if self._source else None,
                progress=Progress(StepCount(*map(jnp.int32, steps)), jnp.float32(steps_to_learn)),
            )

        return self._seeds.leave(self._seeds.each(one)(*self._seeds.enter((keys, env_params))))

    def advance(
        self, state: LoopState, host: HostInputs, limits: Limits, datasets: Tree
    ) -> tuple[LoopState, Results, Tree, Limits]:
        """Returns the new state, the results, the published parameters, and how much of `limits` it used."""
        each, (state, host) = self._seeds.each, self._seeds.enter((state, host))

        def repeat(work: Callable[..., _Loop], may: Callable[..., Array], limit: Array, carry: Any) -> Any:
            return jax.lax.while_loop(
                lambda carry: (carry[1] < limit) & may(carry[0]),
                lambda carry: (each(functools.partial(work, datasets))(carry[0], host), carry[1] + 1),
                carry,
            )

        def may_learn(loop: _Loop) -> Array:
            return jnp.any(self._may_learn(loop, host))

        def may_gather(loop: _Loop) -> Array:
            return jnp.any(self._may_gather(loop, host)) & ~may_learn(loop)

        def turn(carry: tuple[_Loop, Limits]) -> tuple[_Loop, Limits]:
            loop, gathers = repeat(
                self._fill_replay, may_gather, limits.gathers, (carry[0], carry[1].gathers)
            )
            loop, packs = repeat(self._learn_from_replay, may_learn, limits.packs, (loop, carry[1].packs))
            return loop, Limits(gathers, packs)

        def has_work(carry: tuple[_Loop, Limits]) -> Array:
            loop, used = carry
            return jnp.where(
                may_learn(loop),
                used.packs < limits.packs,
                may_gather(loop) & (used.gathers < limits.gathers),
            )

        loop = _Loop(state, each(functools.partial(self._blank_totals, datasets))(state, host))
        if self._source:
            loop, used = jax.lax.while_loop(has_work, turn, (loop, Limits(jnp.int32(0), jnp.int32(0))))
        else:
            loop, rounds = repeat(self._round, may_gather, limits.gathers, (loop, jnp.int32(0)))
            used = Limits(rounds, rounds)
        is_waiting = ~(self._may_gather(loop, host) | self._may_learn(loop, host))
        params = each(self._experiment.agent.publish)(loop.state.agent)
        results = Results(loop.totals, loop.state.progress.steps, is_waiting)
        state, results, params = self._seeds.leave((loop.state, results, params))
        return state, results, params, used

    def _may_gather(self, loop: _Loop, host: HostInputs) -> Array:
        return host.is_running & _is_sound(loop.totals) & (loop.state.progress.steps.minus(host.pause_at) < 0)

    def _may_learn(self, loop: _Loop, host: HostInputs) -> Array:
        """Whether updates from replay are due."""
        state = loop.state
        if state.ring is None:
            return jnp.zeros_like(host.is_running)
        is_due = state.progress.updates_are_due(self._plan)
        return (
            host.is_running & _is_sound(loop.totals) & is_due & (state.ring.held >= self._plan.warmup_items)
        )

    def _context_of_updates(self, state: LoopState, host: HostInputs) -> Context:
        return self._updates.context(state.progress.position, evaluations=host.evaluations, score=host.score)

    def _gather_from(
        self, state: LoopState, host: HostInputs, experience: Experience
    ) -> tuple[Experience, Gathered]:
        rank = np.linspace(0, 1, self._plan.envs_per_actor, dtype=np.float32)
        context = self._updates.context(state.progress.steps.as_float(), rank=rank)
        params = self._experiment.agent.publish(state.agent)
        found = self._gather(
            host.env_params,
            params,
            context,
            experience.actor_state,
            experience.overlap,
            experience.acting_key,
        )
        return Experience(found.actor_state, found.overlap, found.next_key, experience.learning_key), found

    def _update(
        self, datasets: Tree, state: LoopState, host: HostInputs, items: Chunk, keys: Keys
    ) -> tuple[Tree, dict[str, Array]]:
        """Runs a pack of updates on items of equal importance."""
        importance, context = jnp.ones(self._plan.batch, jnp.float32), self._context_of_updates(state, host)
        agent, outputs = self._updates.on_items(state.agent, items, importance, datasets, context, keys)
        return agent, dict(outputs.metrics)

    def _blank_totals(self, datasets: Tree, state: LoopState, host: HostInputs) -> CallTotals:
        def shapes_of_a_call() -> CallTotals:
            _, found = self._gather_from(state, host, state.experience)
            items = jax.tree.map(
                lambda leaf: jnp.resize(leaf, (self._plan.batch, *leaf.shape[1:])), found.items
            )
            _, names = self._update(datasets, state, host, items, Keys.of(state.experience.learning_key))
            metrics = {name: jnp.float32(0) for name in names}
            return CallTotals(jnp.int32(0), found.episodes, metrics, found.faults)

        return jax.tree.map(jnp.zeros_like, jax.eval_shape(shapes_of_a_call))

    def _round(self, datasets: Tree, loop: _Loop, host: HostInputs) -> _Loop:
        """Fills a batch with the present parameters, and makes one update from it."""
        (state, totals), plan = loop, self._plan

        def gather(experience: Experience, _: None) -> tuple[Experience, Tree]:
            experience, found = self._gather_from(state, host, experience)
            return experience, (found.items, (found.steps, found.episodes, found.faults))

        if (groups := plan.batch // plan.envs_per_actor) == 1:  # A scan of one would only slow tracing down.
            experience, (items, (steps, episodes, faults)) = gather(state.experience, None)
        else:
            experience, (items, counts) = jax.lax.scan(gather, state.experience, length=groups)
            items = jax.tree.map(lambda leaf: leaf.reshape(plan.batch, *leaf.shape[2:]), items)
            steps, episodes, faults = jax.tree.map(lambda leaf: leaf.sum(0).astype(leaf.dtype), counts)
        keys = Keys.of(state.experience.learning_key)
        agent, metrics = self._update(datasets, state, host, items, keys)
        new = _Loop(
            state._replace(
                agent=agent,
                experience=experience._replace(learning_key=keys.following),
                progress=state.progress._replace(steps=state.progress.steps.plus(steps)),
            ),
            _add(totals, CallTotals(1, episodes, metrics, faults)),
        )
        return self._seeds.only_if(self._may_gather(loop, host), new, loop)

    def _fill_replay(self, datasets: Tree, loop: _Loop, host: HostInputs) -> _Loop:
        (state, totals), is_active = loop, self._may_gather(loop, host)
        assert state.ring is not None
        experience, found = self._gather_from(state, host, state.experience)
        new = _Loop(
            state._replace(
                experience=experience,
                progress=state.progress.after_steps(found.steps),
            ),
            totals._replace(episodes=_add(totals.episodes, found.episodes), faults=found.faults),
        )
        return self._with_ring(self.replay.insert(state.ring, found.items, is_active), is_active, new, loop)

    def _learn_from_replay(self, datasets: Tree, loop: _Loop, host: HostInputs) -> _Loop:
        (state, totals), is_active, source = loop, self._may_learn(loop, host), self._source
        assert state.ring is not None and source is not None
        keys, context = Keys.of(state.experience.learning_key), self._context_of_updates(state, host)
        agent, ring, metrics = self._updates.from_ring(
            state.agent, state.ring, datasets, context, keys, is_active
        )
        new = _Loop(
            state._replace(
                agent=agent,
                experience=state.experience._replace(learning_key=keys.following),
                progress=state.progress.after_updates(source),
            ),
            totals._replace(packs=totals.packs + 1, metrics=_add(totals.metrics, metrics)),
        )
        return self._with_ring(ring, is_active, new, loop)

    def _with_ring(self, ring: Ring, is_active: Array, new: _Loop, old: _Loop) -> _Loop:
        """Does what `only_if` does, for all but the ring, which is too large to copy."""
        both = (each._replace(state=each.state._replace(ring=None)) for each in (new, old))
        state, totals = self._seeds.only_if(is_active, *both)
        return _Loop(state._replace(ring=ring), totals)
