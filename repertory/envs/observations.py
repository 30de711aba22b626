"""Checks an environment's observations against their space, and converts them to what agents see."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.chunk import Array, Tree
from repertory.core.spaces import UnscaledImage, is_float_image


class BadObservation(ValueError):
    """An observation does not fit its space."""


def _as_seen(space: Any, scale_images: bool) -> spaces.Space:
    if not isinstance(space, spaces.Box):
        return nested.from_zero(space)
    dtype: Any = space.low.dtype.newbyteorder("=")
    if dtype.kind == "b":
        dtype = np.int8
    elif dtype.kind == "f":
        dtype = np.float32
    elif dtype.itemsize >= 4:  # JAX has no 64-bit arrays by default.
        fits = space.low.min(initial=0) >= -(2**31) and space.high.max(initial=0) < 2**31
        dtype = np.int32 if fits else np.float32
    kind = UnscaledImage if is_float_image(space) and not scale_images else spaces.Box
    with np.errstate(over="ignore"):
        return kind(space.low.astype(dtype), space.high.astype(dtype), space.shape, dtype)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class _Field:
    """One leaf of an observation space."""

    def __init__(self, path: nested.Path, own: Any, seen: Any, checks_range: bool) -> None:
        self.path, self.name, self._own = path, nested.field_name(path), own
        self.shape, self.dtype = seen.shape, seen.dtype
        self._checks_range = checks_range
        self._is_discrete = isinstance(own, spaces.Discrete | spaces.MultiDiscrete)
        self._sizes: Any = own.n if isinstance(own, spaces.Discrete) else getattr(own, "nvec", None)
        self._choices = range(own.start, own.start + own.n) if isinstance(own, spaces.Discrete) else range(0)

    def pick(self, observation: Any) -> Any:
        try:
            return nested.pick(observation, self.path)
        except (LookupError, TypeError):
            raise BadObservation(f"{self.name} is missing.") from None

    def convert(self, value: Any, batch: tuple[int, ...]) -> Any:
        """The value as agents see it. Only dimensions of size 1 may differ, so nothing is broadcast."""
        if type(value) in (int, np.int64) and not batch and int(value) in self._choices:
            return value - self._choices.start
        array = self._as_numbers(value)
        if array.shape != (shape := batch + self.shape):
            self.check_shape(array.shape, batch)
            array = array.reshape(shape)
        if self._is_discrete:
            counted = array - self._own.start
            fits = (counted >= 0) & (counted < self._sizes) & (counted % 1 == 0)
            if self._checks_range and not np.all(fits):
                raise self._misfit(array, "is outside")
            return counted
        # A value may be beyond a Box's bounds, but not so far that its integer type would wrap it around.
        if self.dtype.kind != "f" and array.size and not np.can_cast(array.dtype, self.dtype):
            limits = np.iinfo(self.dtype)
            if not (limits.min - 1 < float(array.min()) and float(array.max()) < limits.max + 1):
                raise self._misfit(array, "does not fit the dtype of")
        return array

    def convert_traced(self, array: Array, unused: Array) -> tuple[Array, Array]:
        """Does what `convert` does, under jit. It also says whether all rows fit, but for `unused` ones."""
        counted = array - self._own.start if self._is_discrete else array
        converted = counted.astype(self.dtype)
        if self.dtype.kind == "f":
            return converted, np.True_
        fits = converted == counted
        if self._is_discrete:
            fits &= (counted >= 0) & (counted < self._sizes)
        return converted, (fits.reshape(len(fits), -1).all(1) | unused).all()

    def check_shape(self, shape: tuple[int, ...], batch: tuple[int, ...] = ()) -> None:
        if _without_ones(shape) != _without_ones(batch + self.shape):
            raise self.wrong_shape(shape, batch)

    def wrong_shape(self, shape: tuple[int, ...], batch: tuple[int, ...] = ()) -> BadObservation:
        stacked = f", and so a batch of {batch[0]} has {batch + self.shape}" if batch else ""
        return BadObservation(f"{self.name} has shape {shape}, where its space has {self.shape}{stacked}.")

    def _as_numbers(self, value: Any) -> np.ndarray:
        try:
            array = np.asarray(value)
            return array if array.dtype.kind in "biuf" else array.astype(float)
        except (TypeError, ValueError):
            raise BadObservation(
                f"{self.name} is a {type(value).__name__} that is not an array of numbers, "
                f"and its space is {nested.describe(self._own)}."
            ) from None

    def _misfit(self, array: np.ndarray, problem: str) -> BadObservation:
        shown = np.array2string(array.ravel() if array.ndim else array, threshold=8, max_line_width=999)
        return BadObservation(
            f"{self.name} is {shown}, which {problem} its space, {nested.describe(self._own)}."
        )


class Observations:
    """Turns an environment's observations into arrays of at most 32 bits, with discrete values from 0.

    `own` is the environment's space, and `seen` is the space that agents see. A field is one leaf of it.
    Without `checks_range`, a discrete value may lie outside its space, and then has a one-hot of zeros.
    """

    def __init__(self, space: spaces.Space, scale_images: bool = True, checks_range: bool = True) -> None:
        nested.check_supported(space, "observation")
        self.own, self._checks_range = space, checks_range
        self.seen = nested.as_space(nested.map_space(lambda leaf: _as_seen(leaf, scale_images), space))
        self._fields = [
            _Field(path, own, seen, checks_range)
            for (path, own), (_, seen) in zip(nested.leaves(space), nested.leaves(self.seen), strict=True)
        ]
        is_one_float_box = isinstance(space, spaces.Box) and self._fields[0].dtype.kind == "f"
        self._float_box_shape = space.shape if is_one_float_box else False

    def part(self, key: str) -> "Observations":
        """The same for one key of a Dict."""
        return Observations(self.own[key], checks_range=self._checks_range)  # type: ignore[index]

    def empty(self, count: int) -> list[np.ndarray]:
        """Allocates one array for each field, with room for `count` observations."""
        return [np.zeros((count, *field.shape), field.dtype) for field in self._fields]

    def write(self, arrays: Sequence[np.ndarray], row: int, observation: Any, terminal: bool = False) -> None:
        """Copies an observation into `arrays`, or raises BadObservation. The env may reuse its buffers.

        No target uses a `terminal` observation, so that may be any placeholder, and is then stored as zeros.
        """
        if type(observation) is np.ndarray and observation.shape == self._float_box_shape:
            arrays[0][row] = observation
            return
        try:
            for array, field in zip(arrays, self._fields):  # noqa: B905 (strict is slower)
                array[row] = field.convert(field.pick(observation), ())
        except BadObservation:
            if not terminal:
                raise
            for array in arrays:
                array[row] = 0

    def write_batch(self, arrays: Sequence[np.ndarray], observations: Any) -> None:
        """Copies stacked observations into `arrays`, one for each of their rows, or raises BadObservation."""
        for array, field in zip(arrays, self._fields, strict=True):
            array[...] = field.convert(field.pick(observations), array.shape[:1])

    def convert(self, observation: Any, batch: tuple[int, ...] = ()) -> list[np.ndarray]:
        """New arrays for one observation, as a batch of one, or for `batch` stacked ones."""
        arrays = self.empty(batch[0] if batch else 1)
        for array, field in zip(arrays, self._fields, strict=True):
            array[...] = field.convert(field.pick(observation), batch)
        return arrays

    def check_shapes(self, observation: Any) -> None:
        """Raises BadObservation unless one observation has every field, in its shape. It reads no value."""
        for field in self._fields:
            field.check_shape(getattr(field.pick(observation), "shape", (-1,)))

    def convert_traced(self, observations: Tree, terminal: Array) -> tuple[Tree, dict[str, Array]]:
        """Converts stacked observations under jit. It also gives, by field, whether they fit their space."""
        converted = {
            each.name: each.convert_traced(each.pick(observations), terminal) for each in self._fields
        }
        arrays, fits = zip(*converted.values(), strict=True)
        return self.nest(arrays), dict(zip(converted, fits, strict=True))

    def nest(self, arrays: Sequence[np.ndarray]) -> Tree:
        """Arranges a flat list of fields in the Dict and Tuple structure of the space."""
        return nested.nest(self.own, arrays)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        """Returns () for one observation and (N,) for N stacked ones, or else raises BadObservation."""
        found = set()
        for field in self._fields:
            actual = np.shape(field.pick(observation))
            if actual and actual[1:] == field.shape:
                found.add(actual[:1])
            elif _without_ones(actual) == _without_ones(field.shape):
                found.add(())
            else:
                raise field.wrong_shape(actual)
        if len(found) > 1:
            raise BadObservation(f"The observation's fields have different batch sizes: {sorted(found)}.")
        return found.pop()
