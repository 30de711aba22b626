"""Makes several copies of an environment in one process, where the environment allows that."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium

from repertory.core.errors import one_line
from repertory.envs.adapters.dm_env import FromDmEnv
from repertory.envs.vector_envs import OneOfBatch
from repertory.runtime.nodes import Activity, doing, note_progress


class Copies(NamedTuple):
    """The copies that were made, and why there are fewer than were asked for, if there are."""

    envs: list[gymnasium.Env]
    shortfall: str | None = None


def _innermost(env: gymnasium.Env) -> Any:
    inner = env.unwrapped
    if isinstance(inner, OneOfBatch):
        return inner.member.unwrapped if inner.member else inner.batch.unwrapped
    return inner.adapted if isinstance(inner, FromDmEnv) else inner


def make_copies(
    make_env: Callable[[int], gymnasium.Env],
    seeds: Sequence[int],
    stack: contextlib.ExitStack,
    allow_fewer: bool,
    beside: Sequence[gymnasium.Env] = (),
) -> Copies:
    """One copy for each seed, each of which `stack` will close, after those that already exist `beside` them.

    Some simulators allow one instance in a process, and some factories always return the same object. With
    `allow_fewer`, that gives fewer copies. Without it, that is an error, so copies never step each other.
    """
    envs = {id(_innermost(env)): env for env in beside}
    for seed in seeds:
        try:
            with doing(Activity.LOADING):
                env = make_env(seed)
        except (Exception, SystemExit) as error:
            if not (allow_fewer and envs):
                raise
            return Copies(list(envs.values()), f"a second copy fails with {one_line(error).rstrip('.')}")
        note_progress()
        if id(_innermost(env)) in envs:
            shortfall = "its factory returns the same object each time"
            if not allow_fewer:
                raise ValueError(f"The environment's copies would step each other: {shortfall}.")
            return Copies(list(envs.values()), shortfall)
        envs[id(_innermost(env))] = stack.enter_context(contextlib.closing(env))
    return Copies(list(envs.values()))
