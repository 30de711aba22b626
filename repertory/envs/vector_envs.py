"""Gymnasium's vector environments: what they declare, how to read their results, and one as a single env."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from repertory.core import spaces
from repertory.core.errors import UsageError
from repertory.envs import masks

# The modules whose vector environments are always copies of one task.
_OF_ONE_TASK = ("gymnasium.envs.", "ale_py.", "envpool", "repertory.")


def unwrapped(env: Any) -> Any:
    """Gymnasium's `unwrapped`, unless that is another library's object. Then it is the innermost layer."""
    if isinstance(env.unwrapped, gymnasium.Env | VectorEnv):
        return env.unwrapped
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        env = env.env
    return env


def autoreset_mode(batch: VectorEnv) -> AutoresetMode:
    """Raises UsageError unless the batch declares a mode, since a wrong guess would lose steps silently."""
    # All of ale-py's instances share one metadata dict, so there only the attribute is right.
    is_ale = type(unwrapped(batch)).__module__.startswith("ale_py.")
    declared = unwrapped(batch).autoreset_mode if is_ale else batch.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(declared)
    except ValueError:
        raise UsageError(
            f'The vector environment\'s autoreset mode is {declared!r}. Set metadata["autoreset_mode"] to '
            "the gymnasium.vector.AutoresetMode that it follows: NEXT_STEP, SAME_STEP or DISABLED."
        ) from None


def check(batch: VectorEnv, count: int) -> None:
    """Refuses a batch of another size than the one asked for, or with no known autoreset mode."""
    if (found := getattr(batch, "num_envs", None)) != count:
        raise UsageError(
            f"The environment's factory was called with num_envs={count}, and its vector environment has "
            f"num_envs={found}. It must make as many as it is asked for: each actor's share, and 1 for "
            "checks and for evaluation."
        )
    autoreset_mode(batch)


def has_equal_members(batch: VectorEnv) -> bool:
    """Whether the members are known to be one task. In a user's own batch, each may be another."""
    if getattr(inner := unwrapped(batch), "members_may_differ", False):
        return False
    is_from_one_id = getattr(inner.spec, "kwargs", {}).get("vectorization_mode") in ("sync", "async")
    modules = [kind.__module__ for kind in type(inner).__mro__]
    return is_from_one_id or any(each.startswith(_OF_ONE_TASK) for each in modules)


class _CopyLastObservation(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


def protect_last_observations(batch: VectorEnv) -> None:
    """In SAME_STEP mode Gymnasium resets a member, which may reuse its array, before copying `final_obs`."""
    inner = unwrapped(batch)
    if isinstance(inner, SyncVectorEnv) and autoreset_mode(batch) == AutoresetMode.SAME_STEP:
        inner.envs = [_CopyLastObservation(env) for env in inner.envs]


def observation_of(space: gymnasium.Space, stacked: Any, i: int) -> Any:
    """One environment's part of a batch's observations. `space` is that of one environment."""
    return spaces.nest(space, [spaces.pick(stacked, path)[i] for path, _ in spaces.leaves(space)])


def info_of(info: Mapping[str, Any], i: int) -> dict[str, Any]:
    """One environment's part of a batch's `info`, in which `_key` says which environments have `key`."""
    own: dict[str, Any] = {}
    for key, value in info.items():
        flags = info.get(f"_{key}")
        if not str(key).startswith("_") and (flags is None or flags[i]):
            if isinstance(value, Mapping):
                own[key] = info_of(value, i)
            elif np.ndim(value) if hasattr(value, "ndim") else isinstance(value, list | tuple):
                own[key] = value[i] if i < len(value) else None
    return own


def final_observation(space: gymnasium.Space, info: Mapping[str, Any], i: int) -> Any:
    """The last observation of an episode that has just ended, in a batch that has already reset it."""
    if "final_obs" not in info:
        raise UsageError(
            "The vector environment's autoreset mode is SAME_STEP, and an episode has ended with no "
            'info["final_obs"]. Give the last observations there, or declare the mode that it follows.'
        )
    final = info["final_obs"]
    is_one_for_each = isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)
    return final[i] if is_one_for_each else observation_of(space, final, i)


def check_not_reset(mode: AutoresetMode, info: Mapping[str, Any]) -> None:
    """At an episode's end, refuses a batch that has reset in the same step though it declares otherwise."""
    if mode != AutoresetMode.SAME_STEP and "final_obs" in info:
        raise UsageError(
            f'The vector environment\'s autoreset mode is {mode.name}, and it gives info["final_obs"], '
            "which belongs to SAME_STEP. Declare the mode that it follows."
        )


