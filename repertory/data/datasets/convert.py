"""Converts a dataset's columns to a Chunk like an actor's, and infers their spaces if there is no env."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Chunk
from repertory.core.errors import UsageError
from repertory.core.spaces import MASK_KEY, Path, choice_sizes, leaves, nest
from repertory.data.datasets.column_checks import (
    check_integers,
    clipped,
    column,
    count_steps,
    is_float_box,
    read,
    read_booleans,
    refuse_rows,
)
from repertory.data.datasets.columns import BY_ENV_CURE, FIELDS, Columns, column_name, rename, require_memory
from repertory.envs import masks
from repertory.envs.space_json import from_json
from repertory.envs.spec import EnvSpec


def observation_column(path: Path, masked: bool) -> str:
    """The name of the column that holds the leaf at `path` of the observation space."""
    if not masked:
        return column_name("observations", path)
    return "action_masks" if path[0] == MASK_KEY else column_name("observations", path[1:])


def _actions(columns: Columns, env: EnvSpec) -> np.ndarray:
    """The actions, in the form that an agent's policy gives them."""
    parts = []
    for path, leaf in leaves(env.action_space):
        name = column_name("actions", path)
        values = read(columns, name, leaf.shape)
        check_integers(name, values, leaf)
        parts.append(clipped(columns, name, values, leaf) if is_float_box(leaf) else values)
    return env.actions.encode(nest(env.action_space, parts))


def largest_wide_action(columns: Columns, env: EnvSpec) -> float:
    """The largest magnitude of any action, over the dimensions whose bounds may be placeholders."""
    check_size(columns, env)
    boxes = [(path, leaf) for path, leaf in leaves(env.action_space) if isinstance(leaf, spaces.Box)]
    parts = (np.abs(1.0 * read(columns, column_name("actions", path), leaf.shape)) for path, leaf in boxes)
    largest = np.concatenate([np.ravel(part.max(axis=0, initial=0)) for part in parts])
    return float(largest[env.actions.wide_bounds > 0].max())


def _check_allowed(env: EnvSpec, obs: list[np.ndarray], encoded: np.ndarray) -> None:
    """Refuses an action that its own step's mask forbids, since a policy could never be fitted to it."""
    if env.rules_in_effect.action_masks:
        paths, actions = [path for path, _ in leaves(env.observation_space)], env.actions
        mask, chosen = obs[paths.index((MASK_KEY,))] != 0, actions.chosen(encoded)
        starts = np.cumsum([0, *actions.choices[:-1]])
        has_options = np.logical_or.reduceat(mask, starts, axis=1)
        forbidden = has_options & ~np.take_along_axis(mask, starts + chosen, axis=1)
        column = observation_column((MASK_KEY,), env.masked)
        cure = " To learn without masks, add --action-masks false."
        refuse_rows("actions", forbidden, chosen, f"is forbidden by {column!r}", cure)


def _pick_observations(columns: Columns, env: EnvSpec) -> None:
    """A wrapper may keep one part of a Dict or a Tuple. It is found by the space that the dataset states."""
    if columns.spaces is None or "observations" in columns.fields:
        return
    wanted = env.observation_space["observation"] if env.masked else env.observation_space  # type: ignore[index]
    stated = spec_from_description(columns.spaces, with_masks=False).observation_space
    if len(paths := [path for path, leaf in leaves(stated) if leaf == wanted]) == 1:
        for field in ("observations", "next_observations"):
            rename(columns, column_name(field, paths[0]), field)


def _observations(columns: Columns, env: EnvSpec, prefix: str, count: int) -> list[np.ndarray]:
    """One array for each leaf of the observation space, in the form that agents receive."""
    arrays, seen = [], env.observations.seen
    for (path, declared), (_, leaf) in zip(leaves(env.observation_space), leaves(seen), strict=True):
        name = prefix + observation_column(path, env.masked)
        if name.endswith("action_masks") and name not in columns.fields:
            arrays.append(np.ones((count, *leaf.shape), leaf.dtype))
            continue
        values = read(columns, name, leaf.shape)
        check_integers(name, values, declared)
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
    terminal = never if has_no_episodes else read_booleans(columns, "terminals")
    timeout = read_booleans(columns, "timeouts") if "timeouts" in has else never
    if columns.spaces is None and timeout.sum() > 1 and terminal[timeout].all():
        columns.notices.append(
            "Every step in 'timeouts' is in 'terminals' too, and so counts as a termination. If 'terminals' "
            "marks both kinds of end, name it 'dones'."
        )
    ends = terminal | timeout
    ends[-1] = True
    return terminal, ends


def to_chunk(
    columns: Columns, env: EnvSpec, needs: Collection[str], info_keys: Collection[str] = ()
) -> Chunk:
    """The whole dataset as one sequence, with no batch dimension.

    Each episode's last observation has a row of its own. `needs` names the optional fields that the agent
    requires, which may be "rewards" and "terminals". `info_keys` are the keys of `infos` to read.
    """
    _pick_observations(columns, env)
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
        info={key: to_rows(_info(columns, env, key))[:-1] for key in info_keys},
    )


def _info(columns: Columns, env: EnvSpec, key: str) -> np.ndarray:
    name = f"info/{key}" if f"info/{key}" in columns.fields else f"infos/{key}"
    shape = env.kept_shapes.get(key, column(columns, name).shape[1:])
    return read(columns, name, shape).astype(np.float32)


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
    if parts := sorted(name for name in columns.left_out if name.startswith("observations/")):
        raise UsageError(
            f"The dataset's {parts[0]!r} is no array of numbers, so a policy cannot read it. To learn "
            "without it, give the environment, and a --wrapper that removes it."
        )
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
