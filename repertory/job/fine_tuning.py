"""Fine-tuning: an Agent that starts from a trained policy, and does not lose it to its first updates.

A critic that is new, or that has seen only a few episodes of one policy, is wrong about the actions that the
policy does not take. An actor that follows it freely is ruined within a few hundred updates. So:

1. The policy is frozen at first, while the critics learn its values.
2. From then on it stays in a trust region around an anchor, which starts as the source's policy.
3. An evaluation that reaches the running mean of those before makes the policy the new anchor. A worse one
   takes the policy back to the anchor. The critics keep what they have learned from the attempt.
4. The region widens as the policy gains on the source, up to a width that no longer limits it.

All of this is done to the state that the agent's own update returns, so it serves any agent and any loss.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.acting import policy_step
from repertory.core.agent import Agent, Context, Report, main_source
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.sources import Queue, Replay
from repertory.core.task import Task
from repertory.core.trainer import TrainerState, parts_of
from repertory.job.building import Pool
from repertory.runtime import trees
from repertory.runtime.trees import is_key


def _read_by_policy(agent: Agent, task: Task, state: Tree) -> set[int]:
    """The indices of the leaves on which an action depends. A value head in the same network is not one."""

    def act(state: Tree) -> Array:
        key, context = jnp.zeros(2, jnp.uint32), policy_step.trained_context(greedy=False)
        carry, first = agent.policy.reset(1, key), np.zeros(1, bool)
        params = agent.publish(state)
        acted = policy_step.step(agent.policy, params, carry, task.observation, first, context, key)
        return acted.action

    program = jax.make_jaxpr(act)(state).jaxpr
    needed = set(map(id, program.outvars))
    for equation in reversed(program.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
    return {index for index, each in enumerate(program.invars) if id(each) in needed}


class PolicyArrays:
    """Picks the policy's floats out of a learner's state, and puts others in their place.

    They are the weights and the statistics that an action depends on. Networks with no weight matrix count
    too, such as SAC's temperature and MPO's duals. Those are tuned by how the policy responds to them, so
    they would run away if they learned while it could not.

    Attributes:
        with_statistics: the names of the policy's networks that have running statistics, as for batch norm.
    """

    def __init__(self, agent: Agent, task: Task) -> None:
        shapes = jax.eval_shape(agent.init, jax.ShapeDtypeStruct((2,), jnp.uint32))
        leaves, structure = jax.tree.flatten(shapes)
        indices = jax.tree.unflatten(structure, range(len(leaves)))
        own = _read_by_policy(agent, task, shapes) - set(jax.tree.leaves(parts_of(indices, Pool)))
        networks = [each for part in parts_of(indices, TrainerState) for each in part.nets.items()]
        self.with_statistics = {name for name, net in networks if own & set(jax.tree.leaves(net.state))}
        for network in (jax.tree.leaves(net) for _, net in networks):
            if all(leaves[index].ndim < 2 for index in network):
                own.update(network)
        self._indices = [index for index in sorted(own) if is_float(leaves[index])]

    def of(self, state: Tree) -> list[Array]:
        leaves = jax.tree.leaves(state)
        return [leaves[index] for index in self._indices]

    def replace(self, state: Tree, arrays: Sequence[Array]) -> Tree:
        leaves, structure = jax.tree.flatten(state)
        for index, array in zip(self._indices, arrays, strict=True):
            leaves[index] = array
        return jax.tree.unflatten(structure, leaves)


def is_float(leaf: Array) -> bool:
    return not is_key(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def action_distance(agent: Agent, task: Task, one: Tree, other: Tree, chunk: Chunk, key: Array) -> Array:
    """The mean absolute difference between the actions that two states' policies sample with the same noise.

    Each difference counts as 1 at most. So for discrete actions, it is the share of them that differ.
    """
    source = main_source(agent)[1]
    length = source.stride if isinstance(source, Replay) else source.length  # Replay's windows overlap.
    steps = jax.tree.map(lambda leaf: leaf[:, :length].swapaxes(0, 1), (chunk.obs, chunk.first))

    def actions(state: Tree) -> Array:
        params = agent.publish(state)

        def step(before: Tree, seen: Tree) -> tuple[Tree, Array]:
            (carry, key), (obs, first) = before, seen
            acted = policy_step.trained_step(agent.policy, params, carry, obs, first, key, greedy=False)
            return (acted.carry, acted.key), acted.action.reshape(len(acted.action), -1).astype(jnp.float32)

        return jax.lax.scan(step, (chunk.carry, key), steps)[1]

    difference = jnp.abs(actions(one) - actions(other))
    if scale := task.action_scale:  # Any discrete choices come after the continuous dimensions.
        difference /= np.array(scale + (1,) * (difference.shape[-1] - len(scale)), np.float32)
    is_real = chunk.weight[:, :length].T > 0
    return jnp.sum(jnp.mean(jnp.minimum(difference, 1), axis=-1) * is_real) / jnp.maximum(jnp.sum(is_real), 1)


# The policy is frozen for this many steps and updates, but for no more than this share of the run.
_FROZEN_STEPS, _FROZEN_UPDATES, _FROZEN_SHARE = 4_000, 10, 0.2
# A target network at the usual rate of 0.005 would take 20,000 updates to carry values 100 steps back.
# They can move faster for as long as the policy moves slowly.
_FAST_TARGET_RATE = 0.1
# In the units of `action_distance`. Between actions of nearly equal value, a choice flips at any update.
_RADIUS, _RADIUS_OF_CHOICES = 0.02, 0.2
_LEAST_RADIUS_FACTOR = 0.25
_GAIN_WEIGHT = 1.5  # A policy that has doubled the source's lead gets 1 + 1.5^2 times the radius.
_WIDEST = 100.0  # So wide a region holds every policy.
# The policy takes this share of each of its optimiser's steps, or more if an update covers many environment
# steps. Whole steps would fill the region with the noise of the last few batches.
_LEAST_PACE, _STEPS_FOR_FULL_PACE = 0.03, 2_000


class TrustRegion(NamedTuple):
    """Where the policy may be. Scores are evaluation returns.

    Attributes:
        anchor: the arrays of the last policy that was accepted.
        frozen_until: the count of environment steps at which the policy starts to learn.
        evaluations: how many evaluations have been judged.
        source_score: the mean of the evaluations made while the policy was still the source's.
        untrained_score: that of the agent's initial weights.
        is_scored: whether those two were measured.
        score_to_match: a running mean of the scores, which a policy must match to be accepted.
        radius_factor: it halves at a rejection, and doubles up to 1 at an acceptance.
        widening: the latest result of `_widening`.
    """

    anchor: list[Array]
    frozen_until: Array
    evaluations: Array
    source_score: Array
    untrained_score: Array
    is_scored: Array
    score_to_match: Array
    radius_factor: Array
    widening: Array


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class FineTuning:
    """The wrapped agent's state, and its trust region. The arrays of `inner` keep their stored names."""

    inner: Tree
    region: TrustRegion

    def tree_flatten_with_keys(self) -> Any:
        return [("", self.inner), (trees.TRUST_REGION, self.region)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "FineTuning":
        return cls(*children)


def _steps_per_update(source: Replay | Queue) -> float:
    return source.batch * source.length if isinstance(source, Queue) else 1 / (source.ratio or 1)


def _towards(start: Tree, end: Tree, share: Array) -> Tree:
    """Exactly `start` at a share of 0, and exactly `end` at 1."""

    def one(start: Array, end: Array) -> Array:
        return ((1 - share) * start + share * end).astype(end.dtype) if is_float(end) else end

    return jax.tree.map(one, start, end)


def _widening(region: TrustRegion, context: Context) -> Array:
    """The factor by which the radius and the pace have grown, from 1 to `_WIDEST`.

    It follows the gain on the source, as a share of the source's own lead over an untrained policy. A source
    with no lead has nothing to lose. With no evaluations, it follows the run's progress. It then never falls,
    as the progress does when a resume raises the budget, since that would undo what has been learned.
    """
    lead = region.source_score - region.untrained_score
    gain = jnp.maximum(region.score_to_match - region.source_score, 0) / jnp.where(lead > 0, lead, 1)
    by_score = jnp.where(lead > 0, jnp.minimum(1 + (_GAIN_WEIGHT * gain) ** 2, _WIDEST), _WIDEST)
    return jnp.where(region.is_scored, by_score, jnp.maximum(region.widening, _WIDEST**context.progress))


def _judge(region: TrustRegion, policy: list[Array], context: Context) -> tuple[TrustRegion, Array]:
    """Takes in any new evaluation. Returns the region, and whether the policy must go back to its anchor."""
    is_new = region.is_scored & (context.evaluations > region.evaluations)
    is_source = context.steps < region.frozen_until
    surplus = context.score - region.score_to_match
    is_accepted = is_source | (surplus >= 0) | (_widening(region, context) >= _WIDEST)
    # The mean falls only slowly. It must fall, or one lucky evaluation would stop all learning.
    weight = jnp.where(is_source, 1 / (region.evaluations + 2), jnp.where(is_accepted, 0.5, 0.1))
    mean = region.score_to_match + weight * surplus
    judged = region._replace(
        anchor=_towards(region.anchor, policy, 1.0 * is_accepted),
        evaluations=context.evaluations,
        source_score=jnp.where(is_source, mean, region.source_score),
        score_to_match=mean,
        radius_factor=jnp.clip(
            region.radius_factor * jnp.where(is_accepted, 2, 0.5), _LEAST_RADIUS_FACTOR, 1
        ),
    )
    region = jax.tree.map(
        lambda new, old: jnp.asarray(jnp.where(is_new, new, old), old.dtype), judged, region
    )
    return region, is_new & ~is_accepted


def _with_targets(old: Any, free: Any, limited: Any, extra_rate: Array) -> Any:
    """Corrects the target networks of a Trainer whose update led from `old` to `free`, and was then limited.

    They move toward the `limited` networks by the share that they had moved toward the `free` ones, and then
    by `extra_rate`. Any other part of a state is returned as it is.
    """
    if not isinstance(limited, TrainerState):
        return limited

    def one(before: Array, after: Array, free: Array, limited: Array) -> Array:
        if not is_float(after):
            return after
        if limited is free:  # It is not one of the policy's arrays.
            return _towards(after, limited, extra_rate)
        rate = jnp.vdot(after - before, free - before) / (jnp.vdot(free - before, free - before) + 1e-30)
        return _towards(after + rate * (limited - free), limited, extra_rate)

    targets = {
        name: jax.tree.map(one, old.targets[name], target, free.nets[name], limited.nets[name])
        for name, target in free.targets.items()
    }
    return limited._replace(targets=targets)


def with_trust_region(agent: Agent, task: Task, is_discrete: bool, is_evaluated: bool = True) -> Agent:
    """Wraps an agent that gathers its own experience. Its first state must come from `begin`.

    `is_discrete` says that no action has a continuous part, which a game's `task` does not show.
    `is_evaluated` says that the run still evaluates the task that it began with. A resume may end that.
    """
    name, source = main_source(agent)
    assert isinstance(source, Replay | Queue)
    arrays = functools.cache(lambda: PolicyArrays(agent, task))  # An actor has no need to trace them.
    least_pace = max(_LEAST_PACE, _steps_per_update(source) / _STEPS_FOR_FULL_PACE)

    def init(key: Array) -> FineTuning:
        inner, zero = agent.init(key), jnp.float32(0)
        anchor = list(map(jnp.copy, arrays().of(inner)))
        return FineTuning(
            inner,
            TrustRegion(anchor, zero, jnp.int32(0), zero, zero, jnp.bool(False), zero, zero + 1, zero + 1),
        )

    def update(state: FineTuning, batches: Mapping[str, Chunk], context: Context, key: Array) -> Any:
        # With a batch's own statistics, batch norm would compute another policy than the one that acts.
        context = dataclasses.replace(context, frozen_statistics=frozenset(arrays().with_statistics))
        free, report = agent.update(state.inner, batches, context, key)
        region = state.region._replace(is_scored=state.region.is_scored & is_evaluated)
        region, is_rejected = _judge(region, policy := arrays().of(state.inner), context)
        is_frozen, widening = context.steps < region.frozen_until, _widening(region, context)
        stepped = _towards(policy, arrays().of(free), jnp.minimum(least_pace * widening, 1))
        anchored, moved = (arrays().replace(state.inner, each) for each in (region.anchor, stepped))
        distance = action_distance(agent, task, anchored, moved, batches[name], key)
        radius = (_RADIUS_OF_CHOICES if is_discrete else _RADIUS) * widening * region.radius_factor
        # Over so short a way, the distance is close to linear in the weights.
        share = jnp.where(is_frozen | is_rejected, 0, radius / jnp.maximum(distance, radius))
        inside = _towards(region.anchor, stepped, share)
        target_rate = _FAST_TARGET_RATE * jnp.where(is_frozen, 1, 1 / widening - 1 / _WIDEST)
        inner = jax.tree.map(
            functools.partial(_with_targets, extra_rate=target_rate),
            *(state.inner, free, arrays().replace(free, inside)),
            is_leaf=lambda part: isinstance(part, TrainerState),
        )
        metrics = {"fine_tuning/distance": share * distance, "fine_tuning/radius": radius * ~is_frozen}
        region = region._replace(widening=jnp.asarray(widening, region.widening.dtype))
        return FineTuning(inner, region), Report({**report.metrics, **metrics}, report.error)

    return dataclasses.replace(
        agent, init=init, update=update, publish=lambda state: agent.publish(state.inner)
    )


def _frozen_until(source: Replay | Queue, budget: int) -> int:
    warmup = source.warmup if isinstance(source, Replay) else 0
    wanted = max(_FROZEN_STEPS, _FROZEN_UPDATES * _steps_per_update(source))
    return warmup + int(min(wanted, _FROZEN_SHARE * budget))


def begin(
    agent: Agent, task: Task, state: FineTuning, budget: int, scores: tuple[float, float] | None
) -> FineTuning:
    """Anchors a first state. `scores` are the returns of its policy and of an untrained one, if known."""
    experience = main_source(agent)[1]
    assert isinstance(experience, Replay | Queue)
    source, untrained = np.array(scores or (0, 0), np.float32)
    region = state.region._replace(
        anchor=PolicyArrays(agent, task).of(state),
        frozen_until=np.float32(_frozen_until(experience, budget)),
        source_score=source,
        untrained_score=untrained,
        is_scored=np.bool_(scores is not None),
        score_to_match=source,
    )
    return FineTuning(state.inner, region)
