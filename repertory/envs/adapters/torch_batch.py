"""A simulator that steps a batch of torch tensors, as a Gymnasium vector environment.

That is mjlab, Isaac Lab, ManiSkill, or anything with rsl_rl's `VecEnv` interface. All of them reset a copy in
the step that ends its episode. Arrays cross by DLPack, and are copied, since these simulators reuse them.
"""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from repertory.core import spaces as nested
from repertory.core.chunk import Tree
from repertory.core.errors import UsageError
from repertory.envs.adapters import Adapter, is_a

_FINAL_KEYS = ("final_obs", "final_observation")  # Isaac Lab's, and ManiSkill's.


def _innermost(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _recognises(made: Any) -> bool:
    """Any Gymnasium vector environment but ManiSkill's keeps to its own interface, whatever it returns."""
    inner = _innermost(made) if "torch" in sys.modules else None
    if isinstance(made, VectorEnv) and not is_a(inner, "BaseEnv"):
        return False
    has_actions = hasattr(inner, "single_action_space") or hasattr(inner, "num_actions")
    return has_actions and all(hasattr(inner, name) for name in ("num_envs", "device", "step"))


def _with_groups(observations: Any, extras: Any) -> Any:
    """Before version 3, rsl_rl has the policy's observations alone, and the other groups in `extras`."""
    groups = extras.get("observations") if is_a(observations, "Tensor") else None
    return {**groups, "policy": observations} if groups else observations


def _to_numpy(value: Any) -> Any:
    """Takes tensors in any nesting of dicts, a TensorDict too."""
    if hasattr(value, "items"):
        return {key: _to_numpy(part) for key, part in value.items()}
    return np.from_dlpack(value.detach().cpu()).copy() if is_a(value, "Tensor") else value


def _space_of(stacked: Tree) -> spaces.Space:
    """The libraries' own spaces are of several kinds, and some are missing, so the arrays are asked."""
    if isinstance(stacked, Mapping):
        return spaces.Dict({key: _space_of(part) for key, part in stacked.items() if len(part)})
    if stacked.dtype == np.uint8:
        return spaces.Box(0, 255, stacked.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, stacked.shape[1:])


def _action_space(env: Any) -> spaces.Space:
    own = getattr(env, "single_action_space", None) or getattr(_innermost(env), "single_action_space", None)
    if isinstance(own, spaces.Space):
        return own
    if own is None:
        return spaces.Box(-np.inf, np.inf, (env.num_actions,))
    return spaces.Box(np.full(own.shape, own.low, np.float32), np.full(own.shape, own.high, np.float32))


class TorchBatch(VectorEnv):
    """Its autoreset mode is SAME_STEP.

    Where the simulator gives no final observation, the one before the last step stands in for it. So a time
    limit bootstraps from that one's value, as in rsl_rl.

    Attributes:
        members_may_differ: each may have its own terrain or object. So a run has one batch for its actor
            and one for its evaluator, which suits a simulator that fills a device.
    """

    members_may_differ = True

    def __init__(self, env: Any) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with it.
        if "get_privileged_observations" in dir(env):
            raise UsageError(
                "The simulator has the interface of rsl_rl 1, and needs that of rsl_rl 2 or later."
            )
        self.adapted, inner = env, _innermost(env)
        self.num_envs, self._device = int(inner.num_envs), inner.device
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._has_rsl_rl_interface = "get_observations" in dir(env)
        # ManiSkill's own environments never reset by themselves. Its vector wrapper may.
        self._resets_here = is_a(inner, "BaseEnv") and not getattr(env, "auto_reset", False)
        self._latest, _ = self.reset()
        self.single_observation_space, self.single_action_space = _space_of(self._latest), _action_space(env)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        limit = getattr(inner, "max_episode_length", None)
        self.max_episode_steps = None if limit is None else int(limit)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if not self._has_rsl_rl_interface:
            observations, _ = self.adapted.reset(seed=None if seed is None else seed % 2**31)
        else:  # That interface has no reset, though most of its environments do.
            getattr(self.adapted, "reset", bool)()
            observations = self.adapted.get_observations()
            observations = _with_groups(*observations) if isinstance(observations, tuple) else observations
        self._latest = _to_numpy(observations)
        return self._latest, {}

    def step(self, actions: Any) -> Any:
        torch = sys.modules["torch"]
        observations, rewards, *flags, extras = self.adapted.step(torch.from_dlpack(actions).to(self._device))
        if len(flags) == 1:  # rsl_rl's `done` includes the time limit.
            observations, done = _with_groups(observations, extras), _to_numpy(flags[0]) != 0
            truncated = done & (_to_numpy(extras.get("time_outs", False)) != 0)
            terminated = done & ~truncated
        else:
            terminated, truncated = (np.broadcast_to(_to_numpy(each) != 0, self.num_envs) for each in flags)
        before, self._latest, rewards = self._latest, _to_numpy(observations), _to_numpy(rewards)
        info = self._for_each_member(extras)
        if (ended := terminated | truncated).any():
            final = next((_to_numpy(extras[key]) for key in _FINAL_KEYS if key in extras), before)
            last = self._for_each_member(extras.get("final_info", extras))
            if self._resets_here:
                which = torch.from_dlpack(np.flatnonzero(ended)).to(self._device)
                final = self._latest
                self._latest = _to_numpy(self.adapted.reset(options={"env_idx": which})[0])
            info |= {"final_obs": self._completed(final, before), "final_info": last}
        return self._latest, rewards, terminated, truncated, info

    def render(self) -> Any:
        frames = _to_numpy(self.adapted.render())
        return [frames] if np.ndim(frames) == 3 else frames

    def close_extras(self, **kwargs: Any) -> None:
        getattr(self.adapted, "close", bool)()

    def _for_each_member(self, extras: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors that have a row for each copy. The means in `log` are given to all of them."""
        means = {key: _to_numpy(value) for key, value in extras.get("log", {}).items()}
        info = {key: np.full(self.num_envs, float(mean)) for key, mean in means.items() if np.ndim(mean) == 0}
        for key, value in extras.items():
            if is_a(value, "Tensor") and value.shape[:1] == (self.num_envs,) and key not in _FINAL_KEYS:
                info[key] = _to_numpy(value)
        return {key: value for key, value in info.items() if not key.startswith("_")}

    def _completed(self, final: Tree, before: Tree) -> Tree:
        """A simulator may keep final observations for only some of its groups."""
        if isinstance(final, Mapping) != isinstance(before, Mapping):
            raise UsageError("The simulator's final observations are not laid out as its observations are.")
        space = self.single_observation_space
        whole = {**before, **final} if isinstance(final, Mapping) else final
        return nested.nest(space, [nested.pick(whole, path) for path, _ in nested.leaves(space)])


ADAPTER = Adapter(recognises=_recognises, adapt=TorchBatch)
