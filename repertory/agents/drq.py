"""Data-regularised Q-learning: an add-on that shifts each replayed image at random, on the learner's device.

Yarats et al. 2021 (arXiv 2004.13649 and 2107.09645).
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from repertory.core import encoders
from repertory.core.agent import Agent, Context, Report, main_source
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.sources import Queue
from repertory.core.task import Task

__all__ = ["Config", "add_on", "shifted"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """DrQ's settings. They are listed beside the wrapped agent's own."""

    agent_defaults = (("shared_encoder", True),)

    shift: Annotated[
        int | None,
        about("largest shift in pixels; none is 4 for a side of 84, and in proportion", ge=0, le=1_000),
    ] = None


def shifted(image: Array, axes: tuple[int, int], by: Array, most: int) -> Array:
    """Moves one image by the two numbers in `by`, from -`most` to `most`. Its edge's pixels fill the gap."""
    padded = jnp.pad(image, [(most * (axis in axes),) * 2 for axis in range(image.ndim)], "edge")
    corner = [most - by[axes.index(axis)] if axis in axes else 0 for axis in range(image.ndim)]
    return jax.lax.dynamic_slice(padded, jnp.array(corner), image.shape, allow_negative_indices=False)


def add_on(agent: Agent, task: Task, config: Config = Config()) -> Agent:
    """Shifts the images of every batch. The policy acts on them as they are.

    Each observation has a shift of its own. For a policy with a carry, a window's observations share one.

    Args:
        agent: an agent that learns from replay or from a dataset, such as `sac`, `dqn` or `bc`.
        task: the environment's spaces.
        config: the settings.
    """
    if isinstance(main_source(agent)[1], Queue):
        raise UsageError("+drq needs an agent that learns from replay or from a dataset, such as sac or dqn.")
    if not any(axes := encoders.images_in(task.observation_space)):
        raise UsageError("+drq needs an image with sides of 8 or more, and the observations have none.")

    def shift_all(values: Array, axes: Any, steps: int, key: Array) -> Array:
        most = max(1, round(min(values.shape[2 + each] for each in axes) / 21))
        most = most if config.shift is None else config.shift
        by = jax.random.randint(key, (len(values), steps, 2), -most, most + 1)
        each_step = jax.vmap(jax.vmap(lambda image, by: shifted(image, axes, by, most)))
        return each_step(values, jnp.broadcast_to(by, (*values.shape[:2], 2)))

    def augmented(chunk: Chunk, key: Array) -> Chunk:
        fields, structure = jax.tree.flatten(chunk.obs)
        steps = 1 if jax.tree.leaves(chunk.carry) else chunk.first.shape[1]
        parts = zip(fields, axes, jax.random.split(key, len(fields)), strict=True)
        fields = [shift_all(each, own, steps, key) if own else each for each, own, key in parts]
        return chunk._replace(obs=jax.tree.unflatten(structure, fields))

    def update(state: Tree, batches: Mapping[str, Chunk], context: Context, key: Array) -> tuple[Any, Report]:
        key, *keys = jax.random.split(key, 1 + len(batches))
        if not context.validating:
            batches = {name: augmented(batches[name], own) for name, own in zip(batches, keys, strict=True)}
        return agent.update(state, batches, context, key)

    return dataclasses.replace(agent, update=update)
