"""Samples a dataset for the learner: windows in shuffled epochs, with a fraction held out for validation."""

import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.agent import Agent, datasets
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.errors import UsageError
from repertory.core.sources import RUNNING_RETURN, Dataset, next_running_return
from repertory.runtime import seeds
from repertory.runtime.nodes import Activity, doing

_PARTS = 20
_MAX_VALIDATION_STEPS = 20_000  # The most held-out steps that one validation scores.


def _held_out(data: Chunk, share: float, seed: int) -> np.ndarray:
    """Returns a flag for each row that is held out for validation.

    Whole episodes are held out, because the steps of one episode resemble each other. Data with few episodes
    is cut into equal contiguous parts instead.
    """
    part = np.cumsum(data.first[:-1]) - 1
    if part[-1] + 1 < _PARTS / 2:
        part = np.arange(len(part)) * min(_PARTS, len(part)) // len(part)
    count = part[-1] + 1
    chosen = np.random.default_rng(seed).permutation(count) < min(count - 1, max(1, round(share * count)))
    return chosen[part] & (share > 0)


def _running_returns(data: Chunk, discount: float) -> np.ndarray:
    steps = zip(data.first[:-1].tolist(), data.reward.tolist(), strict=True)
    totals = itertools.accumulate(
        steps, lambda total, step: next_running_return(total, step[0], step[1], discount), initial=0.0
    )
    return np.fromiter(totals, np.float32)[1:]


class DatasetSampler:
    """A batch depends only on the seed and the update count, so a resumed run continues where it stopped.

    Attributes:
        data: the whole dataset, as one sequence.
        validation: by source, [batches, batch, ...] held-out windows. Empty where none are held out.
    """

    def __init__(self, data: Chunk, sources: Mapping[str, Dataset], seed: int, validation: float) -> None:
        """`data` is one long sequence, with no batch dimension. `validation` is the fraction to hold out."""
        discounts = {each.running_return for each in sources.values() if each.running_return is not None}
        data = data._replace(extras={each: _running_returns(data, each) for each in discounts})
        self.data, self._sources, self._seed = data, sources, seed
        self._held = _held_out(data, validation, seeds.derive(seed, "validation"))
        self._kept = ~self._held
        self._starts = {name: self._find_starts(source, held=False) for name, source in sources.items()}
        self._orders: dict[str, tuple[int, np.ndarray]] = {}
        if not all(map(len, self._starts.values())):
            raise UsageError("The dataset is too small to hold any of it out. Set validation to 0.")
        self.validation = self._validation_batches()

    def updates_per_epoch(self, name: str) -> float:
        return len(self._starts[name]) / self._sources[name].batch

    def draw(self, done: int, updates: int) -> dict[str, Chunk]:
        """By source, [updates, batch, ...] windows for the updates that follow the first `done`."""
        drawn = {}
        for name, source in self._sources.items():
            places = np.arange(done * source.batch, (done + updates) * source.batch)
            epochs, places = np.divmod(places, len(self._starts[name]))
            starts = [self._order(name, int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
            drawn[name] = self._cut(np.concatenate(starts).reshape(updates, -1), source, held=False)
        return drawn

    def for_device(self) -> Tree:
        """The arrays that `draw_on_device` needs."""
        return self.data, self._held, self._starts

    def _find_starts(self, source: Dataset, held: bool) -> np.ndarray:
        real = np.flatnonzero(~self.data.first[1:] & (self._held == held))
        return real[:: source.stride]

    def _order(self, name: str, epoch: int) -> np.ndarray:
        if self._orders.get(name, (None,))[0] != epoch:
            random = np.random.default_rng(seeds.derive(self._seed, "epoch", name, epoch))
            with doing(Activity.LOADING):
                self._orders[name] = epoch, random.permutation(self._starts[name])
        return self._orders[name][1]

    def _validation_batches(self) -> dict[str, Chunk]:
        starts = {name: self._find_starts(source, held=True) for name, source in self._sources.items()}
        if not all(map(len, starts.values())):
            return {}
        name, main = next(iter(self._sources.items()))
        batches = -(-min(len(starts[name]), max(1, _MAX_VALIDATION_STEPS // main.length)) // main.batch)
        random = np.random.default_rng(seeds.derive(self._seed, "validation", "order"))
        return {
            name: self._cut(np.resize(random.permutation(starts[name]), (batches, each.batch)), each, True)
            for name, each in self._sources.items()
        }

    def _cut(self, starts: np.ndarray, source: Dataset, held: bool) -> Chunk:
        """Cuts the source's windows at the rows `starts`, from the held-out or the training data."""
        return _windows(self.data, self._kept if held else self._held, starts, source)


def _windows(data: Chunk, excluded: Array, starts: Array, source: Dataset) -> Chunk:
    """It serves NumPy arrays and JAX's alike. `excluded` flags the rows that the windows may not use."""
    xp = np if isinstance(starts, np.ndarray) else jnp
    rows, last = starts[..., None] + np.arange(source.length + 1), len(data.reward)
    seen, steps = xp.minimum(rows, last), xp.minimum(rows[..., :-1], last - 1)
    # A window that runs past the end of the data, or across the split, is padded with zero-weight steps.
    first = data.first[seen] | (rows > last)
    first = xp.concatenate([first[..., :1], first[..., 1:] | excluded[steps]], axis=-1)
    discount = source.running_return
    return Chunk(
        obs=jax.tree.map(lambda leaf: leaf[seen], data.obs),
        first=first,
        action=data.action[steps],
        reward=data.reward[steps],
        terminal=data.terminal[steps],
        extras=() if discount is None else {RUNNING_RETURN: data.extras[discount][steps]},
        weight=(~first[..., 1:]).astype(np.float32),
        carry=None,
        info={key: values[steps] for key, values in data.info.items()},
    )


def draw_on_device(arrays: Tree, agent: Agent, updates: int, key: Array) -> dict[str, Chunk]:
    """Does what `DatasetSampler.draw` does, under jit and with replacement. `arrays` is from `for_device`."""
    drawn = {}
    for index, (name, source) in enumerate(datasets(agent).items()):
        data, held, starts = arrays
        picks = jax.random.choice(jax.random.fold_in(key, index), starts[name], (updates, source.batch))
        drawn[name] = _windows(data, held, picks, source)
    return drawn
