"""Tries an environment's goal functions on one step, before a run that relabels with them starts."""

import contextlib
from typing import Any

import numpy as np

from repertory.core import spaces
from repertory.core.errors import UsageError
from repertory.envs.batch import as_reward
from repertory.envs.goals import GoalFunctions
from repertory.job.job import Job
from repertory.launch.supervision import stalls
from repertory.runtime import cleanup, seeds
from repertory.runtime.console import Say


def check(job: Job, say: Say) -> None:
    """Refuses functions that fail, and tells the user if `compute_reward` disagrees with `step`."""
    assert job.env.make_env is not None
    job.task.require_goals()
    with (
        seeds.global_generators(job.run.seed),
        cleanup.new_processes_end_with_this_one(),
        stalls.giving_up_after(None if job.run.debug else job.run.stall_timeout),
        contextlib.ExitStack() as stack,
    ):
        try:
            env = stack.enter_context(job.env.make_env(job.run.seed))
            first, _ = env.reset(seed=job.run.seed)
            action = job.env.actions.neutral(first.get(spaces.MASK_KEY))
            observation, reward, _, _, info = env.step(action)
        except Exception:
            return  # The environment's own trial has reported this already.
        own: Any = observation["observation"] if spaces.is_folded(env.observation_space) else observation
        parts = spaces.goal_spaces(env.observation_space)
        achieved, desired = (np.array([own[key]], parts[key].dtype) for key in spaces.GOAL_KEYS[1:])
        functions = GoalFunctions(env)
        try:
            (computed,), _ = (
                each(achieved, desired, [info]) for each in (functions.reward, functions.terminated)
            )
        except Exception as error:
            raise UsageError(f"The environment's goal functions fail. {error}") from error
        if not np.isclose(as_reward(reward), computed):
            say(
                f"A step paid {as_reward(reward):.4g} where compute_reward gives {computed:.4g}. Relabelled "
                "steps keep such a difference, as if it held for any goal. If a wrapper changes the reward, "
                "give it a compute_reward that does the same."
            )
