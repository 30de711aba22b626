"""The trial: plays one copy of an environment briefly before a run starts, and checks what comes back."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.errors import UsageError, one_line
from repertory.core.spaces import GOAL_KEYS, MASK_KEY, choice_sizes, is_masked
from repertory.envs import evaluation, goals, kept_info, masks
from repertory.envs.actions import Actions
from repertory.envs.adapters.pettingzoo import Game, Turn
from repertory.envs.episodes import ALONE, as_reward
from repertory.envs.games import Games
from repertory.envs.maker import OLD_GYM_CURE
from repertory.envs.observations import BadObservation, Observations
from repertory.envs.roster import INDEX_KEY, GameSettings, Roster
from repertory.envs.spec import EnvSpec

_GAME_EPISODES, _GAME_STEPS = 2, 30
_GOAL_STEPS = 300  # How long to look for a step whose reward depends on the goal.
# What a call raises, in Gymnasium's wrappers too, when the environment inside has Gym's old signatures.
_OLD_SIGNATURE = re.compile(
    r"reset\(\) got an unexpected keyword argument '(seed|options)'|expected 5, got 4"
)


def _has_old_api(what: str) -> UsageError:
    return UsageError(f"The environment seems to have Gym's old API: {what}. {OLD_GYM_CURE}")


def _count(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, tuple | list) else f"one {type(result).__name__}"


def _check_spaces(game: Game) -> None:
    for agent, (observations, actions) in game.spaces.items():
        try:
            nested.check_supported(observations, "observation")
            nested.check_supported(actions, "action")
        except UsageError as error:
            raise UsageError(f"For the agent {agent!r}: {error}") from error
        if isinstance(observations, spaces.Dict) and INDEX_KEY in observations.spaces:
            raise UsageError(
                f"The observations of {agent!r} have the key {INDEX_KEY!r}, which Repertory adds. Rename it."
            )


def _state_space(game: Game) -> spaces.Space | None:
    """Call it after a reset. An environment with a `state()` may have no `state_space`."""
    try:
        state = game.env.state()
    except (NotImplementedError, AttributeError):
        return None
    if isinstance(declared := getattr(game.env, "state_space", None), spaces.Space):
        return declared
    array = np.asarray(state)
    return spaces.Box(-np.inf, np.inf, array.shape) if array.dtype.kind in "biuf" and array.ndim else None


class Trial:
    """One reset and one step, or two short random episodes of a game. Its findings survive an interruption.

    Attributes:
        maskable: the agents that make discrete choices, and have no mask in their observations.
        giving_masks: those of them that the environment has given a mask, in `info` or by a method.
        observations: for the reset and the step, each field of the observation as the environment gave it.
        info_shapes: the shape of each number or array that an `info` has had, by its key.
        state_space: that of a game's `state()`, if it has one.
        failure: why the trial is incomplete, or None once it is complete.
    """

    def __init__(self, env: Any, checks_masks: bool) -> None:
        self._env, self._checks_masks = env, checks_masks
        if isinstance(env, Game):
            _check_spaces(env)
            own_spaces = env.spaces
        else:
            self._space, self._actions = Observations(env.observation_space), Actions(env.action_space)
            self._has_own_mask = is_masked(env.observation_space, self._actions.choices)
            own_spaces = {ALONE: (env.observation_space, env.action_space)}
        self.maskable = [
            agent
            for agent, (observations, actions) in own_spaces.items()
            if choice_sizes(actions) and not is_masked(observations, choice_sizes(actions))
        ]
        self.giving_masks: set[str] = set()
        self.observations: list[dict[nested.Path, np.ndarray]] = []
        self.info_shapes: dict[str, tuple[int, ...]] = {}
        self.state_space: spaces.Space | None = None
        self.failure: str | None = "it did not answer in time"
        self._stepped: tuple[Any, Any, Any] | None = None

    def run(self, seed: int) -> None:
        """Raises UsageError if the environment breaks its library's contract. It leaves the environment open.

        An exception of its own is only noted. It may be a rare one, or the simulator may be on another host.
        """
        try:
            self._play_game(seed) if isinstance(self._env, Game) else self._step(self._reset(seed))
            self.failure = None
        except UsageError:
            raise
        except BadObservation as error:
            raise UsageError(f"The environment's {error} Correct the observation or the space.") from error
        except masks.BadMask as error:
            raise UsageError(f"{error} To train with no mask, add --action-masks false.") from error
        except Exception as error:
            if _OLD_SIGNATURE.search(str(error)) and not isinstance(self._env, Game):
                raise _has_old_api(str(error)) from error
            self.failure = one_line(error).rstrip(".")

    def try_goals(self) -> goals.Goals:
        """Finds the environment's goal functions, and tries them on the trial's step."""
        parts = nested.goal_spaces(self._env.observation_space)
        # After a failed step, an AsyncVectorEnv's worker is gone, and cannot be asked for anything.
        if self.failure and "desired_goal" not in parts:
            return goals.Goals()
        found = goals.Goals(tuple(goals.find_functions(self._env)))
        try:
            step, reward = self._goal_step(), self._stepped[1]  # type: ignore[index]
        except (LookupError, TypeError, ValueError):
            return found  # There was no step, or it had no goals.
        try:
            functions = goals.GoalFunctions(self._env)
            (computed,), _ = functions.reward(*step), functions.terminated(*step)
        except Exception as error:
            return found._replace(fault=f"The environment's goal functions fail. {error}")
        if self._ignores_goals(functions):
            return found._replace(
                fault=f"In {_GOAL_STEPS} steps, compute_reward(achieved_goal, desired_goal, info) gave the "
                "same for every desired_goal, so a relabelled goal would change no reward. It must compare "
                "the two goals that it is given, and not read the true one from `info` or the environment."
            )
        if np.isclose(paid := as_reward(reward), computed):
            return found
        return found._replace(
            warning=f"A step paid {paid:.4g} where compute_reward gives {computed:.4g}. Relabelled steps "
            "keep such a difference, as if it held for any goal. If a wrapper changes the reward, give it a "
            "compute_reward that does the same."
        )

    def _goal_step(self) -> Any:
        """The latest step as `GoalFunctions` takes it: its achieved goal, its desired goal and its `info`."""
        (observation, _, info), space = self._stepped, self._env.observation_space  # type: ignore[misc]
        path, parts = ("observation",) * nested.is_folded(space), nested.goal_spaces(space)
        own = (np.array([nested.pick(observation, (*path, key))], parts[key].dtype) for key in GOAL_KEYS[1:])
        return *own, [info]

    def _ignores_goals(self, functions: goals.GoalFunctions) -> bool:
        """It steps on while no goal makes a difference, since only an episode's last step may be paid."""
        space = copy.deepcopy(nested.goal_spaces(self._env.observation_space)["desired_goal"])
        space.seed(0)
        try:
            for _ in range(_GOAL_STEPS):
                achieved, desired, infos = self._goal_step()
                tried = achieved.astype(desired.dtype), desired, np.array([space.sample()], desired.dtype)
                if len({functions.reward(achieved, goal, infos).item() for goal in tried}) > 1:
                    return False
                self._step(self._reset(None) if self._has_ended else self._mask)
        except Exception:
            return False  # That shows nothing either way.
        return True

    def _play_game(self, seed: int) -> None:
        """It honours any mask, since a game may not survive an illegal move."""
        game = self._env
        game.check_api(seed, _GAME_STEPS)
        roster = Roster.of(game.spaces, self.maskable * self._checks_masks, GameSettings())
        game.watchers = [self._watch_game]
        games = Games(EnvSpec.of_game(None, roster), [seed], make=lambda seed: game)
        evaluation.play(games, evaluation.RandomPlay(seed), _GAME_EPISODES, evaluation.Cap(_GAME_STEPS, True))

    def _watch_game(self, actions: Any, turns: list[Turn]) -> None:
        with_masks = {turn.agent for turn in turns if masks.in_info(turn.info) is not None}
        self.giving_masks |= with_masks.intersection(self.maskable)
        for turn in turns:
            self.info_shapes |= kept_info.shapes_in(turn.info)
        self._env.check_spaces()
        if actions is None:
            self.state_space = _state_space(self._env)

    def _reset(self, seed: int | None) -> np.ndarray | None:
        result = self._env.reset(seed=seed)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise _has_old_api(f"`reset` returned {_count(result)}")
        try:
            self.info_shapes = kept_info.shapes_in(result[1]) | self.info_shapes
            return self._look(*result)
        except BadObservation:
            if isinstance(result[1], Mapping | None):
                raise
            raise _has_old_api("`reset` returned no dict as its second value") from None

    def _step(self, mask: np.ndarray | None) -> None:
        result = self._env.step(self._actions.neutral(mask))
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise _has_old_api(f"`step` returned {_count(result)}")
        observation, reward, terminated, truncated, info = result
        try:
            as_reward(reward)
        except ValueError as error:
            raise UsageError(f"{error} Combine several with gymnasium.wrappers.TransformReward.") from error
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if isinstance(flag, Mapping) or np.size(flag) != 1:
                raise UsageError(f"The environment's `{name}` is {flag!r}, where one bool is needed.")
        self.info_shapes |= kept_info.shapes_in(info)
        self._stepped, self._has_ended = (observation, reward, info), terminated or truncated
        self._mask = None if terminated else self._look(observation, info)

    def _look(self, observation: Any, info: Any) -> np.ndarray | None:
        """Checks an observation and its mask, and returns the mask if there is one."""
        self._space.convert(observation)
        fields = {
            path: np.array(nested.pick(observation, path), float)
            for path, _ in nested.leaves(self._space.own)
        }
        if len(self.observations) < 2:
            self.observations.append(fields)
        self._check_whole_numbers(fields)
        if not self._actions.choices:
            return None
        mask = nested.pick(observation, (MASK_KEY,)) if self._has_own_mask else masks.find(self._env, info)
        # A method may give None at first, and a mask later.
        if not self._has_own_mask and (mask is not None or self._env.has_wrapper_attr(masks.PLURAL)):
            self.giving_masks.add(ALONE)
        if mask is None:
            return None
        try:
            return masks.flatten(self._actions.own, mask)
        except masks.BadMask:
            if self._checks_masks:
                raise
            return None

    def _check_whole_numbers(self, fields: Mapping[nested.Path, np.ndarray]) -> None:
        """Refuses fractions that an integer Box would cut to zero, as of an image that is already scaled."""
        for (path, seen), values in zip(nested.leaves(self._space.seen), fields.values(), strict=True):
            holds_integers = isinstance(seen, spaces.Box) and seen.low.dtype.kind != "f"
            if holds_integers and np.any(values % 1) and np.abs(values).max() <= 1:
                raise BadObservation(
                    f"{nested.field_name(path)} holds fractions, which would become zeros in a Box of "
                    f"{seen.dtype}."
                )
