"""One interface for PettingZoo's Parallel and AEC environments: each step gives a list of turns."""

import abc
import collections
import contextlib
import copy
import io
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from repertory.core.errors import UsageError
from repertory.core.spaces import describe
from repertory.envs import masks
from repertory.envs.adapters import Adapter, is_a
from repertory.envs.episodes import as_reward

_ALL = "__all__"  # RLlib's key for the whole game, among the agents' flags.
# The failures of PettingZoo's `api_test` that would corrupt training. Its others concern what Repertory
# accepts, such as a float64 observation, or rewards that differ in their last digit.
_HARMFUL = ("must all be False after reset", "from last() and t", "some were skipped over")


class Turn(NamedTuple):
    """An agent sees an observation. It must then act, unless its episode has ended.

    Attributes:
        reward: all that the agent has received since its previous turn, or since the game began.
        state: what a critic sees at that moment, if the game has been asked for that.
    """

    agent: str
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Any
    state: Any = None

    @property
    def has_ended(self) -> bool:
        return self.terminated or self.truncated


def _with_own_arrays(turn: Turn) -> Turn:
    """An environment may reuse its arrays for the next agent."""
    return turn._replace(observation=copy.deepcopy(turn.observation), state=copy.deepcopy(turn.state))


class Game(abc.ABC):
    """A PettingZoo environment, whose agents are named by text here whatever their own ids are.

    Attributes:
        spaces: each possible agent's observation space and action space, as the environment has them.
        masked: the agents whose action masks are to be moved from `info` into their observations.
        unmasked_agents: the agents whose masks the run could not honour.
        state_from: where a turn's `state` comes from: "state", "observations", or None for nowhere.
        opponent: the agent that an opponent plays in the present episode, if any.
        watchers: each is called with the actions and the turns of every step, and with no actions at a reset.
    """

    def __init__(self, env: Any) -> None:
        if not getattr(env, "possible_agents", None):
            raise UsageError(
                "The environment needs `possible_agents`, which lists every agent that may take part."
            )
        self.env, self._ids = env, {str(each): each for each in env.possible_agents}
        self.spaces = self._read_spaces()
        self.masked: Collection[str] = ()
        self.unmasked_agents: Collection[str] = ()
        self.state_from: str | None = None
        self.opponent: str | None = None
        self.watchers: list[Callable[[Mapping[str, Any] | None, list[Turn]], None]] = []
        self._latest_state: Any = None

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, seed: int | None) -> list[Turn]:
        self.check_spaces()  # The reset may undo a change of the episode before.
        turns = self._reset(seed)
        self.check_spaces()
        if all(turn.has_ended for turn in turns):
            raise ValueError("After a reset, the environment has no agent that can act.")
        return self._watched(None, turns)

    def step(self, actions: Mapping[str, Any], is_last: bool = False) -> list[Turn]:
        """Takes an action for each agent whose latest turn awaits one. `is_last` truncates the episode."""
        turns = self._step({self._ids[name]: each for name, each in actions.items()})
        if is_last:
            turns = [turn._replace(truncated=True) for turn in self._with_waiting_agents(turns)]
        return self._watched(actions, turns)

    def check_spaces(self) -> None:
        for name, now in self._read_spaces().items():
            for kind, before, after in zip(("observation", "action"), self.spaces[name], now, strict=True):
                if before is not after and before != after:
                    raise UsageError(
                        f"The {kind} space of {name!r} changes, from {describe(before)} to "
                        f"{describe(after)}. A network needs one that stays the same: pad it, and use an "
                        "action mask."
                    )

    def check_api(self, seed: int, cycles: int) -> None:  # noqa: B027
        """Runs the library's own checker. `parallel_api_test` refuses only what Repertory handles."""

    def close(self) -> None:
        self.env.close()

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> list[Turn]: ...

    @abc.abstractmethod
    def _step(self, actions: Mapping[Any, Any]) -> list[Turn]: ...

    @abc.abstractmethod
    def _all_observations(self) -> Mapping[Any, Any]:
        """The latest observation of each agent that is in the game, by its own id."""

    def _with_waiting_agents(self, turns: list[Turn]) -> list[Turn]:
        """Adds a turn for each agent that is in the game and has none, with the rewards that it is owed."""
        return turns

    def _read_spaces(self) -> dict[str, tuple[Any, Any]]:
        env = self.env
        return {name: (env.observation_space(own), env.action_space(own)) for name, own in self._ids.items()}

    def _state(self) -> Any:
        """Some environments have no state once their last agent has left, and the one before then serves."""
        if self.state_from == "observations":
            return {str(own): each for own, each in self._all_observations().items()}
        try:
            self._latest_state = self.state_from and self.env.state()
        except Exception:
            if self.env.agents:
                raise
        return self._latest_state

    def _turn(self, own_id: Any, observation: Any, reward: Any, *rest: Any) -> Turn:
        terminated, truncated, info, state = rest
        if (name := str(own_id)) not in self._ids:
            raise UsageError(
                f"The agent {name!r} has joined, and is not in the environment's possible_agents."
            )
        if name in self.masked:
            mask = None if terminated else masks.in_info(info)
            observation = masks.fold(observation, masks.flatten(self.spaces[name][1], mask))
        elif info and name in self.unmasked_agents and not terminated:
            masks.refuse_late(self.spaces[name][1], masks.in_info(info))
        return Turn(name, observation, as_reward(reward), bool(terminated), bool(truncated), info, state)

    def _watched(self, actions: Mapping[str, Any] | None, turns: list[Turn]) -> list[Turn]:
        for watcher in self.watchers:
            watcher(actions, turns)
        return turns


