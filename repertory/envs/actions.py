"""Turns an agent's actions, which are always one array, into members of the environment's action space."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.chunk import Array, Tree
from repertory.core.spaces import MixedActions, choice_sizes

_HUGE = 1e30  # Environments often spell "no bound" as the largest float32.
_ORDINARY = 10  # A bound this close to zero is always taken as it is.
_GUESSED_WIDE = 100  # With no action unit, `explore_near_zero` applies to symmetric bounds this large.
REACH = 5
"""How many action units an agent's action of 1 stands for, where the bounds are wider than that."""


def _as_jax_dtype(actions: Array, dtype: Any) -> Array:
    return actions.astype(actions.__array_namespace__().asarray(np.zeros((), dtype)).dtype)


class _BoxPart:
    """A Box, which agents see as a flat vector with each bounded dimension on [-1, 1].

    In a dimension that `unit` narrows, [-1, 1] is `REACH` units either side of zero. An agent's action beyond
    that range still counts, up to the environment's own bounds.
    """

    def __init__(self, space: spaces.Box, unit: float | None) -> None:
        self.own = space
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        low, high = np.where(low < -_HUGE, -np.inf, low), np.where(high > _HUGE, np.inf, high)
        bounded = np.isfinite(low) & np.isfinite(high)
        start, end = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        nearer, reach = np.minimum(-start, end), REACH * (unit or np.inf)
        self.wide_bounds = np.where(nearer > _ORDINARY, nearer, 0)
        self.is_narrowed = self.wide_bounds > reach
        self.centre = np.where(self.is_narrowed, 0, (end + start) / 2)
        self.radius = np.where(self.is_narrowed, reach, (end - start) / 2)
        seen_low, seen_high = np.where(bounded, -1.0, low), np.where(bounded, 1.0, high)
        self.seen: Any = spaces.Box(seen_low.astype(np.float32), seen_high.astype(np.float32))

    def decode(self, actions: Array) -> Array:
        space, xp = self.own, np if isinstance(actions, np.ndarray) else actions.__array_namespace__()
        scaled = (self.centre + self.radius * actions).reshape(actions.shape[0], *space.shape)
        if space.low.dtype.kind != "f":
            scaled = xp.rint(scaled)
        clipped = xp.minimum(xp.maximum(scaled, space.low), space.high)
        return clipped.astype(space.dtype) if xp is np else _as_jax_dtype(clipped, space.dtype)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        return (actions.reshape(len(actions), -1) - self.centre) / np.where(self.radius > 0, self.radius, 1.0)


class _DiscretePart:
    """A Discrete, MultiDiscrete or MultiBinary, which agents see as counting from 0."""

    def __init__(self, space: Any) -> None:
        self.own, self.seen = space, nested.from_zero(space)
        self._start = space.start if np.any(getattr(space, "start", 0)) else None

    def decode(self, actions: Array) -> Array:
        if self._start is not None:
            actions = actions + self._start
        dtype = self.own.dtype
        return actions.astype(dtype) if isinstance(actions, np.ndarray) else _as_jax_dtype(actions, dtype)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        return actions if self._start is None else actions - self._start


