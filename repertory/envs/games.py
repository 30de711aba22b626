"""Steps N games. Each agent of each game is a stream of turns, which moves on only when that agent has one.

The streams are in the order of the agents, and for each agent in the order of the games.
"""

import collections
import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from repertory.core import spaces as nested
from repertory.core.chunk import Tree
from repertory.envs import episodes
from repertory.envs.adapters.pettingzoo import Game, Turn
from repertory.envs.batch import FIRST, LAST, MID, PAUSED, Finished, make_copies
from repertory.envs.observations import BadObservation, Observations
from repertory.envs.roster import Roster
from repertory.runtime.nodes import note_progress


class _Match:
    """One game, with what has happened in its present episode.

    Attributes:
        waiting: the turns that have not been written yet.
        movers: the agents that must act next.
        early_rewards: for each agent in mid-episode, any reward from before its first move. Its first step
            gets that.
    """

    def __init__(self, game: Game, seed: int | None) -> None:
        self.game, self.seed, self.episodes_left = game, seed, math.inf
        self.clear()

    def clear(self) -> None:
        self.waiting: collections.deque[Turn] = collections.deque()
        self.movers: list[str] = []
        self.early_rewards: dict[str, float] = {}
        self.returns: dict[str, float] = collections.defaultdict(float)
        self.last_numbers: dict[str, dict[str, float]] = {}
        self.length, self.is_playing = 0, False


