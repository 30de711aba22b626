"""The keys of a Dict observation that only critics see: privileged information, or a game's state."""

from collections.abc import Collection, Mapping
from typing import Any

from gymnasium import spaces

from repertory.core.chunk import Tree
from repertory.core.spaces import MASK_KEY, Path

__all__: list[str] = []  # Agents reach this through `networks`.

STATE_KEY = "critic_only"  # Where `Task.require_state` puts a game's state.
USUAL_KEYS = ("critic", "privileged_state")  # As Isaac Lab and mjlab, and Brax and Playground, name them.


class _Marked(spaces.Dict):
    """A Dict that knows its critic keys, so that a network needs no other argument than its space."""

    critic_keys: tuple[str, ...] = ()


def usual(space: spaces.Space) -> set[str]:
    """The keys that are for critics by default. A policy must be left with something to see."""
    keys = set(space.keys()) - {MASK_KEY} if isinstance(space, spaces.Dict) else set()
    return keys & set(USUAL_KEYS) if keys - set(USUAL_KEYS) else set()


def mark(space: Any, keys: Collection[str]) -> Any:
    """The space, with those of `keys` that it has made critic keys. A mask may have been put beside it."""
    if not (keys and isinstance(space, spaces.Dict)):
        return space
    marked = _Marked(dict(space.spaces))
    marked.critic_keys = tuple(key for key in keys if key in space.spaces)
    if not marked.critic_keys and {MASK_KEY, "observation"} <= space.keys():
        marked["observation"] = mark(space["observation"], keys)
    return marked


def paths(space: spaces.Space, with_state: bool = True) -> list[Path]:
    """Where the critic keys are. Without `with_state`, a game's state does not count."""
    if not isinstance(space, spaces.Dict):
        return []
    own = {*getattr(space, "critic_keys", ()), *[STATE_KEY] * with_state}
    return [
        (key, *path) for key in sorted(space.keys()) for path in ([()] if key in own else paths(space[key]))
    ]


def without(hidden: Collection[Path], whole: Tree) -> Tree:
    """A Dict space, or its observations, with the parts at the `hidden` paths left out."""
    if not (hidden and isinstance(whole, Mapping)):
        return whole
    kept = {
        key: without([path[1:] for path in hidden if path[0] == key], part)
        for key, part in whole.items()
        if (key,) not in hidden
    }
    return spaces.Dict(kept) if isinstance(whole, spaces.Dict) else kept


def policy_space(space: spaces.Space, keys: Collection[str]) -> spaces.Space:
    """What is left of a space for the policy, if `keys` are for critics."""
    return without(paths(mark(space, keys), with_state=False), space)


def is_within(path: Path, hidden: Collection[Path]) -> bool:
    """Whether the leaf at `path` belongs to one of the `hidden` parts."""
    return any(path[: len(each)] == each for each in hidden)
