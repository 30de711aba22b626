"""What one copy of an environment shows about it, before a run starts."""

import contextlib
import dataclasses
from typing import Any

import gymnasium
from gymnasium import spaces

from repertory.core.envs import frame_stack, masks, space_json
from repertory.core.envs.batch import time_limit
from repertory.core.envs.factory import EnvMaker
from repertory.core.envs.spaces import Actions, Observations
from repertory.core.task import Task
from repertory.launch.lookup import env_names


@dataclasses.dataclass(frozen=True)
class EnvInfo:
    """All that a run needs to know about its environment.

    Attributes:
        make_env: makes a copy in any process. It is None for a run that has only a dataset.
        observation_space: the environment's own, with its action mask added if it has one.
        action_space: the environment's own.
        time_limit: the most steps in an episode, if the environment says.
        stacked: whether observations are stacked frames, which replay then stores once each.
        masked: whether the environment gives action masks in its `info`.
    """

    make_env: EnvMaker | None
    observation_space: spaces.Space
    action_space: spaces.Space
    time_limit: int | None = None
    stacked: bool = False
    masked: bool = False

    def task(self, has_dataset: bool = False) -> Task:
        """The environment as an agent's factory sees it."""
        return Task(
            observation_space=Observations(self.observation_space).seen,
            action_space=Actions(self.action_space).seen,
            time_limit=self.time_limit,
            has_dataset=has_dataset,
        )

    def describe_spaces(self) -> dict[str, Any]:
        """The spaces as plain data, as policies and checkpoints record them."""
        return space_json.describe_spaces(self.observation_space, self.action_space, self.masked)


def _gives_masks(env: gymnasium.Env, seed: int) -> bool:
    has_mask_in_observation = masks.is_masked(env.observation_space, env.action_space)
    if has_mask_in_observation or not isinstance(env.action_space, spaces.Discrete):
        return False
    try:
        return masks.KEY in env.reset(seed=seed)[1]
    except Exception:  # An actor will get the same error, and report it with its traceback.
        return False


def inspect(make_env: EnvMaker, seed: int) -> EnvInfo:
    """Makes one copy of the environment, looks at it, and closes it."""
    with contextlib.closing(make_env(seed)) as env:
        spec = env.unwrapped.spec
        if spec is not None and callable(make_env.source) and spec.id in gymnasium.registry:
            make_env = dataclasses.replace(make_env, registered=env_names.registered_spec(spec.id))
        if _gives_masks(env, seed):
            make_env, env = dataclasses.replace(make_env, masked=True), masks.MaskInObservation(env)
        both = env.observation_space, env.action_space
        return EnvInfo(make_env, *both, time_limit(env), frame_stack.is_stacked(env), make_env.masked)
