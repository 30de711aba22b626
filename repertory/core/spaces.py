"""Walks nested spaces, and gives each leaf the plain form in which agents see it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Tree
from repertory.core.errors import UsageError

LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
Path = tuple[Any, ...]
# The key of a Dict observation's part that a critic may see, and a policy may not.
CRITIC_KEY = "critic_only"
_HOW_TO_DROP = """ To keep only some keys: --wrapper 'gymnasium.wrappers:FilterObservation=[["key"]]'."""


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


def nest(space: spaces.Space, values: Any) -> Tree:
    """Arranges one value for each leaf, in the order of `leaves`, in the space's Dicts and Tuples."""
    remaining = iter(values)
    return map_space(lambda _: next(remaining), space)


def as_space(tree: Tree) -> spaces.Space:
    """Turns dicts and tuples of spaces into Dict and Tuple spaces."""
    if isinstance(tree, dict):
        return spaces.Dict({key: as_space(value) for key, value in tree.items()})
    return spaces.Tuple([as_space(part) for part in tree]) if isinstance(tree, tuple) else tree


def from_zero(space: Any) -> spaces.Space:
    """A Discrete, MultiDiscrete or MultiBinary space with values that count from 0."""
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(int(space.n), dtype=np.int32)
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec, dtype=np.int32)
    return spaces.MultiBinary(space.shape)


def pick(value: Any, path: Path) -> Any:
    """Returns the part of an observation or an action that `path` leads to."""
    for key in path:
        value = value[key]
    return value


def field_name(path: Path, whole: str = "observation") -> str:
    """The name that error messages use for a part of an observation or an action."""
    return whole + "".join(f"[{key!r}]" for key in path)


def describe(space: spaces.Space) -> str:
    """A space on one line, for a message."""
    return " ".join(str(space).split())


def check_supported(space: spaces.Space, whole: str) -> None:
    """Refuses a space with no leaves, or with one that is no array. `whole` is "observation" or "action"."""
    found = list(leaves(space))
    if not found:
        raise UsageError(f"The {whole} space is an empty {type(space).__name__}.")
    for path, leaf in found:
        if not isinstance(leaf, LEAVES):
            can_drop = whole == "observation" and len(path) == 1
            raise UsageError(
                f"{field_name(path, whole)} is of type {type(leaf).__name__}, which is not supported. Wrap "
                "the environment so that it has only Box, Discrete, MultiDiscrete or MultiBinary, in any "
                "Dict or Tuple." + _HOW_TO_DROP * can_drop
            )