class MaskFinder:
    """Finds a batch's action masks: in `info`, from its `action_masks()`, or from that of each member."""

    def __init__(self, batch: VectorEnv) -> None:
        self._batch, layer = batch, batch
        while isinstance(layer, VectorWrapper) and not hasattr(layer, masks.PLURAL):
            layer = layer.env
        self._owner = layer if hasattr(layer, masks.PLURAL) else None
        can_ask = self._owner is None and isinstance(layer, SyncVectorEnv | AsyncVectorEnv)
        members: Any = layer
        self._members = members if can_ask and all(members.call("has_wrapper_attr", masks.PLURAL)) else None

    def __call__(self, info: Mapping[str, Any], skipped: Any = False) -> Any:
        """One mask for each environment, with None for any that has none, or just None if all have none.

        A game that is over may be unable to say what is allowed, so `skipped` members are not asked.
        An AsyncVectorEnv can only ask all of them.
        """
        for key in (spaces.MASK_KEY, masks.PLURAL):
            if key in info:
                own = {name: info[name] for name in (key, f"_{key}") if name in info}
                if isinstance(info[key], np.ndarray) and np.all(own.get(f"_{key}", True)):
                    return info[key]
                return [info_of(own, i).get(key) for i in range(self._batch.num_envs)]
        if self._owner is not None:
            found = getattr(self._owner, masks.PLURAL)
            return found() if callable(found) else found
        if isinstance(self._members, SyncVectorEnv):
            pairs = zip(self._members.envs, np.broadcast_to(skipped, self._batch.num_envs), strict=True)
            return [None if is_skipped else masks.find(env, None) for env, is_skipped in pairs]
        return self._members.call(masks.PLURAL) if self._members else None


class OneOfBatch(gymnasium.Env):
    """A vector environment of size one, as a plain environment, for the trial and for evaluations."""

    def __init__(self, batch: VectorEnv) -> None:
        self.batch, self._mode, self._find_masks = batch, autoreset_mode(batch), MaskFinder(batch)
        self.observation_space, self.action_space = batch.single_observation_space, batch.single_action_space
        self.metadata, self.render_mode = dict(batch.metadata), batch.render_mode
        inner = unwrapped(batch)
        spec = inner.get_attr("spec")[0] if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else inner.spec
        self.spec = spec if isinstance(spec, Registration) else None

    @property
    def member(self) -> gymnasium.Env | None:
        """The single environment inside, if the batch is a list of them in this process."""
        inner = unwrapped(self.batch)
        first = inner.envs[0] if isinstance(inner, SyncVectorEnv) else None
        return first.env if isinstance(first, _CopyLastObservation) else first

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, info = self.batch.reset(seed=seed)
        return observation_of(self.observation_space, observations, 0), self._info(info)

    def step(self, action: Any) -> Any:
        stacked = [
            np.asarray(spaces.pick(action, path))[None] for path, _ in spaces.leaves(self.action_space)
        ]
        observations, rewards, terminated, truncated, info = self.batch.step(
            spaces.nest(self.action_space, stacked)
        )
        ending = rewards[0], bool(terminated[0]), bool(truncated[0])
        if any(ending[1:]):
            check_not_reset(self._mode, info)
            if self._mode == AutoresetMode.SAME_STEP:
                final = final_observation(self.observation_space, info, 0)
                return final, *ending, info_of(info, 0).get("final_info") or {}
        return observation_of(self.observation_space, observations, 0), *ending, self._info(info, ending[1])

    def render(self) -> Any:
        frames = self.batch.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.batch.close()

    def _info(self, info: Mapping[str, Any], terminated: bool = False) -> dict[str, Any]:
        found = None if terminated else self._find_masks(info)
        return info_of(info, 0) | ({} if found is None or found[0] is None else {spaces.MASK_KEY: found[0]})


def plain_member(env: gymnasium.Env) -> gymnasium.Env:
    """The single environment whose observations a OneOfBatch passes on unchanged, or else `env` itself."""
    is_plain = isinstance(env, OneOfBatch) and env.batch is unwrapped(env.batch)
    return (env.member if is_plain else None) or env  # type: ignore[attr-defined]


def jax_env_behind(env: Any) -> Any:
    """The JaxEnv that a batch of one steps, or None for any other environment."""
    return getattr(unwrapped(env.batch), "jax_env", None) if isinstance(env, OneOfBatch) else None
