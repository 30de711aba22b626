"""Steps N games. Each agent of each game is a stream of turns, which moves on only when that agent has one.

The streams are in the order of the agents, and for each agent in the order of the games.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from repertory.core import spaces as nested
from repertory.core.chunk import Tree
from repertory.envs import kept_info
from repertory.envs.adapters.pettingzoo import Game, Turn
from repertory.envs.batch import FIRST, LAST, MID, PAUSED, Envs, Row
from repertory.envs.episodes import numbers_in
from repertory.envs.maker import make_copies
from repertory.envs.observations import BadObservation, Observations
from repertory.envs.spec import EnvSpec
from repertory.runtime.nodes import note_progress

# In self-play, the earlier version that a batch's new games get is drawn anew after at least this many steps.
_STEPS_PER_OPPONENT = 64


class _Match:
    """One game, with what has happened in its present episode.

    Attributes:
        waiting: the turns that have not been written yet.
        movers: the agents that must act next.
        early_rewards: for each agent in mid-episode, any reward from before its first move. Its first step
            gets that.
        last_numbers: for each agent that has had a turn, the numbers in its last `info` once it has ended.
    """

    def __init__(self, game: Game, seed: int | None) -> None:
        self.game, self.seed = game, seed
        self.clear()

    def clear(self) -> None:
        self.waiting: collections.deque[Turn] = collections.deque()
        self.movers: list[str] = []
        self.early_rewards: dict[str, float] = {}
        self.last_numbers: dict[str, dict[str, float]] = {}
        self.is_playing = self.has_diverged = False


class Games(Envs):
    """Copies of a game. It takes the arguments of `EnvBatch`.

    Attributes:
        choose_opponent: gives the agent that an opponent plays in a new episode, if any. That agent's turns
            are not learned from, and it does not count toward the episode's return.
        opponent_version: which of self-play's earlier versions plays the opponents of new episodes, from 1.
            With 0, none. An episode keeps its version.
        streams: each agent's streams, one for each game.
    """

    in_lock_step = False

    def __init__(
        self,
        spec: EnvSpec,
        seeds: Sequence[int],
        allow_fewer: bool = False,
        make: Callable[[int], Any] | None = None,
    ) -> None:
        assert spec.roster is not None
        with contextlib.ExitStack() as stack:
            games = make_copies(make or spec.make, seeds, stack, allow_fewer).envs
            self._closing = stack.pop_all()
        super().__init__(spec, len(games))
        self.roster = roster = spec.roster
        self._matches = [_Match(game, seed) for game, seed in zip(games, seeds, strict=False)]
        self.streams = {
            agent: slice(i * self.count, (i + 1) * self.count) for i, agent in enumerate(roster.agents)
        }
        self._observations = {
            agent: Observations(space) for agent, space in roster.observation_spaces.items()
        }
        self._fields = {agent: each.empty(self.count) for agent, each in self._observations.items()}
        self._row_paths = [path for path, _ in nested.leaves(roster.row_space)]
        self._critic: Observations | None = None
        self._opponents_random: np.random.Generator | None = None
        self._is_opponent, self._versions = np.zeros(len(self), bool), np.zeros(len(self), np.int32)
        self.choose_opponent: Callable[[], str | None] = lambda: None
        self.opponent_version = 0
        for game in games:
            game.masked, game.unmasked_agents = roster.masked, spec.unmasked_agents

    def for_training(self, seed: int) -> "Games":
        """Turns on what only actors need: the game's state for a critic, and self-play's random opponents."""
        roster, random = self.roster, np.random.default_rng(seed)
        if roster.gives_state:
            self._critic = Observations(roster.critic_space)
            self._states = self._critic.empty(len(self))
            for match in self._matches:
                match.game.state_from = "observations" if roster.state_space is None else "state"
        if roster.pool:
            self._opponents_random, self._steps_to_draw, self.opponent_version = random, 0, 1
            self.choose_opponent = lambda: (
                None if random.random() < roster.latest_share else roster.agents[random.integers(2)]
            )
        return self

    @property
    def movers(self) -> np.ndarray:
        return np.flatnonzero((self.row.step_type <= MID) & ~self._is_opponent)

    def reseed(self, seeds: Sequence[int]) -> None:
        """Gives each copy a seed for its next episode."""
        for match, seed in zip(self._matches, seeds, strict=True):
            match.seed = seed

    def restart(self, episodes: int | None = None) -> None:
        self.row.step_type[:] = PAUSED
        self.episodes.limit_to(episodes)
        for match in self._matches:
            match.clear()

    def turns(self) -> Iterator[np.ndarray]:
        """It also starts a new episode wherever one is over."""
        left = self.episodes.left
        while True:
            moved: list[int] = []
            for i, match in enumerate(self._matches):
                if not (match.waiting or match.movers):
                    self._next_episode(i, match)
                if match.waiting:
                    moved += self._write_turns(i, match)
            if moved:
                self._write_rows()
                yield np.array(moved)[~self._is_opponent[moved]]
            if all(not each.waiting and (each.movers or not left[i]) for i, each in enumerate(self._matches)):
                return

    def step(self, actions: np.ndarray | Mapping[str, np.ndarray], cap: int | None = None) -> None:
        """The actions may also come by agent. Only those of the agents whose turn it is are used."""
        own, lengths = self.roster.actions, self.episodes.lengths
        decoded = {agent: own[agent].for_each_env(each) for agent, each in self.by_agent(actions).items()}
        self.row.step_type[:] = PAUSED
        for i, match in enumerate(self._matches):
            if match.movers:
                lengths[i] += 1
                moves = {agent: decoded[agent][i] for agent in match.movers}
                match.waiting.extend(match.game.step(moves, is_last=lengths.item(i) == cap))
                match.movers, self.steps = [], self.steps + 1
        if self._opponents_random:
            self._steps_to_draw -= 1
            # One call of the policy plays at most two versions, so the older one's games must be over.
            if self._steps_to_draw < 0 and np.all(self._versions[self._is_opponent] == self.opponent_version):
                self.opponent_version = 1 + int(self._opponents_random.integers(self.roster.pool))
                self._steps_to_draw = _STEPS_PER_OPPONENT - 1

    def member(self, copy: int) -> Any:
        return self._matches[copy].game.env

    def close(self) -> None:
        self._closing.close()

    def observation_of(self, agent: str) -> Tree:
        """The agent's latest observation in each game, as agents see it."""
        return self._observations[agent].nest(self._fields[agent])

    def by_agent(self, actions: np.ndarray | Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Each agent's actions in all games, from the policy's actions for all streams."""
        if not isinstance(actions, np.ndarray):
            return actions
        return {agent: self.roster.own_actions(agent, actions[each]) for agent, each in self.streams.items()}

    def _write_rows(self) -> None:
        """Writes each stream's latest observation into `row`, in the form that the run's policy takes."""
        for agent, streams in self.streams.items():
            state = self._critic and self._critic.nest([each[streams] for each in self._states])
            versions = self._versions[streams]
            rows = self.roster.as_rows(agent, self.observation_of(agent), self.count, state, versions)
            for field, path in zip(self.row.fields, self._row_paths, strict=True):
                field[streams] = nested.pick(rows, path)

    def _next_episode(self, i: int, match: _Match) -> None:
        if match.is_playing:
            match.last_numbers.pop(match.game.opponent, None)  # type: ignore[arg-type]
            self.episodes.end_game(i, match.last_numbers, match.has_diverged)
        match.clear()
        if self.episodes.left[i]:
            seed, match.seed, match.game.opponent = match.seed, None, self.choose_opponent()
            match.is_playing = True
            self.episodes.begin(i)
            self._is_opponent[i :: self.count] = [agent == match.game.opponent for agent in self.streams]
            self._versions[i :: self.count] = self.opponent_version * self._is_opponent[i :: self.count]
            match.waiting.extend(match.game.reset(seed))
            note_progress()

    def _write_turns(self, i: int, match: _Match) -> list[int]:
        row, moved = self.row, list[int]()
        while match.waiting and (stream := self.streams[match.waiting[0].agent].start + i) not in moved:
            turn = match.waiting.popleft()
            agent, has_begun = turn.agent, turn.agent in match.early_rewards
            if turn.has_ended and not has_begun and agent in match.last_numbers:
                continue  # Some environments go on reporting an agent that has left.
            match.last_numbers[agent] = numbers_in(turn.info) if turn.has_ended else {}
            if turn.has_ended and not has_begun:
                self.episodes.returns[self.episodes.seats[agent], i] += turn.reward
                continue  # It never moved, so there is no step for its reward to belong to.
            row.reward[stream] = turn.reward + match.early_rewards.pop(agent) if has_begun else 0
            row.step_type[stream] = LAST if turn.has_ended else MID if has_begun else FIRST
            row.discount[stream] = not turn.terminated
            if not turn.has_ended:
                match.early_rewards[agent] = 0.0 if has_begun else turn.reward
                match.movers.append(agent)
            self._write_observation(turn, i, stream)
            if row.info:
                kept_info.write(row.info, self.spec.kept_info, stream, turn.info)
            if turn.has_ended and self._drop_turn_if_diverged(agent, i, stream):
                match.has_diverged = True
            else:
                self.episodes.returns[self.episodes.seats[agent], i] += turn.reward
            moved.append(stream)
        return moved

    def _drop_turn_if_diverged(self, agent: str, i: int, stream: int) -> bool:
        """The observation is not in `row` yet, so a row of views stands in for that."""
        fields = [each[i : i + 1] for each in self._fields[agent]]
        fields += [each[stream : stream + 1] for each in self._states] if self._critic else []
        return Row._make(
            [*(each[stream : stream + 1] for each in self.row[:3]), fields, ()]
        ).drop_if_diverged(0)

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
