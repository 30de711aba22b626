"""The agents of a game, their groups, and the row of the policy's batch that each one's observation becomes.

A row is built from the inside out:

1. The agent's own observation gets the agent's index in its group, if the group has several.
2. If the learner has a critic that asks for the game's state, that goes beside it, under `STATE_KEY`.
3. With several groups, a row has the index of its group, and a place for each group's observation.
4. In self-play, a row also says who plays it: 0 is the policy that learns, and others are earlier versions.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.chunk import Array, Tree
from repertory.core.critic_keys import STATE_KEY
from repertory.core.errors import UsageError, suggest
from repertory.core.spaces import is_folded
from repertory.envs import masks, space_json
from repertory.envs.actions import Actions
from repertory.envs.observations import Observations

INDEX_KEY = "agent_index"
GROUP_KEY, BY_GROUP_KEY, OPPONENT_KEY, PLAYER_KEY = "group", "by_group", "opponent", "player"


class GameSettings(NamedTuple):
    """The run's settings for a game: parameter sharing (`groups`) and self-play."""

    groups: str | Mapping[str, Sequence[Any]] = "spaces"
    self_play: bool = False
    self_play_pool: int = 8
    self_play_latest: float = 0.5


def _stem(agent: str) -> str:
    """`adversary` for `adversary_2`."""
    return re.sub(r"[_ -]*\d+$", "", agent) or "agents"


def _given_groups(given: Mapping[str, Sequence[str]], agents: Sequence[str]) -> dict[str, tuple[str, ...]]:
    groups = {name: tuple(map(str, members)) for name, members in given.items() if members}
    listed = [agent for members in groups.values() for agent in members]
    for agent in listed:
        if agent not in agents:
            raise UsageError(
                f"groups names the agent {agent!r}, which the environment lacks. {suggest(agent, agents)}"
            )
    if wrong := [agent for agent in agents if listed.count(agent) != 1]:
        raise UsageError(
            f"groups must name each agent exactly once, and names {wrong[0]!r} "
            f"{listed.count(wrong[0])} times."
        )
    return groups


def _groups(how: Any, kinds: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """The agents that share parameters. `kinds` has equal texts for agents with equal spaces."""
    if isinstance(how, Mapping):
        groups = _given_groups(how, list(kinds))
    else:
        by_key: dict[Any, list[str]] = {}
        for agent, kind in kinds.items():
            key = {"spaces": kind, "names": (kind, _stem(agent)), "each": agent}[how]
            by_key.setdefault(key, []).append(agent)
        stems = ["+".join(dict.fromkeys(map(_stem, members))) for members in by_key.values()]
        groups = {
            stem if stems.count(stem) == 1 and len(stem) < 40 else members[0]: tuple(members)
            for stem, members in zip(stems, by_key.values(), strict=True)
        }
    for name, members in groups.items():
        if other := next((agent for agent in members if kinds[agent] != kinds[members[0]]), None):
            raise UsageError(f"The group {name!r} has {members[0]!r} and {other!r}, whose spaces differ.")
    return groups


def _is_vector(space: Any) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1 and space.low.dtype.kind == "f"


def _beside(space: spaces.Space, value: Any, key: str, extra: Any) -> dict[str, Any]:
    """A Dict gets one more key, and all else becomes a Dict. `value` is of the space, or is the space."""
    return {**value, key: extra} if isinstance(space, spaces.Dict) else {"observation": value, key: extra}


def _indexed_space(space: Any, count: int) -> spaces.Space:
    if is_folded(space):
        return spaces.Dict({**space, "observation": _indexed_space(space["observation"], count)})
    if _is_vector(space):
        low, high = (
            np.concatenate([bound, [value] * count]) for bound, value in ((space.low, 0), (space.high, 1))
        )
        return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype)
    return spaces.Dict(_beside(space, space, INDEX_KEY, spaces.Discrete(count)))


