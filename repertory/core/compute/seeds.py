"""Independent seeds for every part of a run, all derived from the run's one seed."""

import zlib

import numpy as np


def derive(seed: int, *names: int | str) -> int:
    """Returns a 31-bit seed, which every environment accepts, for the part of the run that `names` identify.

    It is hashed, so runs with seeds 0 and 1 share no random streams.
    """
    words = [zlib.crc32(name.encode()) if isinstance(name, str) else name for name in names]
    return int(np.random.SeedSequence(seed, spawn_key=words).generate_state(1)[0] >> 1)


def random_key(seed: int, *names: int | str) -> np.ndarray:
    """A raw JAX key, made without touching a device."""
    return np.array([derive(seed, *names, 0), derive(seed, *names, 1)], np.uint32)
