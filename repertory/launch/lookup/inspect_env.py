"""What can be learned about an environment from one copy of it, before a run starts."""

import contextlib
import dataclasses

import gymnasium
from gymnasium import spaces

from repertory.core.envs import frame_stack as frames
from repertory.core.envs import masks
from repertory.core.envs.batch import EnvMaker, time_limit
from repertory.core.envs.spaces import Actions, Observations
from repertory.core.task import Task
from repertory.launch.lookup import agent_names as lookup


@dataclasses.dataclass(frozen=True)
class Survey:
    """How to make the environment in any process, and its own spaces, with any mask folded in."""

    make_env: EnvMaker | None
    observation_space: spaces.Space
    action_space: spaces.Space
    time_limit: int | None = None
    stacked: bool = False
    masked: bool = False

    def task(self, has_dataset: bool = False) -> Task:
        return Task(
            observation_space=Observations(self.observation_space).seen,
            action_space=Actions(self.action_space).seen,
            time_limit=self.time_limit,
            has_dataset=has_dataset,
        )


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
        both = env.observation_space, env.action_space
        return Survey(make_env, *both, time_limit(env), frames.is_stacked(env), make_env.masked)
