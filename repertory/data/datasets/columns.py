"""A dataset as columns with standard names, one row for each step, and an account of what became of them."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from repertory.core import spaces
from repertory.core.errors import UsageError
from repertory.runtime import machine

FIELDS = (
    "observations",
    "next_observations",
    "action_masks",
    "next_action_masks",
    "actions",
    "rewards",
    "terminals",
    "timeouts",
)
_MOST_LISTED = 20
_MAX_TUPLE_PARTS = 16


@dataclasses.dataclass(frozen=True)
class Column:
    """An array's shape and dtype, and a function that reads its data."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


@dataclasses.dataclass
class Columns:
    """A dataset's columns, with what the user should be told about how they were read.

    Attributes:
        fields: by name, such as `observations/position`.
        spaces: the spaces as plain data, if the dataset states them.
        origins: for a field that has another name in the dataset, that name.
        notices: sentences on whatever was changed or looks wrong.
        used: the names of the fields that have been read into a Chunk.
        left_out: the dataset's own names of what it holds beside its columns, such as text.
    """

    fields: dict[str, Column]
    spaces: Mapping[str, Any] | None = None
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    notices: list[str] = dataclasses.field(default_factory=list)
    used: set[str] = dataclasses.field(default_factory=set)
    left_out: set[str] = dataclasses.field(default_factory=set)

    def under(self, *heads: str) -> dict[str, Column]:
        """The columns of these fields, including each part of a nested one."""
        return {name: each for name, each in self.fields.items() if name.partition("/")[0] in heads}

    def of_steps(self) -> dict[str, Column]:
        """The standard fields, and those numbers from `infos` whose rows line up with theirs."""
        standard = self.under(*FIELDS)
        rows = {each.shape[:1] for each in standard.values()}
        infos = self.under("info", "infos").items()
        return standard | {
            name: each for name, each in infos if each.dtype.kind in "biuf" and each.shape[:1] in rows
        }

    def account(self) -> list[str]:
        """The notices, after a line that says which fields were read and which were not."""
        used = _listed(
            f"{self.origins[name]} as {name}" if name in self.origins else name for name in self.used
        )
        unread = {self.origins.get(name, name) for name in self.fields.keys() - self.used}
        unused = _listed((unread | self.left_out) - self.used)
        return [f"Fields used from the dataset: {used}. Not used: {unused or 'none'}.", *self.notices]


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MOST_LISTED
    return ", ".join(ordered[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)


def column_name(field: str, path: spaces.Path) -> str:
    return "/".join([field, *map(str, path)])


def _is_tuple_observation(value: Any) -> bool:
    """Whether `value` holds the parts of a Tuple space. A long tuple holds rows, as from `zip(*pairs)`."""
    short = isinstance(value, tuple) and len(value) <= _MAX_TUPLE_PARTS
    return short and all(isinstance(part, np.ndarray | Mapping | tuple) for part in value)


def flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each array of a nested value, with its column's name."""
    if isinstance(value, Mapping) or _is_tuple_observation(value):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten(f"{name}/{key}" if name else str(key), part)
    else:
        yield name, value


def require_memory(size: float, steps: int) -> None:
    """Refuses to load a dataset that needs more bytes than are free."""
    machine.require_memory(size, f"Loading the dataset's {steps:,} steps", free=True)


# Other spellings, in order of preference. Case and punctuation are ignored.
_SPELLINGS = {
    "terminals": ["terminations", "terminated", "terminateds", "termination", "terms", "is_terminated"],
    "timeouts": [
        "truncations",
        "truncated",
        "truncateds",
        "truncation",
        "truncs",
        "is_truncated",
        "time_limit_truncated",
    ],
    "next_observations": [
        "next_obs",
        "next_observation",
        "obs_next",
        "new_obs",
        "obs2",
        "next_states",
        "next_state",
    ],
    "action_masks": ["action_mask"],
    "next_action_masks": ["next_action_mask"],
    "rewards": ["reward", "rew", "rews"],
}
# Stable-Baselines3 sets these at every kind of end.
_DONES = ("dones", "done")
# These names do not say reliably whether an episode terminated or was truncated.
_AMBIGUOUS_ENDS = (*_DONES, "terminal", "is_terminal", "is_last", "timeout", "episode_starts")
# These may show ends that the two flags do not, but need not.
_OTHER_ENDS = ("episode_ends", "is_first", "not_done")
# These are spelled like an optional field, and are known to mean something else.
_SOMETHING_ELSE = ("obs", "observation", "action", "state", "states", "next_action", "next_actions")
_NEAR = 0.85


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _heads(columns: Columns) -> list[str]:
    """The names of the top-level fields that are not standard ones."""
    return sorted({name.partition("/")[0] for name in columns.fields} - set(FIELDS))


def _spelled(columns: Columns, spellings: list[str] | tuple[str, ...]) -> str | None:
    heads = _heads(columns)
    return next((head for each in spellings for head in heads if _plain(head) == _plain(each)), None)


def rename(columns: Columns, head: str, field: str) -> None:
    """Renames a field or a part of one, with any parts below it."""
    for name in [each for each in columns.fields if f"{each}/".startswith(f"{head}/")]:
        renamed = field + name[len(head) :]
        columns.fields[renamed], columns.origins[renamed] = columns.fields.pop(name), name


def _terminals_from_dones(columns: Columns) -> None:
    """With `timeouts` beside them, `dones` are not ambiguous: those that are no timeout are terminations."""
    head, timeouts = _spelled(columns, _DONES), columns.fields.get("timeouts")
    dones = columns.fields.get(head or "")
    if "terminals" in columns.fields or dones is None or timeouts is None or dones.shape != timeouts.shape:
        return
    del columns.fields[str(head)]
    columns.fields["terminals"] = Column(
        dones.shape, dones.dtype, lambda: np.where(timeouts.read() != 0, dones.dtype.type(0), dones.read())
    )
    columns.origins["terminals"] = f"{head} minus timeouts"


def _refuse_near_misses(columns: Columns) -> None:
    missing = [field for field in _SPELLINGS if not columns.under(field)]
    if {"terminals", "timeouts"} & set(missing) and (head := _spelled(columns, _AMBIGUOUS_ENDS)):
        raise UsageError(
            f"The dataset has {head!r}, which is not read, since it does not say how an episode ends. "
            "Give 'terminals' for episodes that terminate, and 'timeouts' for those that are cut short. "
            "If 'dones' marks both kinds, it is enough to add 'timeouts'."
        )
    wanted = {_plain(each): field for field in missing for each in (field, *_SPELLINGS[field])}
    spellings = [each for field in FIELDS for each in (field, *_SPELLINGS.get(field, ()))]
    known = [_plain(each) for each in (*spellings, *_SOMETHING_ELSE)]
    for head in _heads(columns):
        nearest = difflib.get_close_matches(_plain(head), known, n=1, cutoff=_NEAR)
        if nearest and nearest[0] in wanted and not _is_successor_of_unused(columns, head):
            raise UsageError(
                f"The dataset has {head!r} and no {wanted[nearest[0]]!r}. "
                "Rename the field if that is what it holds, and otherwise leave it out."
            )


def _is_successor_of_unused(columns: Columns, head: str) -> bool:
    """Beside `states`, which are then a simulator's own, `next_states` are not observations."""
    return (
        _plain(head).startswith("nextstate")
        and _spelled(columns, [_plain(head).removeprefix("next")]) is not None
    )


def standardise_names(columns: Columns) -> None:
    """Renames the fields that have another known spelling, and refuses those that only come near to one."""
    for field, spellings in _SPELLINGS.items():
        head = None if columns.under(field) else _spelled(columns, [field, *spellings])
        if head and not _is_successor_of_unused(columns, head):
            rename(columns, head, field)
    for name in [
        each for each in columns.under("info", "infos") if _plain(each).endswith("timelimittruncated")
    ]:
        if "timeouts" not in columns.fields:
            columns.fields["timeouts"], columns.origins["timeouts"] = columns.fields.pop(name), name
    _terminals_from_dones(columns)
    _refuse_near_misses(columns)
    if "timeouts" not in columns.fields and (head := _spelled(columns, _OTHER_ENDS)):
        columns.notices.append(
            f"{head!r} is not read. If any episode is cut short, mark its end in 'timeouts'."
        )


BY_ENV_CURE = (
    "Put each environment's steps one after another, as `array.swapaxes(0, 1).reshape(-1, *array.shape[2:])` "
    "does, and set 'timeouts' at the last step of each."
)
