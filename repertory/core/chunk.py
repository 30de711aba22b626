"""The one format in which experience is stored, sent and learned from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

__all__ = ["Array", "Chunk", "Tree"]

Array = Any
"""A NumPy array on the host, or a JAX array inside a jitted function."""
Tree = Any
"""Arrays nested in dicts, tuples and named tuples."""


class Chunk(NamedTuple):
    """B sequences of T consecutive steps, each from one environment. A sequence may cross episode ends.

    An episode's last observation has a row of its own. The step from it to the next episode's first
    observation is not a real step, and has weight zero. So `obs[t + 1]` is always the true successor of a
    real step, even at a time limit.

    Attributes:
        obs: [B, T+1, ...] observations.
        first: [B, T+1] whether each observation starts an episode.
        action: [B, T, ...] actions, as the policy returned them.
        reward: [B, T] the reward for the step from `obs[t]` to `obs[t + 1]`.
        terminal: [B, T] whether that step terminated its episode. False at a time limit.
        extras: [B, T, ...] whatever else the policy recorded while acting.
        weight: [B, T] one for a real step and zero otherwise, times the importance weight.
        carry: [B, ...] the policy's memory before it saw `obs[0]`.
        info: [B, T, ...] floats from each step's `info`, under the keys of `--keep-info` or of
            `Task.require_info`. They are zero where a step lacks the key.
    """

    obs: Tree
    first: Array
    action: Array
    reward: Array
    terminal: Array
    extras: Tree
    weight: Array
    carry: Tree
    info: Mapping[str, Array] = {}
