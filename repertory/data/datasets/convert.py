"""Converts a dataset's columns to a Chunk like an actor's, and infers their spaces if there is no env."""

import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Chunk
from repertory.core.errors import UsageError
from repertory.core.spaces import MASK_KEY, Path, choice_sizes, describe, leaves, nest
from repertory.data.datasets.columns import BY_ENV_CURE, FIELDS, Column, Columns, column_name, require_memory
from repertory.envs import masks
from repertory.envs.space_json import from_json
from repertory.envs.spec import EnvSpec

# An action may exceed a bound by this fraction of the bound's size, since saving may have rounded it.
_BOUND_TOLERANCE = 1e-5


def observation_column(path: Path, masked: bool) -> str:
    """The name of the column that holds the leaf at `path` of the observation space."""
    if not masked:
        return column_name("observations", path)
    return "action_masks" if path[0] == MASK_KEY else column_name("observations", path[1:])


def _first_action(columns: Columns) -> str:
    """The name of the actions' column, or of the first one for a Dict or a Tuple."""
    return min(columns.under("actions"), default="actions")


def count_steps(columns: Columns) -> int:
    return column(columns, _first_action(columns)).shape[0]


def column(columns: Columns, name: str) -> Column:
    """Returns a column, after checking that it exists, holds numbers and has one row for each action."""
    if name not in columns.fields:
        near = difflib.get_close_matches(name, set(columns.fields) - set(FIELDS), n=1, cutoff=0.4)
        hint = (
            f"Is it {near[0]!r}?"
            if near
            else f"It has: {', '.join(sorted(columns.fields)[:12]) or 'nothing'}."
        )
        raise UsageError(f"The dataset has no field {name!r}. {hint}")
    found = columns.fields[name]
    if found.dtype.kind not in "biuf" or not found.shape:
        holds = (
            "Python objects, which are never unpickled"
            if found.dtype.hasobject
            else f"{found.dtype}{list(found.shape)}"
        )
        raise UsageError(
            f"The dataset's {name!r} holds {holds}. It needs an array of numbers with a row for each step."
        )
    if name != (actions := _first_action(columns)) and found.shape[0] != (count := count_steps(columns)):
        raise UsageError(
            f"The dataset's {name!r} has {found.shape[0]:,} rows, and {actions!r} has {count:,}."
        )
    if not found.shape[0]:
        raise UsageError(f"The dataset is empty: {name!r} has no rows.")
    return found


def _check_shape(columns: Columns, name: str, shape: tuple[int, ...]) -> Column:
    found = column(columns, name)
    has, needs = ([size for size in each if size != 1] for each in (found.shape[1:], shape))
    if has != needs:
        raise UsageError(
            f"The dataset's {name!r} has rows of shape {found.shape[1:]}, where {shape} is needed."
            + f" If the arrays are laid out as (steps, envs): {BY_ENV_CURE}" * (has[1:] == needs)
        )
    return found


def _refuse_rows(name: str, bad: np.ndarray, values: np.ndarray, problem: str) -> None:
    """Raises a UsageError that shows the first row in which `bad` is true, if there is one."""
    if bad.any():
        row = int(np.argmax(bad.reshape(len(bad), -1).any(axis=1)))
        shown = np.array2string(values[row].ravel(), threshold=8, max_line_width=999)
        raise UsageError(f"The dataset's {name!r} {problem} at row {row}: {shown}.")


