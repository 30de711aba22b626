"""The policy that `repertory.load_policy` returns."""

from pathlib import Path
from typing import Any

import numpy as np

from repertory.launch.policies.saved_policy import SavedPolicy


class LoadedPolicy:
    """A trained policy. Call it with one observation as the environment gives it, or with several stacked.

    Attributes:
        observation_space: the observation space of the environment that it was trained on.
        action_space: that environment's action space.
    """

    def __init__(self, path: Path, sample: bool, seed: int, agent: Any) -> None:
        self._saved = SavedPolicy(path, sample, seed, agent)
        self.observation_space, self.action_space = self._saved.observation_space, self._saved.action_space

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """An action of the environment's own space, or a stack of them.

        `mask` is `info["action_mask"]` or `env.action_masks()`. For stacked observations, stack flat masks.
        """
        saved = self._saved
        fields, is_stack = saved.as_seen(observation, mask)
        count = len(fields[0])
        if saved.remembers and saved.batch_size not in (None, count):
            raise ValueError(
                f"The policy remembers {saved.batch_size} episodes, not {count}. Call reset() first."
            )
        actions = saved.act(fields, np.full(count, saved.batch_size is None))
        return saved.actions.decode(actions) if is_stack else saved.actions.for_each_env(actions)[0]

    def reset(self) -> None:
        """Starts a new episode. A policy with memory needs this; for any other it does no harm."""
        self._saved.batch_size = None
