"""Observations and a source run's actions in them, to which a new policy is compared and fitted."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import jax
import numpy as np

from repertory.core.chunk import Array, Chunk, Tree
from repertory.envs.actions import Actions
from repertory.envs.batch import FIRST, EnvBatch
from repertory.store.saved_policy import SavedPolicy
from repertory.workflows.init_from.source_run import SourceRun

STREAMS = 8
Act = Callable[[Tree, np.ndarray], np.ndarray]


class Examples(NamedTuple):
    """[T, N] steps. `greedy` and `sampled` are the source's actions, in the form of the new agent's."""

    obs: Tree
    first: Array
    greedy: Array
    sampled: Array


class Streams(Protocol):
    """N sequences of observations."""

    def __len__(self) -> int: ...

    def start(self) -> tuple[Tree, np.ndarray]:
        """The first observations, and whether each starts an episode."""

    def step(self, actions: np.ndarray) -> tuple[Tree, np.ndarray]: ...


class FromEnvs:
    def __init__(self, envs: EnvBatch) -> None:
        self._envs = envs

    def __len__(self) -> int:
        return len(self._envs)

    def start(self) -> tuple[Tree, np.ndarray]:
        return self._envs.reset().observation, np.ones(len(self), bool)

    def step(self, actions: np.ndarray) -> tuple[Tree, np.ndarray]:
        time_step = self._envs.step(actions)
        return time_step.observation, time_step.step_type == FIRST


class FromDataset:
    """Reads on from random places in a dataset, whatever the actions."""

    def __init__(self, data: Chunk, seed: int) -> None:
        self._data, self._random = data, np.random.default_rng(seed)

    def __len__(self) -> int:
        return STREAMS

    def start(self) -> tuple[Tree, np.ndarray]:
        self._rows = self._random.choice(np.flatnonzero(self._data.first), STREAMS) - 1
        return self.step(np.empty(0))

    def step(self, actions: np.ndarray) -> tuple[Tree, np.ndarray]:
        self._rows = (self._rows + 1) % len(self._data.first)
        return jax.tree.map(lambda leaf: leaf[self._rows], self._data.obs), self._data.first[self._rows]


class Teacher:
    """The source's policy, greedy and exploring."""

    def __init__(self, source: SourceRun, actions: Actions, seed: int) -> None:
        self._policies = source.greedy, source.sampling(seed)
        self._actions = actions

    def label(self, streams: Streams, steps: int, student: Act | None = None) -> Examples:
        """Follows the student's actions if there is one, as in DAgger, and otherwise the source's samples."""
        return jax.tree.map(lambda *rows: np.stack(rows), *self._rows(streams, steps, student))

    def _rows(self, streams: Streams, steps: int, student: Act | None) -> Iterator[Examples]:
        obs, first = streams.start()
        for _ in range(max(2, steps // len(streams))):
            row = Examples(obs, first, *(self._act(policy, obs, first) for policy in self._policies))
            yield row
            obs, first = streams.step(student(obs, first) if student else row.sampled)

    def _act(self, policy: SavedPolicy, obs: Tree, first: np.ndarray) -> np.ndarray:
        """A source that knew only a dataset may have other dtypes, and other bounds to scale actions by."""
        blanks = policy.observations.empty(0)
        fields = [each.astype(blank.dtype) for each, blank in zip(jax.tree.leaves(obs), blanks, strict=True)]
        return self._actions.encode(policy.actions.decode(policy.act(fields, first)))
