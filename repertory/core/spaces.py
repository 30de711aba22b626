"""Spaces as agents see them: walking nested ones, and the keys for masks and goals."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError

__all__: list[str] = []  # `MixedActions` is public in `task`.

LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
Path = tuple[Any, ...]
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
    """Returns the part of an observation or an action that `path` leads to.

    A named tuple or a dataclass may stand for a dict.
    """
    for key in path:
        try:
            value = value[key]
        except TypeError:
            if not ((hasattr(value, "_fields") or dataclasses.is_dataclass(value)) and hasattr(value, key)):
                raise
            value = getattr(value, key)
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


class MixedActions(spaces.Space):
    """The action space that agents see for a Dict or a Tuple that has both Box and discrete parts.

    An action is one float32 vector: the continuous dimensions, and then the index of each discrete choice.

    Attributes:
        continuous: all the Box parts, as one flat Box whose bounded dimensions run from -1 to 1.
        discrete: all the discrete parts, as one flat MultiDiscrete.
    """

    def __init__(self, continuous: spaces.Box, discrete: spaces.MultiDiscrete) -> None:
        self.continuous, self.discrete = continuous, discrete
        super().__init__((continuous.shape[0] + discrete.shape[0],), np.float32)

    def split(self, actions: Array) -> tuple[Array, Array]:
        """The continuous part and the integer choices of [..., size] actions."""
        size = self.continuous.shape[0]
        return actions[..., :size], actions[..., size:].astype(np.int32)

    def seed(self, seed: int | None = None) -> Any:
        return [self.continuous.seed(seed), self.discrete.seed(seed)]

    def sample(self, mask: None = None, probability: None = None) -> np.ndarray:  # type: ignore[override]
        return np.concatenate([self.continuous.sample(), self.discrete.sample()], dtype=np.float32)

    def contains(self, x: Any) -> bool:
        continuous, choices = self.split(np.asarray(x, np.float32))
        return continuous in self.continuous and choices in self.discrete

    def __eq__(self, other: object) -> bool:
        parts = self.continuous, self.discrete
        return isinstance(other, MixedActions) and (other.continuous, other.discrete) == parts

    def __repr__(self) -> str:
        return f"MixedActions({self.continuous}, {self.discrete})"


def choice_sizes(space: spaces.Space) -> tuple[int, ...]:
    """The number of options in each discrete choice that an action makes. A MultiBinary's have two each."""
    sizes: list[int] = []
    for _, leaf in leaves(space):
        if isinstance(leaf, MixedActions):
            sizes += leaf.discrete.nvec.tolist()
        elif isinstance(leaf, spaces.MultiBinary):
            sizes += [2] * math.prod(leaf.shape)
        elif isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            sizes += np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec).tolist()
    return tuple(sizes)


MASK_KEY = "action_mask"


def is_folded(space: spaces.Space) -> bool:
    """Whether a space has the form that `fold` gives.

    Such a mask only forbids actions, and is not an input to the network. So the network sees the same input
    from data that has no masks.
    """
    return isinstance(space, spaces.Dict) and set(space.keys()) == {MASK_KEY, "observation"}


def is_masked(observation_space: spaces.Space, choices: tuple[int, ...]) -> bool:
    """Whether observations hold a mask for choices of these sizes, from `fold` or as the env's own key."""
    if not (choices and isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces):
        return False
    return observation_space[MASK_KEY].shape == (sum(choices),)


GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")


def goal_spaces(observation_space: spaces.Space) -> Mapping[str, spaces.Space]:
    """The Dict that would hold the three keys. It is one level down if a mask was put beside it."""
    inner: Any = observation_space
    inner = inner["observation"] if is_folded(inner) else inner
    return inner.spaces if isinstance(inner, spaces.Dict) else {}


class UnscaledImage(spaces.Box):
    """Stands for a Box that looks like an image of floats from 0 to 255, in a run that must not scale it."""


def is_float_image(space: spaces.Space) -> bool:
    """Whether a space is an image of floats from 0 to 255, which default networks scale as they do bytes."""
    if not isinstance(space, spaces.Box) or isinstance(space, UnscaledImage) or len(space.shape) < 2:
        return False
    return space.low.dtype.kind == "f" and bool(np.all(space.low == 0) and np.all(space.high == 255))
