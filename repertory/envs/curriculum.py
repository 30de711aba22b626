"""A curriculum's changes to running environments: setting an attribute, or calling a method.

A run keeps all of its changes as one JSON list, in order. Each actor applies those that it has not yet seen.
"""

import copy
import inspect
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from repertory.core.errors import one_line
from repertory.envs import wrappers


class Change(NamedTuple):
    """It calls the method `name` with `args` and `kwargs`. If `args` is None, it sets `name` to `value`.

    `number` rises from one change to the next, with gaps where a later change has replaced an earlier one.
    """

    number: int
    name: str
    value: Any = None
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None


def _as_json(value: Any) -> Any:
    """What JSON would alter becomes an object whose one key names its type."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        items = list(map(_as_json, value))
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _as_json(each) for key, each in value.items()}
        return {"$dict": [[_as_json(key), _as_json(each)] for key, each in value.items()]}
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise TypeError(f"{type(value).__name__} is not plain data")
    return {"$array": [array.tolist(), array.dtype.name]} if array.ndim else array.item()


def _from_json(fields: dict[str, Any]) -> Any:
    match fields:
        case {"$tuple": items}:
            return tuple(items)
        case {"$dict": pairs}:
            return dict(pairs)
        case {"$array": [items, dtype]}:
            return np.array(items, dtype)
    return fields


def encode(changes: Iterable[Change]) -> str:
    """Takes plain data and arrays of numbers, and raises TypeError for anything else."""
    return json.dumps([_as_json(each._asdict()) for each in changes])


def decode(text: str) -> list[Change]:
    """Raises TypeError or ValueError if the text is not such a list."""
    changes = [Change(**fields) for fields in json.loads(text or "[]", object_hook=_from_json)]
    if not all(isinstance(each.number, int) and isinstance(each.name, str) for each in changes):
        raise ValueError("Each change needs a whole `number` and a `name`.")
    return changes


def latest_values(text: str) -> dict[str, Any]:
    """The value that each attribute was last set to."""
    return {each.name: each.value for each in decode(text) if each.args is None}


def public_names(env: Any) -> frozenset[str] | None:
    """The attributes and methods that a change may name, or None if they are in other processes."""
    layers = list(wrappers.layers(env))
    if isinstance(layers[-1], AsyncVectorEnv):
        return None
    names = (name for layer in layers for name in [*dir(layer), *getattr(layer, "params_now", ())])
    return frozenset(name for name in names if not name.startswith("_"))


def _has(layer: Any, name: str) -> bool:
    """A wrapper that only forwards the attribute does not count, since setting it there would do nothing."""
    return inspect.getattr_static(layer, name, _has) is not _has


def _owners(env: Any, name: str) -> Iterator[Any]:
    """The outermost layer that has the name. For a list of environments, there is one in each."""
    for layer in wrappers.layers(env):
        if _has(layer, name) or isinstance(layer, AsyncVectorEnv) or name in getattr(layer, "params_now", ()):
            yield layer
            return
        if isinstance(layer, SyncVectorEnv):
            for member in layer.envs:
                yield from _owners(member, name)
            return
    raise AttributeError(f"The environment has no attribute {name!r}.")


def _apply(owner: Any, change: Change) -> None:
    _, name, value, args, kwargs = copy.deepcopy(change)  # Each environment gets its own copy.
    is_remote = isinstance(owner, AsyncVectorEnv) and not _has(owner, name)
    if is_remote and not all(owner.call("has_wrapper_attr", name)):
        raise AttributeError(f"The environment has no attribute {name!r}.")
    if args is not None:
        owner.call(name, *args, **kwargs or {}) if is_remote else getattr(owner, name)(*args, **kwargs or {})
    elif is_remote:
        owner.set_attr(name, [value] * owner.num_envs)
    elif name in getattr(owner, "params_now", ()):
        owner.set_param(name, value)
    else:
        setattr(owner, name, value)


class ChangeApplier:
    """Keeps some environments or batches up to date with a run's changes."""

    def __init__(self, envs: Iterable[Any]) -> None:
        self._envs, self._text, self._applied = list({id(env): env for env in envs}.values()), "", -1

    def has_undone_changes(self, text: str) -> bool:
        """Whether it has applied a change that the run has taken back, in a return to a checkpoint."""
        if text == self._text:
            return False
        applied, now = (json.loads(each or "[]") for each in (self._text, text))
        replaced = {each["name"] for each in now if each["number"] > self._applied}
        expected = [each for each in applied if each in now or each["name"] not in replaced]
        return expected != [each for each in now if each["number"] <= self._applied]

    def catch_up(self, text: str) -> bool:
        """Applies the changes in `text` that are new, and says whether there were any."""
        new = [] if text == self._text else [each for each in decode(text) if each.number > self._applied]
        for change in new:
            try:
                if change.name.startswith("_"):
                    raise AttributeError("Its name is private.")
                for owner in [each for env in self._envs for each in _owners(env, change.name)]:
                    _apply(owner, change)
            except Exception as error:
                raise RuntimeError(
                    f"The callback's change to {change.name!r} fails. {one_line(error)} "
                    "Before a resume, remove it from the run's env-changes.json."
                ) from error
            self._applied = change.number
        self._text = text
        return bool(new)
