"""Add-ons that normalise observations and rewards. Their statistics are part of the learner's state."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from repertory.core import accelerator
from repertory.core.agent import Agent, Context, Report, main_source
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.encoders import float_images_already_scaled, image_axes, pixel_bounds
from repertory.core.errors import UsageError
from repertory.core.returns import real_mean
from repertory.core.sources import RUNNING_RETURN, Replay, next_running_return
from repertory.core.spaces import MASK_KEY, is_float_image, leaves
from repertory.core.task import Task

__all__ = [
    "Moments",
    "Normalised",
    "bound_values",
    "clip_rewards",
    "normalise_observations",
    "normalise_returns",
]

_CLIP = 10.0
_BATCHES_AVERAGED = 100


class Moments(NamedTuple):
    """A running mean and variance. `total` is the number of values that they cover."""

    total: Array
    mean: Array
    variance: Array

    @staticmethod
    def start(shape: tuple[int, ...] = ()) -> "Moments":
        """Returns the moments of no data: a mean of zero and a variance of one."""
        return Moments(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    def add(self, values: Array, real: Array) -> "Moments":
        """Returns the moments updated with those [B, T, ...] values whose [B, T] flag in `real` is true."""
        real = real.reshape(*real.shape, *(1,) * self.mean.ndim)
        count = jnp.sum(real)
        mean = jnp.sum(values * real, (0, 1)) / jnp.maximum(count, 1)
        variance = jnp.sum((values - mean) ** 2 * real, (0, 1)) / jnp.maximum(count, 1)
        share, shift = count / jnp.maximum(self.total + count, 1), mean - self.mean
        merged = (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2
        return Moments(self.total + count, self.mean + share * shift, merged)

    def scale(self, values: Array) -> Array:
        """Divides by the standard deviation and clips to [-10, 10]. It does not subtract the mean."""
        return jnp.clip(values / jnp.sqrt(self.variance + 1e-8), -_CLIP, _CLIP)


class Normalised(NamedTuple):
    """The wrapped agent's state or parameters (`inner`), together with the add-on's statistics."""

    inner: Tree
    statistics: Tree


def normalisers(tree: Tree) -> Iterator[Normalised]:
    """Each normaliser's part of a state or of published parameters, from the outside in."""
    for part in jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Normalised)):
        if isinstance(part, Normalised):
            yield part
            yield from normalisers(part.inner)


def is_for_observations(normaliser: Normalised) -> bool:
    """Such statistics are a dict from the index of an observation's field to its Moments."""
    return isinstance(normaliser.statistics, dict)


def has_observation_statistics(agent: Agent) -> bool:
    state = jax.eval_shape(agent.init, jax.ShapeDtypeStruct((2,), jnp.uint32))
    return any(map(is_for_observations, normalisers(state)))


def reward_divisor(state: Tree) -> Array:
    """The number by which the normalisers in a learner's state divide rewards, and so values."""
    divisor: Array = 1.0
    for each in normalisers(state):
        if isinstance(each.statistics, _ReturnScale):
            divisor *= each.statistics.divisor
        elif not is_for_observations(each):
            divisor *= jnp.sqrt(_floored(each.statistics[0]).variance + 1e-8)
    return divisor


def _floored(returns: Moments) -> Moments:
    """Rewards are not centred, so a standard deviation that is small beside the mean would clip them all."""
    return returns._replace(variance=jnp.maximum(returns.variance, (2 * returns.mean / _CLIP) ** 2))