class Games:
    """The caller alternates between reading `turns` to their end, and calling `step`.

    Attributes:
        games: each Game.
        step_type: for each stream, that of its latest turn, or PAUSED if it has had none since the last step.
        reward: for each stream, the reward that led to its latest turn.
        discount: for each stream, 0 if its latest turn was a termination, and otherwise 1.
        is_opponent: for each stream, whether it is played by something other than the policy in this episode.
        choose_opponent: gives the agent that an opponent plays in a new episode, if any.
        steps: how many times an environment's `step` has been called with actions.
        episodes: the finished episodes. A return is the mean over the agents that took part and are no
            opponent. The caller empties it.
    """

    def __init__(
        self,
        make_game: Callable[[int], Any],
        roster: Roster,
        seeds: Sequence[int],
        allow_fewer: bool = False,
        with_state: bool = False,
    ) -> None:
        """Only rows that a critic will learn from need to be `with_state`."""
        with contextlib.ExitStack() as stack:
            games: Any = make_copies(make_game, seeds, stack, allow_fewer).envs
            self.close = stack.pop_all().close
        self.roster, self.games, self.count = roster, games, len(games)
        self._matches = [_Match(game, seed) for game, seed in zip(games, seeds, strict=False)]
        self._slices = {
            agent: slice(i * self.count, (i + 1) * self.count) for i, agent in enumerate(roster.agents)
        }
        self._observations = {
            agent: Observations(space) for agent, space in roster.observation_spaces.items()
        }
        self._fields = {agent: each.empty(self.count) for agent, each in self._observations.items()}
        self._critic = Observations(roster.critic_space) if with_state and roster.gives_state else None
        for game in games:
            game.masked = roster.masked
            game.state_from = self._critic and ("observations" if roster.state_space is None else "state")
        self._states = self._critic.empty(len(self)) if self._critic else []
        self._row_paths = [path for path, _ in nested.leaves(roster.row_space)]
        self.step_type = np.full(len(self), PAUSED, np.int32)
        self.reward, self.discount = np.zeros((2, len(self)), np.float32)
        self.is_opponent = np.zeros(len(self), bool)
        self.choose_opponent: Callable[[], str | None] = lambda: None
        self.steps = 0
        self.episodes: list[Finished] = []

    def __len__(self) -> int:
        """The number of streams."""
        return len(self._slices) * self.count

    def member(self, i: int) -> Any:
        return self.games[i % self.count].env

    def streams_of(self, agent: str) -> slice:
        return self._slices[agent]

    @property
    def is_playing(self) -> bool:
        return any(match.is_playing for match in self._matches)

    @property
    def is_to_move(self) -> np.ndarray:
        """For each stream, whether it must act next."""
        return (self.step_type == FIRST) | (self.step_type == MID)

    def restart(self, episodes: Sequence[int] | None = None) -> None:
        """Drops the episodes in progress. Each game then plays its number of `episodes`, or without end."""
        self.step_type[:] = PAUSED
        for i, match in enumerate(self._matches):
            match.clear()
            match.episodes_left = math.inf if episodes is None else episodes[i]

    def turns(self) -> Iterator[np.ndarray]:
        """Writes the turns that are waiting, and starts new episodes wherever one is over.

        It writes at most one turn for each stream at a time, and then yields the streams that have had one.
        """
        while True:
            moved: list[int] = []
            for i, match in enumerate(self._matches):
                if not (match.waiting or match.movers):
                    self._next_episode(i, match)
                if match.waiting:
                    moved += self._write_turns(i, match)
            if moved:
                yield np.array(moved)
            if all(
                not each.waiting and (each.movers or not (each.is_playing or each.episodes_left))
                for each in self._matches
            ):
                return

    def step(self, actions: Mapping[str, np.ndarray], cap: int | None = None) -> None:
        """Takes N actions for each agent, of which only those of movers are used. `cap` ends episodes."""
        decoded = {agent: self.roster.actions[agent].for_each_env(each) for agent, each in actions.items()}
        self.step_type[:] = PAUSED
        for i, match in enumerate(self._matches):
            if match.movers:
                moves = {agent: decoded[agent][i] for agent in match.movers}
                match.waiting.extend(match.game.step(moves, is_last=match.length + 1 == cap))
                match.movers, match.length, self.steps = [], match.length + 1, self.steps + 1

    def observations(self, agent: str) -> Tree:
        """The agent's latest observation in each game, as agents see it."""
        return self._observations[agent].nest(self._fields[agent])

    def write_rows(self, fields: Sequence[np.ndarray], version: int = 0) -> None:
        """Writes each stream's last observation as the policy's row. Opponents are the pool's `version`."""
        for agent, streams in self._slices.items():
            state = self._critic and self._critic.nest([each[streams] for each in self._states])
            opponent = version * self.is_opponent[streams] if version else 0
            rows = self.roster.as_rows(agent, self.observations(agent), self.count, state, opponent)
            for field, path in zip(fields, self._row_paths, strict=True):
                field[streams] = nested.pick(rows, path)

    def by_agent(self, row_actions: np.ndarray) -> dict[str, np.ndarray]:
        """The policy's actions for all streams, as `step` takes them."""
        return {
            agent: self.roster.own_actions(agent, row_actions[each]) for agent, each in self._slices.items()
        }

    def _next_episode(self, i: int, match: _Match) -> None:
        if match.is_playing:
            self.episodes.append(self._finished(i, match))
        match.clear()
        if match.episodes_left:
            seed, match.seed, match.game.opponent = match.seed, None, self.choose_opponent()
            match.episodes_left, match.is_playing = match.episodes_left - 1, True
            self.is_opponent[i :: self.count] = [agent == match.game.opponent for agent in self._slices]
            match.waiting.extend(match.game.reset(seed))
            note_progress()

    def _finished(self, i: int, match: _Match) -> Finished:
        own = [agent for agent in match.returns if not self.is_opponent[self._slices[agent].start + i]]
        returns = {agent: match.returns[agent] for agent in own}
        info = episodes.InfoMeans.of(match.last_numbers.get(agent, {}) for agent in own).means
        return Finished(i, statistics.fmean(returns.values() or [0]), match.length, info, returns)

    def _write_turns(self, i: int, match: _Match) -> list[int]:
        moved: list[int] = []
        while match.waiting and (stream := self._slices[match.waiting[0].agent].start + i) not in moved:
            turn = match.waiting.popleft()
            agent, has_begun = turn.agent, turn.agent in match.early_rewards
            if turn.has_ended and not has_begun and agent in match.last_numbers:
                continue  # Some environments go on reporting an agent that has left.
            match.returns[agent] += turn.reward
            if turn.has_ended:
                match.last_numbers[agent] = episodes.numbers_in(turn.info)
                if not has_begun:  # It never moved, so there is no step for its reward to belong to.
                    continue
            self.reward[stream] = turn.reward + match.early_rewards.pop(agent) if has_begun else 0
            self.step_type[stream] = LAST if turn.has_ended else MID if has_begun else FIRST
            self.discount[stream] = not turn.terminated
            if not turn.has_ended:
                match.early_rewards[agent] = 0.0 if has_begun else turn.reward
                match.movers.append(agent)
            self._write_observation(turn, i, stream)
            moved.append(stream)
        return moved

    def _write_observation(self, turn: Turn, i: int, stream: int) -> None:
        try:
            self._observations[turn.agent].write(
                self._fields[turn.agent], i, turn.observation, turn.terminated
            )
            if self._critic:
                state = {**self._absent, **turn.state} if self.roster.state_space is None else turn.state
                self._critic.write(self._states, stream, state, turn.terminated)
        except BadObservation as error:
            raise BadObservation(
                f"{error} That is for the agent {turn.agent!r}, or its game's state."
            ) from None

    @functools.cached_property
    def _absent(self) -> dict[str, Any]:
        """What a critic sees in the place of each agent that is not in the game."""
        return nested.map_space(
            lambda leaf: np.zeros(leaf.shape, leaf.dtype) + getattr(leaf, "start", 0),
            self.roster.critic_space,
        )