def _indexed(space: Any, obs: Tree, index: Array, count: int) -> Tree:
    """A vector gets a one-hot at its end, so that a network for plain vectors still serves."""
    if is_folded(space):
        return {**obs, "observation": _indexed(space["observation"], obs["observation"], index, count)}
    if _is_vector(space):
        xp = np if isinstance(obs, np.ndarray) else obs.__array_namespace__()
        return xp.concatenate([obs, (index[:, None] == np.arange(count)).astype(np.float32)], axis=1)
    return _beside(space, obs, INDEX_KEY, index)


@dataclasses.dataclass(frozen=True)
class Roster:
    """All that a run needs to know about the agents of a PettingZoo environment.

    Attributes:
        observation_spaces: each agent's own, with its action mask added if it is one of `masked`.
        masked: the agents whose masks come in `info`.
        groups: by name, the agents that share one policy's parameters.
        state_space: that of the environment's `state()`, or None if it has none.
        gives_state: whether rows have that state for a critic, or failing that, all agents' observations.
        pool: in self-play, the most earlier versions that are kept. It is 0 for any other run.
        latest_share: in self-play, the share of games that the policy plays against itself.
        action_unit: the run's rule of that name. The EnvSpec that holds the roster sets it.
    """

    observation_spaces: Mapping[str, spaces.Space]
    action_spaces: Mapping[str, spaces.Space]
    masked: tuple[str, ...]
    groups: Mapping[str, tuple[str, ...]]
    state_space: spaces.Space | None = None
    gives_state: bool = False
    pool: int = 0
    latest_share: float = 0.0
    action_unit: float | None = None

    @staticmethod
    def of(
        own_spaces: Mapping[str, tuple[Any, Any]], masked: Sequence[str], settings: GameSettings
    ) -> "Roster":
        """From each agent's observation space and action space, as the environment has them."""
        observations = {
            agent: masks.folded_space(*both) if agent in masked else both[0]
            for agent, both in own_spaces.items()
        }
        actions = {agent: both[1] for agent, both in own_spaces.items()}
        kinds = {
            agent: repr([space_json.to_json(each[agent]) for each in (observations, actions)])
            for agent in actions
        }
        return Roster(
            observations,
            actions,
            tuple(masked),
            _groups(settings.groups, kinds),
            pool=settings.self_play_pool * settings.self_play,
            latest_share=settings.self_play_latest,
        )

    @property
    def agents(self) -> list[str]:
        return list(self.observation_spaces)

    def group_of(self, agent: str) -> str:
        return self._places[agent][0]

    @functools.cached_property
    def actions(self) -> dict[str, Actions]:
        return {agent: Actions(space, unit=self.action_unit) for agent, space in self.action_spaces.items()}

    @property
    def unmasked_spaces(self) -> dict[str, spaces.Space]:
        """Each agent's observation space as the environment has it, without any mask from `info`."""
        own: Mapping[str, Any] = self.observation_spaces
        return {name: own[name]["observation"] if name in self.masked else own[name] for name in own}

    @functools.cached_property
    def critic_space(self) -> spaces.Space:
        """The game's state, or else all agents' observations by name, with zeros for an absent agent."""
        return spaces.Dict(self.unmasked_spaces) if self.state_space is None else self.state_space

    def group_space(self, group: str) -> spaces.Space:
        """The observations that a group's own policy is built for."""
        space = self._indexed_spaces[group]
        return spaces.Dict(_beside(space, space, STATE_KEY, self.critic_space)) if self.gives_state else space

    @property
    def row_space(self) -> spaces.Space:
        each = [self.group_space(group) for group in self.groups]
        space = each[0]
        if len(each) > 1:
            space = spaces.Dict({GROUP_KEY: spaces.Discrete(len(each)), BY_GROUP_KEY: spaces.Tuple(each)})
        if self.pool:
            space = spaces.Dict({OPPONENT_KEY: spaces.Discrete(self.pool + 1), PLAYER_KEY: space})
        return space

    @property
    def row_action_space(self) -> spaces.Space:
        """With several groups, a vector that has room for the flattened action of any of them."""
        if len(self.groups) == 1:
            return self.action_spaces[self.agents[0]]
        size = max(math.prod(each.seen.shape) for each in self.actions.values())
        return spaces.Box(-np.inf, np.inf, (size,))

    def for_group(self, agent: str, obs: Tree, count: int, state: Tree = None) -> Tree:
        """An agent's `count` stacked observations, as its group's policy takes them. They may be JAX arrays.

        Without `state`, a critic gets zeros. No action depends on them.
        """
        group, index = self._places[agent]
        if (members := len(self.groups[group])) > 1:
            obs = _indexed(self.observation_spaces[agent], obs, _filled(obs, count, index), members)
        if self.gives_state:
            state = _zeros(obs, count, self._seen_by_critic) if state is None else state
            obs = _beside(self._indexed_spaces[group], obs, STATE_KEY, state)
        return obs

    def as_rows(self, agent: str, obs: Tree, count: int, state: Tree = None, opponent: Array = 0) -> Tree:
        """Does what `for_group` does, and then builds the whole rows."""
        rows, own = self.for_group(agent, obs, count, state), self.group_of(agent)
        if len(self.groups) > 1:
            parts = (
                rows if group == own else _zeros(obs, count, space) for group, space in self._seen.items()
            )
            rows = {GROUP_KEY: _filled(obs, count, list(self.groups).index(own)), BY_GROUP_KEY: tuple(parts)}
        return {OPPONENT_KEY: _filled(obs, count, 0) + opponent, PLAYER_KEY: rows} if self.pool else rows

    def own_actions(self, agent: str, actions: Array) -> Array:
        """An agent's actions, as its group's policy gave them, from those of its rows."""
        if len(self.groups) == 1:
            return actions
        seen = self.actions[agent].seen
        return actions[:, : math.prod(seen.shape)].reshape(actions.shape[0], *seen.shape).astype(seen.dtype)

    def to_json(self) -> dict[str, Any]:
        """It leaves out `latest_share`, on which no network depends, and the rule `action_unit`."""
        has_state = self.gives_state and self.state_space is not None
        return {
            "agents": [
                [agent, space_json.to_json(space), space_json.to_json(self.action_spaces[agent])]
                for agent, space in self.observation_spaces.items()
            ],
            "masked": list(self.masked),
            "groups": [[group, list(members)] for group, members in self.groups.items()],
            "state_space": space_json.to_json(self.state_space) if has_state else None,
            "gives_state": self.gives_state,
            "pool": self.pool,
        }

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Roster":
        return Roster(
            observation_spaces={agent: space_json.from_json(space) for agent, space, _ in fields["agents"]},
            action_spaces={agent: space_json.from_json(space) for agent, _, space in fields["agents"]},
            masked=tuple(fields["masked"]),
            groups={group: tuple(members) for group, members in fields["groups"]},
            state_space=fields["state_space"] and space_json.from_json(fields["state_space"]),
            gives_state=fields["gives_state"],
            pool=fields["pool"],
        )

    @functools.cached_property
    def _places(self) -> dict[str, tuple[str, int]]:
        return {
            agent: (group, i) for group, members in self.groups.items() for i, agent in enumerate(members)
        }

    @functools.cached_property
    def _indexed_spaces(self) -> dict[str, spaces.Space]:
        own = {group: self.observation_spaces[members[0]] for group, members in self.groups.items()}
        sizes = {group: len(members) for group, members in self.groups.items()}
        return {
            group: _indexed_space(own[group], size) if size > 1 else own[group]
            for group, size in sizes.items()
        }

    @functools.cached_property
    def _seen(self) -> dict[str, spaces.Space]:
        return {group: Observations(self.group_space(group)).seen for group in self.groups}

    @functools.cached_property
    def _seen_by_critic(self) -> spaces.Space:
        return Observations(self.critic_space).seen


def _namespace(tree: Tree) -> Any:
    """NumPy, or `jax.numpy` if the tree's arrays are JAX's."""
    while isinstance(tree, dict | tuple):
        tree = next(iter(tree.values() if isinstance(tree, dict) else tree))
    return np if isinstance(tree, np.ndarray) else tree.__array_namespace__()


def _filled(like: Tree, count: int, value: int) -> Array:
    return _namespace(like).full((count,), value, np.int32)


def _zeros(like: Tree, count: int, space: spaces.Space) -> Tree:
    return nested.map_space(lambda leaf: _namespace(like).zeros((count, *leaf.shape), leaf.dtype), space)