class Actions:
    """Translates between `own`, the environment's action space, and `seen`, the one that agents see.

    The parts of a Dict or a Tuple are joined: into one Box if all are Boxes, into one MultiDiscrete if none
    is, and otherwise into MixedActions. With `joint`, discrete parts become one Discrete space of all their
    combinations, for an agent such as DQN. `unit` is the run's `action_unit`, if it has one.

    Attributes:
        wide_bounds: for each continuous dimension, how far the nearer bound is from zero if both are so far
            that they may be placeholders, and otherwise 0.
    """

    def __init__(self, space: spaces.Space, joint: bool = False, unit: float | None = None) -> None:
        nested.check_supported(space, "action")
        self.own: Any = space
        self.joint, self.unit, self.choices = joint, unit, choice_sizes(space)
        self.is_nested = not isinstance(space, nested.LEAVES)
        self._parts: list[Any] = [
            _BoxPart(leaf, unit) if isinstance(leaf, spaces.Box) else _DiscretePart(leaf)
            for _, leaf in nested.leaves(space)
        ]
        self._boxes = [part for part in self._parts if isinstance(part, _BoxPart)]
        self.wide_bounds = np.array([bound for box in self._boxes for bound in box.wide_bounds])
        # In a joined action, the Box parts come first.
        self._joined_order = [*self._boxes, *(part for part in self._parts if part not in self._boxes)]
        self.seen: Any = self._joined_space() if self.is_nested else self._parts[0].seen

    @property
    def unit_scale(self) -> tuple[float, ...]:
        """Each continuous dimension's action scale, or nothing if they are all 1.

        It is one action unit, as agents see it, where the unit narrows the range. With no unit, it is
        1 / high for symmetric bounds of 100 or more.
        """
        scales: list[float] = []
        for box in self._boxes:
            is_wide = box.is_narrowed if self.unit else (box.centre == 0) & (box.radius >= _GUESSED_WIDE)
            scales += (1 / np.where(is_wide, REACH if self.unit else box.radius, 1.0)).tolist()
        return tuple(scales) if min(scales, default=1) < 1 else ()

    def decode(self, actions: Array) -> Tree:
        """Converts [N, ...] actions to the environment's, stacked: rescaled, clipped and in their own dtypes.

        It also takes a JAX array under jit, and then gives the nearest dtypes that JAX has.
        """
        if not self.is_nested:
            return self._parts[0].decode(actions)
        return nested.nest(self.own, self._decode_parts(actions))

    def for_each_env(self, actions: np.ndarray) -> Sequence[Any]:
        """Converts [N, ...] actions to N members of the environment's space."""
        if not self.is_nested:
            return self._parts[0].decode(actions)
        # A Box of shape () holds arrays, and not NumPy's scalars.
        columns = [
            [stack[i, ...] for i in range(len(stack))] if part in self._boxes else stack
            for part, stack in zip(self._parts, self._decode_parts(actions), strict=True)
        ]
        return [nested.nest(self.own, values) for values in zip(*columns, strict=True)]

    def encode(self, actions: Tree) -> np.ndarray:
        """The inverse of `decode`."""
        if not self.is_nested:
            return self._parts[0].encode(actions).astype(self.seen.dtype)
        paths = {part: path for part, (path, _) in zip(self._parts, nested.leaves(self.own), strict=True)}
        stacks = [part.encode(nested.pick(actions, paths[part])) for part in self._joined_order]
        joined = np.concatenate([stack.reshape(len(stack), -1) for stack in stacks], axis=1)
        if self.joint:
            joined = np.ravel_multi_index(tuple(joined.astype(int).T), self.choices)
        return joined.astype(self.seen.dtype)

    def chosen(self, actions: np.ndarray) -> np.ndarray:
        """The [N, choices] index of each discrete choice in an agent's actions."""
        if self.joint:
            return self._separate(actions)
        flat = actions.reshape(len(actions), -1)
        return flat[:, flat.shape[1] - len(self.choices) :].astype(int)

    def neutral(self, mask: np.ndarray | None) -> Any:
        """A member of the environment's space: the middle of each Box, and each first allowed option."""
        apart = Actions(self.own)
        return apart.for_each_env(apart.displaced(None, mask))[0]

    def displaced(self, values: np.ndarray | None, mask: np.ndarray | None) -> np.ndarray:
        """A batch of one action as agents see it, with the middle of each Box and each first allowed option.

        The dimensions that have `wide_bounds` take any `values` instead, which are the environment's own.
        """
        allowed = np.ones(sum(self.choices)) if mask is None else np.ravel(mask) != 0
        options = np.split(allowed, np.cumsum(self.choices)[:-1]) if self.choices else []
        continuous = np.zeros(len(self.wide_bounds))
        if values is not None and (is_wide := self.wide_bounds > 0).any():
            centre, radius = np.hstack([(box.centre, box.radius) for box in self._boxes])[:, is_wide]
            continuous[is_wide] = (values[is_wide] - centre) / radius
        # Under uneven bounds of a billion, float32 could not tell an action of 1 from one of 0.
        dtype = np.float64 if self._boxes else self.seen.dtype
        return np.array([*continuous, *map(np.argmax, options)], dtype).reshape(1, *self.seen.shape)

    def _joined_space(self) -> spaces.Space:
        if self.joint:
            return spaces.Discrete(math.prod(self.choices), dtype=np.int32)
        if not self._boxes:
            return self._choices_space()
        box = spaces.Box(
            np.concatenate([each.seen.low for each in self._boxes]),
            np.concatenate([each.seen.high for each in self._boxes]),
        )
        return MixedActions(box, self._choices_space()) if self.choices else box

    def _choices_space(self) -> Any:
        return spaces.MultiDiscrete(list(self.choices), dtype=np.int32)

    def _separate(self, combinations: Array) -> Array:
        """The [N, choices] indices that [N] joint actions stand for. The last choice varies fastest."""
        strides = [math.prod(self.choices[i + 1 :]) for i in range(len(self.choices))]
        return combinations[:, None] // np.array(strides, np.int32) % np.array(self.choices, np.int32)

    def _decode_parts(self, actions: Array) -> list[Array]:
        joined, start, stacks = self._separate(actions) if self.joint else actions, 0, {}
        for part in self._joined_order:
            end = start + math.prod(part.seen.shape)
            piece, start = joined[:, start:end].reshape(joined.shape[0], *part.seen.shape), end
            stacks[part] = part.decode(piece if part in self._boxes else piece.astype(np.int32))
        return [stacks[part] for part in self._parts]