def read(columns: Columns, name: str, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Reads a column whose rows have `shape`. It refuses values that are not finite as float32."""
    values = _check_shape(columns, name, shape).read().reshape(-1, *shape)
    columns.used.add(name)
    if values.dtype.kind == "f":
        limit = min(float(np.finfo(np.float32).max), float(np.finfo(values.dtype).max))
        _refuse_rows(name, ~((values >= -limit) & (values <= limit)), values, "has NaN or infinity")
    return values


def _integer_bounds(space: Any) -> tuple[Any, Any]:
    """The lowest and the highest value in a space of integers."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1


def _check_inside(name: str, values: np.ndarray, space: Any, check_floats: bool) -> None:
    """Refuses values outside a space.

    Floats are checked only with `check_floats`, because observations often exceed their declared bounds.
    """
    outside = f"is outside {describe(space)}"
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        if check_floats:
            low, high = space.low.astype(float), space.high.astype(float)
            size = np.maximum(*(np.abs(np.nan_to_num(bound, posinf=0, neginf=0)) for bound in (low, high)))
            tolerance = size * (1e-3 if values.dtype == np.float16 else _BOUND_TOLERANCE)
            low, high = low - tolerance, high + tolerance
            _refuse_rows(name, (values < low) | (values > high), values, outside)
        return
    low, high = _integer_bounds(space)
    whole = values == np.rint(values) if values.dtype.kind == "f" else np.True_
    _refuse_rows(name, (values < low) | (values > high) | ~whole, values, outside)


def _read_booleans(columns: Columns, name: str) -> np.ndarray:
    values = read(columns, name)
    _refuse_rows(name, (values != 0) & (values != 1), values, "is neither 0 nor 1")
    return values != 0


def _actions(columns: Columns, env: EnvSpec) -> np.ndarray:
    """The actions, in the form that an agent's policy gives them."""
    parts = []
    for path, leaf in leaves(env.action_space):
        name = column_name("actions", path)
        parts.append(read(columns, name, leaf.shape))
        _check_inside(name, parts[-1], leaf, check_floats=True)
    return env.actions.encode(nest(env.action_space, parts))


def _check_allowed(env: EnvSpec, obs: list[np.ndarray], encoded: np.ndarray) -> None:
    """Refuses an action that its own step's mask forbids, since a policy could never be fitted to it."""
    if env.rules_in_effect.action_masks:
        paths, actions = [path for path, _ in leaves(env.observation_space)], env.actions
        mask, chosen = obs[paths.index((MASK_KEY,))] != 0, actions.chosen(encoded)
        starts = np.cumsum([0, *actions.choices[:-1]])
        has_options = np.logical_or.reduceat(mask, starts, axis=1)
        forbidden = has_options & ~np.take_along_axis(mask, starts + chosen, axis=1)
        column = observation_column((MASK_KEY,), env.masked)
        _refuse_rows("actions", forbidden, chosen, f"is forbidden by {column!r}")


def _observations(columns: Columns, env: EnvSpec, prefix: str, count: int) -> list[np.ndarray]:
    """One array for each leaf of the observation space, in the form that agents receive."""
    arrays, seen = [], env.observations.seen
    for (path, declared), (_, leaf) in zip(leaves(env.observation_space), leaves(seen), strict=True):
        name = prefix + observation_column(path, env.masked)
        if name.endswith("action_masks") and name not in columns.fields:
            arrays.append(np.ones((count, *leaf.shape), leaf.dtype))
            continue
        values = read(columns, name, leaf.shape)
        _check_inside(name, values, declared, check_floats=False)
        start = getattr(declared, "start", 0)
        arrays.append((values - start if np.any(start) else values).astype(leaf.dtype, copy=False))
    return arrays


def check_size(columns: Columns, env: EnvSpec | None = None) -> None:
    """Refuses a dataset that would not fit in the free memory, before any of it is read.

    The estimate counts three copies of the data: as read, as converted and in the Chunk. It adds about 60
    bytes for each step's flags and indices.
    """
    steps = count_steps(columns)
    observation_leaves = leaves(env.observation_space) if env else ()
    one_byte_columns = {
        observation_column(path, bool(env and env.masked))
        for path, leaf in observation_leaves
        if leaf.dtype.itemsize == 1
    }
    needed = 60 * steps
    for name, each in columns.under(*FIELDS).items():
        small = name.removeprefix("next_") in one_byte_columns or env is None
        copies = 16 if name.partition("/")[0] == "actions" else 2 if small else 8
        needed += math.prod(each.shape) * (each.dtype.itemsize + copies)
    require_memory(needed, steps)


def _episode_ends(columns: Columns, needs: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """Two masks over the steps: those that terminate an episode, and those that end one in any way."""
    has, never = columns.fields.keys(), np.zeros(count_steps(columns), bool)
    has_no_episodes = not (needs or has & {"rewards", "timeouts", "terminals"})
    terminal = never if has_no_episodes else _read_booleans(columns, "terminals")
    timeout = _read_booleans(columns, "timeouts") if "timeouts" in has else never
    if columns.spaces is None and timeout.sum() > 1 and terminal[timeout].all():
        columns.notices.append(
            "Every step in 'timeouts' is in 'terminals' too, and so counts as a termination. If 'terminals' "
            "marks both kinds of end, name it 'dones'."
        )
    ends = terminal | timeout
    ends[-1] = True
    return terminal, ends


def to_chunk(columns: Columns, env: EnvSpec, needs: Collection[str]) -> Chunk:
    """The whole dataset as one sequence, with no batch dimension.

    Each episode's last observation has a row of its own. `needs` names the optional fields that the agent
    requires, which may be "rewards" and "terminals".
    """
    check_size(columns, env)
    has, count, encoded = columns.fields.keys(), count_steps(columns), _actions(columns, env)
    obs = _observations(columns, env, "", count)
    _check_allowed(env, obs, encoded)
    rewards = read(columns, "rewards") if "rewards" in {*needs, *has} else np.zeros(count, np.float32)
    terminal, ends = _episode_ends(columns, needs)
    if columns.under("next_observations"):
        following = _observations(columns, env, "next_", count)
        # A step also ends an episode if the next row does not continue from it, as in shuffled transitions.
        for now, after in list(zip(obs, following, strict=True))[env.masked :]:
            ends[:-1] |= (after[:-1] != now[1:]).any(axis=tuple(range(1, now.ndim)))
        adds_row = ends
    else:
        # No target bootstraps from the observation after a termination, so any value can stand in for it.
        # After a time limit the next observation is unknown, so the episode's last row is used only as the
        # next observation of the step before it.
        following, adds_row = obs, terminal
    rows = np.arange(count) + np.cumsum(adds_row) - adds_row
    total = count + int(adds_row.sum())

    def to_rows(values: np.ndarray, last: np.ndarray | None = None) -> np.ndarray:
        """Puts each step's value in its row, and `last` in the extra row that follows an episode."""
        placed = np.zeros((total, *values.shape[1:]), values.dtype)
        placed[rows] = values
        if last is not None:
            placed[rows[adds_row] + 1] = last[adds_row]
        return placed

    first = to_rows(np.roll(ends, 1))
    is_step = ~first[1:]
    if not is_step.any():
        raise UsageError("The dataset has no step with a known next observation. Add 'next_observations'.")
    return Chunk(
        obs=env.observations.nest([to_rows(*pair) for pair in zip(obs, following, strict=True)]),
        first=first,
        action=to_rows(encoded)[:-1],
        reward=to_rows(rewards.astype(np.float32))[:-1] * is_step,
        terminal=to_rows(terminal)[:-1],
        extras=(),
        weight=None,
        carry=None,
    )


# An integer observation with a wider range than this is treated as a Box, and not as Discrete.
_MAX_DISCRETE_RANGE = 1000


def _leaf_space(columns: Columns, name: str) -> spaces.Space:
    found = column(columns, name)
    shape, is_discrete = found.shape[1:], found.dtype.kind != "f" and found.shape[1:] in ((), (1,))
    is_action = name.partition("/")[0] == "actions"
    if not (is_action or is_discrete):
        return (
            spaces.Box(0, 255, shape, np.uint8)
            if found.dtype == np.uint8
            else spaces.Box(-np.inf, np.inf, shape)
        )
    values = read(columns, name, (shape or (1,)) if found.dtype.kind == "f" else shape)
    if found.dtype.kind == "f":
        return spaces.Box(values.min(axis=0).astype(np.float32), values.max(axis=0).astype(np.float32))
    low, high = np.minimum(values.min(axis=0).astype(int), 0), values.max(axis=0).astype(int)
    if not is_discrete:
        return spaces.MultiDiscrete(high - low + 1, start=low)
    if not is_action and high - low > _MAX_DISCRETE_RANGE:
        return spaces.Box(-np.inf, np.inf, shape)
    return spaces.Discrete((high - low).item() + 1, start=low.item())


def space_of(columns: Columns, name: str) -> spaces.Space:
    """The smallest space that holds the field `observations` or `actions`."""
    keys = {each[len(name) + 1 :].partition("/")[0] for each in columns.fields if each.startswith(f"{name}/")}
    if not keys:
        return _leaf_space(columns, name)
    parts: dict[str, Any] = {key: space_of(columns, f"{name}/{key}") for key in sorted(keys)}
    if keys == set(map(str, range(len(keys)))):
        return spaces.Tuple([parts[str(index)] for index in range(len(keys))])
    return spaces.Dict(parts)


def _refuse_a_column_for_each_env(columns: Columns) -> None:
    """With no flags and no environment, nothing says whether a second axis counts environments."""
    observations, actions = columns.under("observations").values(), columns.under("actions").values()
    second_axes = {each.shape[1:2] for each in (*observations, *actions)}
    if (
        len(second_axes) != 1
        or second_axes <= {(), (1,)}
        or columns.under("rewards", "terminals", "timeouts")
    ):
        return
    # A stack of observations may well be as deep as a continuous action is wide.
    actions_fit = any(len(each.shape) > 2 or each.dtype.kind != "f" for each in actions)
    if actions_fit and any(len(each.shape) > 2 for each in observations):
        raise UsageError(
            f"The dataset's observations and actions both have a second axis of {second_axes.pop()[0]}, "
            f"as if laid out as (steps, envs). {BY_ENV_CURE} "
            "If each row is one step, give the environment, or 'terminals'."
        )


def spec_from_description(described: Mapping[str, Any], with_masks: bool = True) -> EnvSpec:
    """The spaces that a dataset or a checkpoint states."""
    observations: Any = from_json(described["observation_space"])
    masked = described["takes_mask"] and with_masks
    if described["takes_mask"] and not with_masks:
        observations = observations["observation"]
    return EnvSpec(None, observations, from_json(described["action_space"]), masked=masked)


def spec_from_columns(columns: Columns, with_masks: bool = True) -> EnvSpec:
    """The spaces that the dataset declares, or else the smallest spaces that hold its data."""
    if columns.spaces is not None:
        return spec_from_description(columns.spaces, with_masks)
    check_size(columns)
    _refuse_a_column_for_each_env(columns)
    observations, actions = space_of(columns, "observations"), space_of(columns, "actions")
    if not (with_masks and "action_masks" in columns.fields and choice_sizes(actions)):
        return EnvSpec(None, observations, actions)
    count = column(columns, "action_masks").shape[-1]
    if isinstance(actions, spaces.Discrete):  # The data need not use every action.
        actions = spaces.Discrete(count, start=actions.start)
    elif count != sum(choice_sizes(actions)):
        raise UsageError(
            f"The dataset's 'action_masks' has {count} flags, and its actions show only "
            f"{sum(choice_sizes(actions))} options. Give the environment, which states its action space."
        )
    return EnvSpec(None, masks.folded_space(observations, actions), actions, masked=True)