def normalise_observations(agent: Agent, task: Task, pixels: bool = False) -> Agent:
    """Standardises every floating-point Box of the observation, in acting and in learning alike.

    The statistics are published with the parameters, and change only after an update. So an on-policy learner
    sees its batch exactly as the actors did. An image of floats from 0 to 255 is only scaled to [0, 1].

    With `pixels`, each pixel of an image is standardised too. An image of bytes is then multiplied by its
    upper bound, by which networks divide it.
    """
    name, _ = main_source(agent)
    boxes = {
        index: leaf
        for index, (path, leaf) in enumerate(leaves(task.observation_space))
        if isinstance(leaf, spaces.Box) and path != (MASK_KEY,)
    }
    byte_images = [i for i, box in boxes.items() if pixels and box.dtype == np.uint8 and image_axes(box)]
    bounds = {i: pixel_bounds(box) for i, box in boxes.items() if is_float_image(box) or i in byte_images}
    shapes = {
        i: box.shape for i, box in boxes.items() if (pixels if i in bounds else box.low.dtype.kind == "f")
    }

    def fields(obs: Tree) -> list[Array]:
        return [each / bounds[i] if i in bounds else each for i, each in enumerate(jax.tree.leaves(obs))]

    def standardise(statistics: Mapping[int, Moments], obs: Tree) -> Tree:
        values = fields(obs)
        for index, moments in statistics.items():
            values[index] = moments.scale(values[index] - moments.mean)
        for index in byte_images:
            values[index] *= bounds[index]
        return jax.tree.unflatten(jax.tree.structure(obs), values)

    @float_images_already_scaled()
    def act(params: Normalised, carry: Tree, obs: Tree, context: Context, key: Array) -> Any:
        return agent.policy.act(params.inner, carry, standardise(params.statistics, obs), context, key)

    @float_images_already_scaled()
    def log_prob(params: Normalised, chunk: Chunk) -> Array:
        assert agent.policy.log_prob is not None
        return agent.policy.log_prob(
            params.inner, chunk._replace(obs=standardise(params.statistics, chunk.obs))
        )

    @float_images_already_scaled()
    def update(state: Normalised, batches: Mapping[str, Chunk], context: Context, key: Array) -> Any:
        seen = {each: c._replace(obs=standardise(state.statistics, c.obs)) for each, c in batches.items()}
        inner, report = agent.update(state.inner, seen, context, key)
        values, real = fields(batches[name].obs), batches[name].weight > 0
        statistics = {i: moments.add(values[i][:, :-1], real) for i, moments in state.statistics.items()}
        return Normalised(inner, statistics), report

    return dataclasses.replace(
        agent,
        policy=dataclasses.replace(agent.policy, act=act, log_prob=agent.policy.log_prob and log_prob),
        init=lambda key: Normalised(
            agent.init(key), {i: Moments.start(shape) for i, shape in shapes.items()}
        ),
        update=update,
        publish=lambda state: Normalised(agent.publish(state.inner), state.statistics),
    )


def clip_rewards(agent: Agent) -> Agent:
    """Clips the rewards of every batch to [-1, 1], as is usual on Atari."""

    def clipped(name: str, chunk: Chunk) -> Chunk:
        reward = jnp.clip(chunk.reward, -1, 1)
        if getattr(agent.sources[name], "running_return", None) is not None:  # It sums unclipped rewards.
            chunk = chunk._replace(extras={**chunk.extras, RUNNING_RETURN: reward})
        return chunk._replace(reward=reward)

    def update(state: Tree, batches: Mapping[str, Chunk], context: Context, key: Array) -> Any:
        return agent.update(
            state, {name: clipped(name, each) for name, each in batches.items()}, context, key
        )

    return dataclasses.replace(agent, update=update)


