"""The compilation cache outlives a process that was killed while it wrote there."""

import os

import harness
import pytest

COMPILE = """
import os, sys
from repertory.runtime import process_setup
os.environ.update(process_setup.compile_cache_environment())
import jax
for size in sys.argv[1:]:
    jax.jit(lambda: jax.numpy.arange(int(size)))()
"""


@pytest.mark.oldest
def test_an_entry_with_no_atime_file_does_not_stop_later_writes(tmp_path):
    variables = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    variables.update(XDG_CACHE_HOME=str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")

    def entries_after_compiling(*sizes):
        done = harness.python("-c", COMPILE, *sizes, env=variables)
        assert done.returncode == 0 and "compilation cache" not in done.stderr, done.stderr
        return set(tmp_path.glob("repertory/jax/*-cache"))

    unfinished, whole = before = entries_after_compiling(1, 2)
    unfinished.with_name(unfinished.name.removesuffix("cache") + "atime").unlink()
    after = entries_after_compiling(3)
    assert after - before and after & before == {whole}
