"""What an agent's factory is told about the environment."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Tree
from repertory.core.errors import SpaceError, UsageError
from repertory.core.spaces import GOAL_KEYS, MixedActions, choice_sizes, describe, goal_spaces, map_space


class NoGoals(UsageError):
    """An agent needs goals, and the environment lacks a part of their contract."""


__all__ = ["TEACHER_ACTION", "MixedActions", "Task"]

TEACHER_ACTION = "teacher_action"
"""With `--teacher`, the key in `batch.info` of the teacher's greedy action, shaped like `batch.action`."""

_MOST_COMBINATIONS = 10_000


@dataclasses.dataclass(kw_only=True)
class Task:
    """The environment's spaces as agents see them.

    `require_actions` and `require_state` may change the spaces, so call them before you read those. The
    observations include any critic keys, which `networks.features` leaves out.

    Attributes:
        observation_space: a Gymnasium space. Floats are float32, and discrete values count from 0.
        action_space: Discrete, MultiDiscrete, MultiBinary, or a flat Box whose bounded dimensions
            run from -1 to 1. The parts of a Dict or a Tuple are joined into one of those, or into
            MixedActions if they are of both kinds.
        time_limit: the most steps that an episode can have, or None if the environment does not say.
        has_dataset: whether the run was given a dataset, for an agent that can learn with or without one.
        action_scale: the scale at which a Gaussian policy should start to explore, for each continuous
            dimension. It is empty unless the environment's bounds are taken for placeholders.
        action_masks: whether a mask in the observation is to be honoured.
        combined_choices: if each Discrete action stands for a combination of several choices, their sizes.
        goal_functions: which of `compute_reward` and `compute_terminated` the environment has.
        with_state: gives the observation space that `require_state` would change to, if it would.
        can_combine: whether `require_actions` may turn the parts of the actions into one Discrete.
        requests: which of those two changes the factory has asked for.
        info_keys: the keys that it has given to `require_info`.
    """

    observation_space: Any
    action_space: Any
    time_limit: int | None = None
    has_dataset: bool = False
    action_scale: tuple[float, ...] = ()
    action_masks: bool = True
    combined_choices: tuple[int, ...] = ()
    goal_functions: tuple[str, ...] = ()
    with_state: Callable[[], Any] | None = dataclasses.field(default=None, repr=False)
    can_combine: bool = dataclasses.field(default=False, repr=False)
    requests: set[str] = dataclasses.field(default_factory=set, repr=False)
    info_keys: set[str] = dataclasses.field(default_factory=set, repr=False)

    @property
    def offers_state(self) -> bool:
        """Whether `require_state` would add a game's state to the observations."""
        return self.with_state is not None

    @property
    def observation(self) -> Tree:
        """A batch of one zero-filled observation, to initialise networks with."""
        return map_space(lambda leaf: np.zeros((1, *leaf.shape), leaf.dtype), self.observation_space)

    @property
    def action(self) -> np.ndarray:
        """A batch of one zero-filled action, to initialise networks with."""
        return np.zeros((1, *self.action_space.shape), self.action_space.dtype)

    def require_actions(self, *kinds: type[spaces.Space], bounded: bool = False) -> None:
        """Raises SpaceError unless the actions are of one of `kinds`. `bounded` requires a finite Box.

        For an agent that needs Discrete actions, the choices of a Dict or a Tuple become one Discrete of all
        their combinations.
        """
        space, needs = self.action_space, f"it needs {' or '.join(kind.__name__ for kind in kinds)} actions"
        if isinstance(space, kinds):
            if bounded and isinstance(space, spaces.Box) and not space.is_bounded():
                raise SpaceError("it needs a Box with finite bounds, not an unbounded one")
        elif not (self.can_combine and issubclass(spaces.Discrete, kinds)):
            raise SpaceError(needs)
        elif (count := math.prod(choice_sizes(space))) > _MOST_COMBINATIONS:
            raise SpaceError(
                f"{needs}, and the parts have {count:,} combinations, "
                f"where the limit is {_MOST_COMBINATIONS:,}"
            )
        else:
            self.action_space, self.combined_choices = (
                spaces.Discrete(count, dtype=np.int32),
                choice_sizes(space),
            )
            self.can_combine = False
            self.requests.add("combinations")

    def require_state(self) -> None:
        """Adds a game's state to the observations, for a critic.

        It is the game's `state()`, or else all agents' observations. `networks.split_state` takes it out of
        an observation, and saved policies do without it. With only one agent, this does nothing.
        """
        if self.with_state:
            self.observation_space, self.with_state = self.with_state(), None
            self.requests.add("state")

    def require_info(self, *keys: str) -> None:
        """Has these numbers or arrays of each step's `info` reach the loss, as `batch.info[key]`.

        It does what `--keep-info` does. The key `TEACHER_ACTION` asks for the actions of `--teacher`.
        """
        self.info_keys.update(keys)

    def require_goals(self) -> None:
        """Raises UsageError, with what is missing, unless the environment has Gymnasium-Robotics' goals."""
        parts = goal_spaces(self.observation_space)
        missing = [f"the key {key!r}" for key in GOAL_KEYS if key not in parts]
        missing += ["compute_reward"] * ("compute_reward" not in self.goal_functions)
        if missing:
            raise NoGoals(
                f"Hindsight needs a Dict observation with the keys {', '.join(GOAL_KEYS)}, and the method "
                "compute_reward(achieved_goal, desired_goal, info). "
                f"The environment lacks {', '.join(missing)}."
            )
        achieved, desired = parts["achieved_goal"], parts["desired_goal"]
        if achieved.shape is None or achieved.shape != desired.shape:
            raise UsageError(
                "Hindsight puts achieved goals in the place of desired ones, so both must be arrays of one "
                f"shape. Their spaces are {describe(achieved)} and {describe(desired)}."
            )
