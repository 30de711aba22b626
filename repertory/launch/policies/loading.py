"""The policy that `repertory.load_policy` returns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from repertory.store.saved_policy import SavedPolicy


def _act(saved: SavedPolicy, observation: Any, mask: Any) -> Any:
    fields, is_stack = saved.as_seen(observation, mask)
    count = len(fields[0])
    if saved.remembers and saved.batch_size not in (None, count):
        raise ValueError(
            f"The policy remembers {saved.batch_size} episodes, not {count}. Call reset() first."
        )
    actions = saved.act(fields, np.full(count, saved.batch_size is None))
    return saved.actions.decode(actions) if is_stack else saved.actions.for_each_env(actions)[0]


class LoadedPolicy:
    """A trained policy. Call it with one observation as the environment gives it, or with several stacked.

    Attributes:
        observation_space: the observation space of the environment that it was trained on. For a game of
            several agents, it is a dict of their spaces by name.
        action_space: likewise, that environment's action space.
    """

    def __init__(self, path: Path, sample: bool, seed: int, agent: Any) -> None:
        self._saved = saved = SavedPolicy(path, sample, seed, agent)
        self._players: dict[str, SavedPolicy] = {}
        self.observation_space: Any = (
            dict(saved.env.roster.observation_spaces) if saved.env.roster else saved.observation_space
        )
        self.action_space: Any = (
            dict(saved.env.roster.action_spaces) if saved.env.roster else saved.action_space
        )

    def __call__(self, observation: Any, mask: Any = None, *, agent: Any = None) -> Any:
        """An action of the environment's own space, or a stack of them.

        `mask` is `info["action_mask"]` or `env.action_masks()`. For stacked observations, stack flat masks.

        In a game of several agents, name the `agent` whose observation it is. Or give a dict of observations
        by agent, and of any masks, for a dict of actions. Each agent has its own memory.
        """
        roster = self._saved.env.roster
        if (
            roster
            and agent is None
            and isinstance(observation, Mapping)
            and set(map(str, observation)) <= set(roster.agents)
        ):
            return {
                name: self(each, (mask or {}).get(name), agent=name) for name, each in observation.items()
            }
        if str(agent) not in self._players:
            self._players[str(agent)] = self._saved.for_player(agent)
        return _act(self._players[str(agent)], observation, mask)

    def reset(self) -> None:
        """Starts a new episode. A policy with memory needs this; for any other it does no harm."""
        for each in self._players.values():
            each.batch_size = None