class ParallelGame(Game):
    """All agents that are in the game act at once."""

    def _reset(self, seed: int | None) -> list[Turn]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UsageError("A Parallel environment's `reset` must return (observations, infos).")
        self._owed: dict[Any, float] = collections.defaultdict(float)
        self._observations: Mapping[Any, Any] = {}
        self._ended: set[Any] = set()
        return self._turns((), result[0], {}, {}, result[1])

    def _step(self, actions: Mapping[Any, Any]) -> list[Turn]:
        result = self.env.step(dict(actions))
        if not (isinstance(result, tuple) and len(result) == 5):
            raise UsageError(
                "A Parallel environment's `step` must return (observations, rewards, terminations, "
                "truncations, infos)."
            )
        observations, rewards, *by_agent = result
        if rewards and rewards.keys().isdisjoint(self._ids.values()):
            raise UsageError(f"The rewards have the keys {list(rewards)}, and none of them is an agent.")
        for own_id, reward in rewards.items():  # An agent that has yet to join gets its rewards when it does.
            self._owed[own_id] += as_reward(reward)
        paid = {own_id: self._owed[own_id] for own_id in self._ended if self._owed.get(own_id)}
        turns = self._turns(actions, observations, *by_agent)
        if late := [own_id for own_id in paid if own_id in self._ended]:
            raise UsageError(
                f"The agent {late[0]!r} gets a reward of {paid[late[0]]:g} after its episode has ended, and "
                "no step of its own can hold that. Pay it at its last step, or keep it in the game until the "
                "end."
            )
        return turns

    def _all_observations(self) -> Mapping[Any, Any]:
        return self._observations

    def _turns(self, acted: Collection[Any], observations: Any, *by_agent: Any) -> list[Turn]:
        """An agent that leaves with no flag is truncated, or is terminated if it has no last observation."""
        terminations, truncations, infos = by_agent
        present, turns = dict.fromkeys(self.env.agents), []
        concerned = {**dict.fromkeys(acted), **present}
        self._observations = {own_id: observations[own_id] for own_id in concerned if own_id in observations}
        state = self._state()
        for own_id in concerned:
            terminated, truncated = terminations.get(own_id, False), truncations.get(own_id, False)
            if not (terminated or truncated):
                terminated, truncated = terminations.get(_ALL, False), truncations.get(_ALL, False)
            if own_id not in present and not terminated:
                terminated, truncated = own_id not in observations, True
            if own_id not in observations and not terminated:
                raise ValueError(f"The agent {own_id!r} is in the game, and has no observation.")
            (self._ended.add if terminated or truncated else self._ended.discard)(own_id)
            observation, reward = observations.get(own_id), self._owed.pop(own_id, 0.0)
            turns.append(
                self._turn(own_id, observation, reward, terminated, truncated, infos.get(own_id), state)
            )
        return turns


