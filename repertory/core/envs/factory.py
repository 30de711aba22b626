"""Making an environment in any process, from a Gymnasium spec or from a user's factory."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import dm_env
import gymnasium
from gymnasium.envs.registration import EnvSpec

from repertory.core.envs.dm_env_adapter import FromDmEnv
from repertory.core.envs.masks import MaskInObservation
from repertory.core.errors import UsageError

OLD_GYM_CURE = (
    "Gymnasium needs `reset(*, seed=None, options=None)` to return `(observation, info)`, and `step` to "
    "return `(observation, reward, terminated, truncated, info)`. Change the environment, or wrap it in "
    "`shimmy.GymV21CompatibilityV0(env=env)`, or `GymV26CompatibilityV0` for Gym 0.26."
)


def takes_seed(factory: Callable[..., Any]) -> bool:
    """Whether a factory has an argument named `seed`."""
    try:
        return "seed" in inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return False


def _atari(spec: EnvSpec, kwargs: Mapping[str, Any]) -> gymnasium.Env:
    """Standard Atari preprocessing: frame skip 4, 84x84 greyscale, 4 stacked frames, 30 minutes at most."""
    env = gymnasium.make(spec, **{"disable_env_checker": True, **kwargs, "frameskip": 1})
    env = gymnasium.wrappers.AtariPreprocessing(env, frame_skip=kwargs.get("frameskip", 4))
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.TimeLimit(env, 27_000), 4)


@dataclasses.dataclass(frozen=True)
class EnvMaker:
    """Makes a copy of an environment from a seed, in any process.

    Attributes:
        source: a Gymnasium spec, or a user's factory.
        kwargs: arguments for the environment.
        registered: a spec that the factory looks up by id, which another process may not have registered.
        masked: whether to move the environment's action masks into its observations.
    """

    source: EnvSpec | Callable[..., Any]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    registered: EnvSpec | None = None
    masked: bool = False

    def __call__(self, seed: int) -> gymnasium.Env:
        return MaskInObservation(self._make(seed)) if self.masked else self._make(seed)

    def _make(self, seed: int) -> gymnasium.Env:
        if isinstance(self.source, EnvSpec):
            if self.source.namespace == "ALE" and self.kwargs.get("obs_type") != "ram":
                return _atari(self.source, self.kwargs)
            return gymnasium.make(self.source, **{"disable_env_checker": True, **self.kwargs})
        if self.registered is not None:
            gymnasium.registry.setdefault(self.registered.id, self.registered)
        # dm_env has no seeded reset, so its seed can only go to the factory.
        env = self.source(**{**({"seed": seed} if takes_seed(self.source) else {}), **self.kwargs})
        if isinstance(env, gymnasium.Env):
            return env
        if isinstance(env, dm_env.Environment) or hasattr(env, "observation_spec"):
            return FromDmEnv(env)
        is_old_gym = any(kind.__module__.partition(".")[0] == "gym" for kind in type(env).__mro__)
        raise UsageError(
            f"The environment's factory returned {type(env).__name__}, where one Gymnasium or dm_env "
            "environment is needed." + f" That one is for the old Gym. {OLD_GYM_CURE}" * is_old_gym
        )
