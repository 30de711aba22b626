"""Translation between an environment's own spaces and the plain arrays that agents see."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Tree
from repertory.core.errors import UsageError

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_HUGE = 1e30  # Environments often spell "no bound" as the largest float32.
Path = tuple[Any, ...]


def map_space(function: Callable[[Any], Any], space: spaces.Space) -> Tree:
    """Applies `function` to every leaf space. Dicts are walked by sorted key, as JAX walks them."""
    if isinstance(space, spaces.Dict):
        return {key: map_space(function, space[key]) for key in sorted(space.keys())}
    if isinstance(space, spaces.Tuple):
        return tuple(map_space(function, part) for part in space.spaces)
    return function(space)


def leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf space with the keys that lead to it, in the order of `map_space`."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.keys()):
            yield from leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from leaves(part, (*path, index))
    else:
        yield path, space


def _as_space(tree: Tree) -> spaces.Space:
    if isinstance(tree, dict):
        return spaces.Dict({key: _as_space(value) for key, value in tree.items()})
    return spaces.Tuple([_as_space(part) for part in tree]) if isinstance(tree, tuple) else tree


def _from_zero(space: Any) -> spaces.Space:
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(int(space.n), dtype=np.int32)
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec, dtype=np.int32)
    return spaces.MultiBinary(space.shape)


def _seen_observation(space: Any) -> spaces.Space:
    if not isinstance(space, _LEAVES):
        raise UsageError(
            f"Observations of type {type(space).__name__} are not supported. Wrap the environment so that "
            "it gives Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
        )
    if not isinstance(space, spaces.Box):
        return _from_zero(space)
    dtype: Any = space.low.dtype.newbyteorder("=")
    if dtype.kind == "b":
        dtype = np.int8
    elif dtype.kind == "f":
        dtype = np.float32
    elif dtype.itemsize >= 4:  # JAX has no 64-bit arrays by default.
        fits = space.low.min(initial=0) >= -(2**31) and space.high.max(initial=0) < 2**31
        dtype = np.int32 if fits else np.float32
    with np.errstate(over="ignore"):
        return spaces.Box(space.low.astype(dtype), space.high.astype(dtype), space.shape, dtype)


def pick(observation: Any, path: Path) -> Any:
    """Returns the part of an observation that `path` leads to."""
    for key in path:
        observation = observation[key]
    return observation


def field_name(path: Path) -> str:
    """The name that error messages use for a part of an observation."""
    return "observation" + "".join(f"[{key!r}]" for key in path)


class Observations:
    """Turns an environment's observations into arrays of at most 32 bits, with discrete values from 0.

    `own` is the environment's space, and `seen` is the space that agents see. A field is one leaf of it.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.own = space
        self.seen = _as_space(map_space(_seen_observation, space))
        self._fields = [
            (path, seen.shape, seen.dtype, own.start if np.any(getattr(own, "start", 0)) else None)
            for (path, own), (_, seen) in zip(leaves(space), leaves(self.seen), strict=True)
        ]
        self._nested = not isinstance(space, _LEAVES)
        self._plain = not self._nested and self._fields[0][3] is None
        if not self._fields:
            raise UsageError(f"The observation space is an empty {type(space).__name__}.")

    def empty(self, count: int) -> list[np.ndarray]:
        """Allocates one array for each field, with room for `count` observations."""
        return [np.zeros((count, *shape), dtype) for _, shape, dtype, _ in self._fields]

    def write(self, arrays: Sequence[np.ndarray], row: int | slice, observation: Any) -> None:
        """Copies an observation into `arrays`, so the environment is free to reuse its own buffers."""
        if self._plain:
            arrays[0][row] = observation
            return
        for array, (path, _, _, start) in zip(arrays, self._fields):  # noqa: B905 (strict is slower)
            value = pick(observation, path) if path else observation
            array[row] = value if start is None else value - start

    def nest(self, arrays: Sequence[np.ndarray]) -> Tree:
        """Arranges a flat list of fields in the Dict and Tuple structure of the space."""
        if not self._nested:
            return arrays[0]
        remaining = iter(arrays)
        return map_space(lambda _: next(remaining), self.own)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        """Returns () for one observation and (N,) for N stacked ones, or else raises ValueError."""
        found = set()
        for path, shape, _, _ in self._fields:
            try:
                actual = np.shape(pick(observation, path))
            except (LookupError, TypeError):
                raise ValueError(f"{field_name(path)} is missing.") from None
            if shape not in (actual, actual[1:]):
                raise ValueError(f"{field_name(path)} has shape {actual}, where its space has {shape}.")
            found.add(actual[: len(actual) - len(shape)])
        if len(found) > 1:
            raise ValueError(f"The observation's fields have different batch sizes: {sorted(found)}.")
        return found.pop()


class Actions:
    """Turns an agent's actions into members of the environment's action space.

    `own` is the environment's space, and `seen` is the space that agents see.
    """

    def __init__(self, space: spaces.Space) -> None:
        if not isinstance(space, _LEAVES):
            raise UsageError(
                f"Actions of type {type(space).__name__} are not supported. Wrap the environment so that "
                "it takes Box, Discrete, MultiDiscrete or MultiBinary."
            )
        self.own: Any = space
        self.seen: spaces.Space
        self._from_zero = not np.any(getattr(space, "start", 0))
        if not isinstance(space, spaces.Box):
            self.seen = _from_zero(space)
            return
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        low, high = np.where(low < -_HUGE, -np.inf, low), np.where(high > _HUGE, np.inf, high)
        bounded = np.isfinite(low) & np.isfinite(high)
        start, end = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        self._centre, self._radius = (end + start) / 2, (end - start) / 2
        seen_low, seen_high = np.where(bounded, -1.0, low), np.where(bounded, 1.0, high)
        self.seen = spaces.Box(seen_low.astype(np.float32), seen_high.astype(np.float32))

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """Converts an agent's [N, ...] actions to the environment's: rescaled, clipped and in its dtype."""
        space = self.own
        if isinstance(space, spaces.Box):
            scaled = (self._centre + self._radius * actions).reshape(len(actions), *space.shape)
            if space.low.dtype.kind != "f":
                scaled = np.rint(scaled)
            return np.minimum(np.maximum(scaled, space.low), space.high).astype(space.dtype)
        if self._from_zero:
            return actions.astype(space.dtype)
        return (actions + space.start).astype(space.dtype, copy=False)

    def decode_traced(self, actions: Any) -> Any:
        """Does what `decode` does, for a JAX array under jit. The dtype is the nearest that JAX has."""
        space, xp = self.own, actions.__array_namespace__()
        if isinstance(space, spaces.Box):
            scaled = (self._centre + self._radius * actions).reshape(-1, *space.shape)
            actions = xp.clip(
                scaled if space.low.dtype.kind == "f" else xp.rint(scaled), space.low, space.high
            )
        elif not self._from_zero:
            actions = actions + space.start
        return actions.astype(xp.asarray(np.zeros((), space.dtype)).dtype)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of `decode`."""
        if isinstance(self.own, spaces.Box):
            centred = actions.reshape(len(actions), -1) - self._centre
            actions = centred / np.where(self._radius > 0, self._radius, 1.0)
        elif not isinstance(self.own, spaces.MultiBinary):
            actions = actions - self.own.start
        return actions.astype(self.seen.dtype)