def normalise_returns(agent: Agent, discount: float) -> Agent:
    """Divides rewards by the running standard deviation of the discounted return."""
    name, source = main_source(agent)

    def accumulate(total: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, first = step
        total = next_running_return(total, first, reward, discount)
        return total, total

    def running_returns(before: Array, chunk: Chunk) -> Array:
        """[B, T] running returns, which go on from the [B] ones `before`."""
        reward, first = jnp.asarray(chunk.reward), chunk.first[:, :-1]
        if not accelerator.in_use():
            return jax.lax.scan(accumulate, before, (reward.T, first.T))[1].T
        terms = reward.at[:, 0].set(next_running_return(before, first[:, 0], reward[:, 0], discount))
        return accelerator.recurrence(next_running_return(jnp.ones_like(terms), first, 0, discount), terms)

    def update(
        state: Normalised, batches: Mapping[str, Chunk], context: Context, key: Array
    ) -> tuple[Normalised, Report]:
        chunk, (moments, totals) = batches[name], state.statistics
        # A window may continue the running return of another environment. For estimating the standard
        # deviation, that is as good a sample as its own.
        returns = running_returns(jnp.resize(totals, chunk.reward.shape[:1]), chunk)
        moments = moments.add(returns, chunk.weight > 0)
        scaled = chunk._replace(reward=_floored(moments).scale(chunk.reward))
        inner, report = agent.update(state.inner, {**batches, name: scaled}, context, key)
        return Normalised(inner, (moments, jnp.resize(returns[:, -1], (source.batch,)))), report

    return dataclasses.replace(
        agent,
        init=lambda key: Normalised(agent.init(key), (Moments.start(), jnp.zeros(source.batch))),
        update=update,
        publish=lambda state: agent.publish(state.inner),
    )


class _ReturnScale(NamedTuple):
    """What `bound_values` knows of the rewards in replay. The middle four are means over recent batches."""

    batches: Array
    running_return: Array
    squared_return: Array
    reward: Array
    continuing: Array
    largest: Array
    divisor: Array


def bound_values(agent: Agent, discount: float, limit: float) -> Agent:
    """Divides the rewards of an agent that learns from replay, so that its values stay within `limit`.

    As in FlashSAC, the divisor is the standard deviation of the running return G, or max |G| / limit if that
    is more. G can understate the values: a time limit cuts it short, and it leaves out what an add-on adds to
    the rewards. So the divisor also keeps any one reward, and twice the value of the mean reward, in bounds.
    """
    name, source = main_source(agent)
    if not isinstance(source, Replay):
        raise UsageError("bound_values needs an agent that learns from replay.")

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> Any:
        action, carry, extras = agent.policy.act(params, carry, obs, context, key)
        return action, carry, {"inner": extras, RUNNING_RETURN: jnp.zeros(len(action), jnp.float32)}

    def update(state: Normalised, batches: Mapping[str, Chunk], context: Context, key: Array) -> Any:
        chunk, old = batches[name], state.statistics
        running, count = chunk.extras[RUNNING_RETURN], jnp.minimum(old.batches + 1, _BATCHES_AVERAGED)
        samples = running, running**2, chunk.reward, 1.0 - chunk.terminal
        means = [
            mean + (real_mean(each, chunk.weight) - mean) / count
            for mean, each in zip(old[1:-2], samples, strict=True)
        ]
        sizes = jnp.where(chunk.weight > 0, jnp.maximum(jnp.abs(running), jnp.abs(chunk.reward)), 0)
        new = _ReturnScale._make([count, *means, jnp.maximum(old.largest, jnp.max(sizes)), 0])
        deviation = jnp.sqrt(jnp.maximum(new.squared_return - new.running_return**2, 0) + 1e-8)
        mean_value = jnp.abs(new.reward) / jnp.maximum(1 - discount * new.continuing, 1e-4)
        divisor = jnp.maximum(deviation, jnp.maximum(new.largest, 2 * mean_value) / limit)
        scaled = chunk._replace(reward=chunk.reward / divisor, extras=chunk.extras["inner"])
        inner, report = agent.update(state.inner, {**batches, name: scaled}, context, key)
        metrics = {**report.metrics, "reward_divisor": divisor}
        return Normalised(inner, new._replace(divisor=divisor)), Report(metrics, report.error)

    return dataclasses.replace(
        agent,
        sources={**agent.sources, name: dataclasses.replace(source, running_return=discount)},
        policy=dataclasses.replace(agent.policy, act=act),
        init=lambda key: Normalised(agent.init(key), _ReturnScale(*jnp.zeros(7, jnp.float32))),
        update=update,
        publish=lambda state: agent.publish(state.inner),
    )
