"""Seconds and peak memory to check and lay out a flat dataset with Pendulum's shapes.

python benchmarks/dataset_load.py
"""

import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box
from runs import print_row

from repertory.core import Dataset
from repertory.data.datasets import convert, dataset_files
from repertory.data.datasets.sampler import DatasetSampler
from repertory.envs.spec import EnvSpec


def main() -> None:
    print_row("steps", "file", "seconds", "peak memory")
    print_row(*["---"] * 4)
    env_info, random = EnvSpec(None, Box(-8, 8, (3,)), Box(-2, 2, (1,))), np.random.default_rng(0)
    for steps in (10**5, 10**6, 10**7):
        with tempfile.TemporaryDirectory() as folder:
            file, shapes = Path(folder, "data.npz"), {"observations": (3,), "actions": (1,), "rewards": ()}
            arrays = {name: random.random((steps, *shape), np.float32) for name, shape in shapes.items()}
            np.savez(file, **arrays, terminals=np.zeros(steps, bool), timeouts=np.arange(steps) % 200 == 199)
            tracemalloc.start()
            start = time.perf_counter()
            with dataset_files.opened(file) as columns:
                DatasetSampler(
                    convert.to_chunk(columns, env_info, ["rewards"]), {"data": Dataset()}, 0, 0.1
                ).draw(0, 1)
            seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print_row(
                f"{steps:,}", f"{file.stat().st_size / 1e6:.0f} MB", f"{seconds:.2f}", f"{peak / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main()
