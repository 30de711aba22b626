"""Independent seeds for every part of a run, all derived from the run's one seed."""

import contextlib
import random
import zlib
from collections.abc import Callable, Iterator

import numpy as np


def derive(seed: int, *names: int | str) -> int:
    """Returns a 31-bit seed, which every environment accepts, for the part of the run that `names` identify.

    It is hashed, so runs with seeds 0 and 1 share no random streams.
    """
    words = [zlib.crc32(name.encode()) if isinstance(name, str) else name for name in names]
    return int(np.random.SeedSequence(seed, spawn_key=words).generate_state(1)[0] >> 1)


def seed_global_generators(seed: int, *names: int | str) -> None:
    """Seeds Python's and NumPy's global generators, from which users' code often draws."""
    random.seed(derive(seed, *names, "python"))
    np.random.seed(derive(seed, *names, "numpy"))


def _states() -> tuple[object, ...]:
    _, words, *place = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), *place


@contextlib.contextmanager
def global_generators(seed: int, *names: int | str) -> Iterator[Callable[[], bool]]:
    """Seeds the global generators for a `with` block, and then puts the caller's own states back.

    It gives a function that says whether the block has drawn from either so far.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    seed_global_generators(seed, *names)
    seeded = _states()
    try:
        yield lambda: _states() != seeded
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def importing() -> contextlib.AbstractContextManager[object]:
    """Gives a module that draws random numbers as it is imported the same ones in every process."""
    return global_generators(0, "import")


def random_key(seed: int, *names: int | str) -> np.ndarray:
    """A raw JAX key, made without touching a device."""
    return np.array([derive(seed, *names, 0), derive(seed, *names, 1)], np.uint32)
