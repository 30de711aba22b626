"""The interface of a batch of environments, and the batch that is a list of single environments."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import dm_env
import gymnasium
import numpy as np

from repertory.core.errors import one_line
from repertory.envs import episodes, goals, vector_envs
from repertory.envs.actions import Actions
from repertory.envs.adapters.dm_env import FromDmEnv
from repertory.envs.observations import Observations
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


FIRST, MID, LAST = (int(kind) for kind in dm_env.StepType)
PAUSED = 3  # Not a step at all: the environment is waiting for others in its batch. It is never stored.


def time_limit(env: gymnasium.Env) -> int | None:
    """The most steps that an episode can have, if a TimeLimit wrapper says so."""
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    if isinstance(env, vector_envs.OneOfBatch):
        member = env.member
        limits += filter(None, [time_limit(member) if member else env.declared_time_limit])
    return min(limits, default=None)


def shares(episodes: int, envs: int) -> list[int]:
    """How many episodes each environment runs. Taking the first ones to finish would favour short ones."""
    return [len(range(i, episodes, envs)) for i in range(envs)]


def as_reward(value: Any) -> float:
    """A reward as a float, from any number, or from any array or list that holds just one."""
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise ValueError(f"The reward is {value!r}, where one number is needed.") from None


class Row(NamedTuple):
    """Arrays for one time step of N environments. `fields` are the observation's arrays, as a flat list."""

    step_type: Any
    reward: Any
    discount: Any
    fields: Sequence[np.ndarray]


class Finished(NamedTuple):
    """An episode that has ended, with its environment's index and the numbers in its last `info`.

    Only a game of several agents has `returns`, which are by agent.
    """

    env: int
    episode_return: float
    length: int
    info: dict[str, float]
    returns: Mapping[str, float] = {}


class Envs(Protocol):
    """N environments, as an actor sees every kind of them.

    Attributes:
        steps: the number of real steps taken, not counting resets.
        episodes: the finished episodes. The caller empties it.
        resets_in_step: whether `step_into` resets the environments whose episodes have ended, while it steps
            the others. If not, the caller must call `reset_ended_into` first.
        observation_space: one environment's own.
        infos: None, or a queue for each environment that the caller has put there. Every real step then adds
            a copy of its `info`.
    """

    steps: int
    episodes: list[Finished]
    resets_in_step: bool
    observation_space: gymnasium.Space
    infos: list[collections.deque[dict[str, Any]]] | None

    def __len__(self) -> int: ...

    def member(self, i: int) -> Any:
        """The Gymnasium environment that steps environment `i`. It may be a whole vector environment."""

    def reset_into(self, row: Row) -> None:
        """Starts a new episode in every environment."""

    def step_into(self, row: Row, actions: np.ndarray) -> None:
        """Takes the agent's [N, ...] actions. At an episode's end, `row` gets its last observation."""

    def reset_ended_into(self, row: Row) -> None:
        """Starts a new episode wherever one has ended. The other environments' entries stay."""

    def close(self) -> None: ...


class EnvBatch:
    """`Envs` that are stepped one by one. The step after an episode's last one resets that environment.

    Args:
        make_env: makes one environment from a seed.
        seeds: one for each environment.
        joint_actions: whether the agent picks among all combinations of a Dict's or a Tuple's choices.
        allow_fewer: whether fewer environments will do, if a process cannot hold that many.
    """

    resets_in_step = True

    def __init__(
        self,
        make_env: Callable[[int], gymnasium.Env],
        seeds: Sequence[int],
        joint_actions: bool = False,
        allow_fewer: bool = False,
    ) -> None:
        with contextlib.ExitStack() as stack:
            self._envs = make_copies(make_env, seeds, stack, allow_fewer).envs
            self.observations = Observations(self._envs[0].observation_space)
            self.actions = Actions(self._envs[0].action_space, joint_actions)
            self._closing = stack.pop_all()
        self.time_limit = time_limit(self._envs[0])
        self.observation_space, self.steps = self.observations.own, 0
        self.infos: list[collections.deque[dict[str, Any]]] | None = None
        self.episodes: list[Finished] = []
        self._seeds: list[int | None] = list(seeds)
        self._over = [True] * len(self)
        self._returns = [0.0] * len(self)
        self._lengths = [0] * len(self)

    def __len__(self) -> int:
        return len(self._envs)

    def member(self, i: int) -> Any:
        return self._envs[i]

    def reset(self) -> dm_env.TimeStep:
        """Starts a new episode in every environment."""
        self.reset_into(row := self._new_row())
        return dm_env.TimeStep(*row[:3], self.observations.nest(row.fields))

    def step(
        self, actions: np.ndarray, only: Sequence[int] | None = None, cap: int | None = None
    ) -> dm_env.TimeStep:
        """Steps all environments, or just those in `only`. An episode is truncated at `cap` steps."""
        self.step_into(row := self._new_row(), actions, only, cap)
        return dm_env.TimeStep(*row[:3], self.observations.nest(row.fields))

    def reset_into(self, row: Row) -> None:
        """Does what `reset` does, but writes into the caller's arrays."""
        for i in range(len(self)):
            self._start(row, i)
            note_progress()

    def step_into(
        self, row: Row, actions: np.ndarray, only: Sequence[int] | None = None, cap: int | None = None
    ) -> None:
        """Does what `step` does, but writes into the caller's arrays. Other environments' entries stay."""
        (kind, reward, discount, fields), decoded = row, self.actions.for_each_env(actions)
        write, over, returns, lengths = self.observations.write, self._over, self._returns, self._lengths
        for i in range(len(over)) if only is None else only:
            if over[i]:
                self._start(row, i)
                continue
            observation, gained, terminated, truncated, info = self._envs[i].step(decoded[i])
            if self.infos:
                self.infos[i].append(goals.copy_of_info(info))
            write(fields, i, observation, terminated)
            if type(gained) is not float:
                gained = float(gained) if isinstance(gained, int | np.generic) else as_reward(gained)
            kind[i], reward[i], discount[i] = MID, gained, 1
            self.steps += 1
            returns[i] += gained
            lengths[i] += 1
            if terminated or truncated or lengths[i] == cap:
                kind[i], discount[i], over[i] = LAST, not terminated, True
                self.episodes.append(Finished(i, returns[i], lengths[i], episodes.numbers_in(info)))

    def reset_ended_into(self, row: Row) -> None:
        for i in np.flatnonzero(self._over).tolist():
            self._start(row, i)

    def close(self) -> None:
        self._closing.close()

    def _new_row(self) -> Row:
        blanks = (MID, np.int8), (0, np.float32), (1, np.float32)
        kind, reward, discount = (np.full(len(self), value, dtype) for value, dtype in blanks)
        return Row(kind, reward, discount, self.observations.empty(len(self)))

    def _start(self, row: Row, i: int) -> None:
        seed, self._seeds[i] = self._seeds[i], None
        observation, _ = self._envs[i].reset(seed=seed)
        self._over[i], self._returns[i], self._lengths[i] = False, 0.0, 0
        row.step_type[i], row.reward[i], row.discount[i] = FIRST, 0, 1
        self.observations.write(row.fields, i, observation)
