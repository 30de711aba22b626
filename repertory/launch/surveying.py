"""What can be learned about an environment from one copy of it, before a run starts."""

import contextlib
import dataclasses

import gymnasium
from gymnasium import spaces

from repertory.core import frames, masks
from repertory.core.environments import EnvMaker, time_limit
from repertory.core.spaces import Actions, Observations
from repertory.core.task import Task
from repertory.launch import lookup


def task_of(observation_space: spaces.Space, action_space: spaces.Space, limit: int | None = None) -> Task:
    observations, actions = Observations(observation_space), Actions(action_space)
    return Task(observation_space=observations.seen, action_space=actions.seen, time_limit=limit)


@dataclasses.dataclass(frozen=True)
class Survey:
    """How to make the environment in any process, and its own spaces, with any mask folded in."""

    make_env: EnvMaker
    observation_space: spaces.Space
    action_space: spaces.Space
    time_limit: int | None
    stacked: bool

    def task(self) -> Task:
        return task_of(self.observation_space, self.action_space, self.time_limit)


def _gives_masks(env: gymnasium.Env, seed: int) -> bool:
    if not isinstance(env.action_space, spaces.Discrete) or masks.is_masked(
        env.observation_space, env.action_space
    ):
        return False
    try:
        return masks.KEY in env.reset(seed=seed)[1]
    except Exception:  # An actor will meet it too, and report it with its traceback.
        return False


def survey(make_env: EnvMaker, seed: int) -> Survey:
    with contextlib.closing(make_env(seed)) as env:
        spec = env.unwrapped.spec
        if spec is not None and callable(make_env.source) and spec.id in gymnasium.registry:
            make_env = dataclasses.replace(make_env, registered=lookup.registered(spec.id))
        if _gives_masks(env, seed):
            make_env, env = dataclasses.replace(make_env, masked=True), masks.MaskInObservation(env)
        return Survey(
            make_env, env.observation_space, env.action_space, time_limit(env), frames.is_stacked(env)
        )
