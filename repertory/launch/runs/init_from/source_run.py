"""The run that a new one starts from. Only its files are read, so its code is not needed."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from repertory.core.errors import UsageError
from repertory.core.storage import checkpoint
from repertory.launch.policies import learner_state
from repertory.launch.policies.saved_policy import SavedPolicy

# The stored name of a network's array has the network's name, and then the array's path in its Variables.
_IN_POLICY = re.compile(r".*?\['([^']+)'\](\.(?:params|state)\b.*)")
_IN_CHECKPOINT = re.compile(r".*?\.nets\['([^']+)'\](\.(?:params|state)\b.*)")

Arrays = dict[str, np.ndarray]


def _by_network(arrays: Mapping[str, np.ndarray], pattern: re.Pattern[str]) -> dict[str, Arrays]:
    networks: dict[str, Arrays] = {}
    for name, array in arrays.items():
        if parts := pattern.fullmatch(name):
            networks.setdefault(parts[1], {})[parts[2]] = array
    return networks


def _by_normaliser(arrays: Mapping[str, np.ndarray]) -> list[Arrays]:
    normalisers: dict[str, Arrays] = {}
    for name, array in arrays.items():
        owner, found, path = name.partition(".statistics")
        if found:
            normalisers.setdefault(owner, {})[path] = array
    return list(normalisers.values())


class SourceRun:
    """A run's policy, and the rest of what it had learned at its last checkpoint.

    Attributes:
        greedy: its policy.
        published: that policy's arrays, by their stored names.
    """

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        try:
            self.greedy = SavedPolicy(self.path, False, 0, None)
        except UsageError as error:
            raise UsageError(f"Cannot start from {path}. {error}") from error
        self.published = dict(zip(self.greedy.description["params"], self.greedy.params, strict=True))

    @functools.cached_property
    def state(self) -> Arrays:
        """The learner's arrays, by their stored names. It is empty if no checkpoint goes with the policy."""
        folder = learner_state.checkpoint_beside(self.greedy.folder)
        return checkpoint.read_arrays(folder) if folder else {}

    @property
    def networks(self) -> dict[str, Arrays]:
        """The policy's own networks come from the policy, which may be from before the checkpoint."""
        return {**_by_network(self.state, _IN_CHECKPOINT), **_by_network(self.published, _IN_POLICY)}

    @property
    def observation_statistics(self) -> Arrays:
        """Empty if the run did not standardise observations. No other statistics are ever published."""
        return next(iter(_by_normaliser(self.published)), {})

    @property
    def all_statistics(self) -> list[Arrays]:
        return _by_normaliser(self.state)