class TurnBasedGame(Game):
    """One agent acts at a time. The turn in which an ended agent steps with None is taken here."""

    def check_api(self, seed: int, cycles: int) -> None:
        from pettingzoo.test import api_test

        for _, action_space in self.spaces.values():
            action_space.seed(seed)
        try:
            with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
                warnings.simplefilter("ignore")
                api_test(self.env, cycles)
        except Exception as error:
            if isinstance(error, AssertionError) and any(each in str(error) for each in _HARMFUL):
                raise UsageError(f"The environment fails PettingZoo's api_test: {error}.") from error

    def _reset(self, seed: int | None) -> list[Turn]:
        self.env.reset(seed=seed)
        self._in_play: set[Any] = set()
        early = getattr(self.env, "_cumulative_rewards", {})
        self._owed = collections.defaultdict(float, {own_id: as_reward(early[own_id]) for own_id in early})
        return self._turns()

    def _step(self, actions: Mapping[Any, Any]) -> list[Turn]:
        self._step_env(*actions.values())
        self._in_play.update(actions)
        turns = self._turns()
        if gone := self._in_play.difference(self.env.agents):
            raise UsageError(
                f"The agent {gone.pop()!r} has left the game with no last turn, so it never sees its last "
                "reward. An AEC environment must keep an ended agent in `agents` until it has stepped with "
                "None."
            )
        return turns

    def _all_observations(self) -> Mapping[Any, Any]:
        return {own_id: copy.deepcopy(self.env.observe(own_id)) for own_id in self.env.agents}

    def _with_waiting_agents(self, turns: list[Turn]) -> list[Turn]:
        env, turns = self.env, list(map(_with_own_arrays, turns))
        for own_id in (each for each in env.agents if each != env.agent_selection):
            # PettingZoo's `last` reads the same, for the selected agent alone.
            owed = env._cumulative_rewards[own_id], env.terminations[own_id], True, env.infos[own_id]
            turns.append(_with_own_arrays(self._turn(own_id, env.observe(own_id), *owed, turns[-1].state)))
        return turns

    def _step_env(self, action: Any) -> None:
        env = self.env
        env.step(action)
        for own_id, reward in env.rewards.items():
            if reward:
                self._owed[own_id] += as_reward(reward)
        is_over = env.terminations.get(_ALL) or env.truncations.get(_ALL)
        if is_over and not all(env.terminations[each] or env.truncations[each] for each in env.agents):
            raise UsageError(f"An AEC environment cannot end by {_ALL!r} alone. Set every agent's flag.")

    def _check_reward(self, own_id: Any, turn: Turn) -> None:
        owed = self._owed.pop(own_id, 0.0)
        if not math.isclose(turn.reward, owed, rel_tol=1e-3, abs_tol=1e-4) and math.isfinite(turn.reward):
            raise UsageError(
                f"`last()` gives the agent {turn.agent!r} a reward of {turn.reward:g}, and its `rewards` "
                f"since its previous turn sum to {owed:g}. Each `step` must set `rewards` anew, zero the "
                "mover's `_cumulative_rewards`, and then call `_accumulate_rewards()`."
            )

    def _turns(self) -> list[Turn]:
        turns: list[Turn] = []
        while self.env.agents:
            state = self._state()  # First, since it may observe other agents into the mover's arrays.
            own_id = self.env.agent_selection
            turn = self._turn(own_id, *self.env.last(), state)
            if turn.has_ended and any(each.agent == turn.agent for each in turns):
                raise ValueError(f"The agent {turn.agent!r} has ended, and `step(None)` does not remove it.")
            self._check_reward(own_id, turn)
            if not turn.has_ended:
                return [*turns, turn]
            turns.append(_with_own_arrays(turn))
            self._in_play.discard(own_id)
            self._step_env(None)
        return turns


ADAPTER = Adapter(
    recognises=lambda made: is_a(made, "AECEnv") or is_a(made, "ParallelEnv"),
    adapt=lambda env: TurnBasedGame(env) if is_a(env, "AECEnv") else ParallelGame(env),
)
