"""The run that a new one starts from. Only its files are read, so its code is not needed."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core.errors import UsageError
from repertory.runtime.console import say
from repertory.store import checkpoint, policy_files
from repertory.store.saved_policy import SavedPolicy, find_folder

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

    def __init__(self, path: str, factory: Any) -> None:
        """`factory` is the new run's. It rebuilds a source that was saved without an export."""
        self.path = Path(path).expanduser()
        try:
            description = policy_files.read_description(find_folder(self.path))
            self._factory = factory if policy_files.why_not_exported(description) else None
            self.greedy = SavedPolicy(self.path, False, 0, self._factory)
        except UsageError as error:
            raise UsageError(f"Cannot start from {path}. {error}") from error
        self.published = dict(zip(self.greedy.description["params"], self.greedy.params, strict=True))

    def sampling(self, seed: int) -> SavedPolicy:
        """Its policy, as it explores."""
        return SavedPolicy(self.path, True, seed, self._factory)

    @functools.cached_property
    def state(self) -> Arrays:
        """The learner's arrays, by their stored names. It is empty if the run has no whole checkpoint."""
        arrays = checkpoint.read_arrays(folder) if (folder := self._checkpoint()) else {}
        return {name: each for name, each in arrays.items() if not name.startswith(checkpoint.TRUST_REGION)}

    @property
    def networks(self) -> dict[str, Arrays]:
        """The policy's own networks come from the policy, which may be from before the checkpoint."""
        return {**_by_network(self.state, _IN_CHECKPOINT), **self.policy_networks}

    @property
    def policy_networks(self) -> dict[str, Arrays]:
        return _by_network(self.published, _IN_POLICY)

    @property
    def observation_statistics(self) -> Arrays:
        """Empty if the run did not standardise observations. No other statistics are ever published."""
        return next(iter(_by_normaliser(self.published)), {})

    @property
    def all_statistics(self) -> list[Arrays]:
        return _by_normaliser(self.state)

    def _checkpoint(self) -> Path | None:
        """The newest whole one. It serves `best` too, since its critics are fitted to the policy again."""
        folder, damaged = self.greedy.folder, list[Path]()
        if folder.name not in ("policy", "best"):
            return None

        def name_it(each: Path, damage: checkpoint.Damaged) -> None:
            say(f"The checkpoint {each} is damaged: {damage}.")
            damaged.append(each)

        found = checkpoint.newest_whole(folder.parent / "checkpoints", name_it, with_replay=False)
        whole = found[0] if found else None
        if damaged:
            others = f"come from the earlier checkpoint {whole.name}" if whole else "start with new weights"
            say(
                f"The policy is unaffected, since it is read from {folder}. Other networks, such as critics, "
                f"{others}, and go on to learn that policy's values."
            )
        return whole
