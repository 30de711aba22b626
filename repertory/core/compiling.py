"""Compiling in another thread. XLA takes seconds over an update, on one core and without Python's lock."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from repertory.core.chunk import Tree


class Meanwhile:
    """A jitted function for arguments of these shapes. It is traced at once, so its own errors come here."""

    def __init__(self, jitted: Any, *shapes: Tree) -> None:
        lowered = None if jax.config.jax_disable_jit else jitted.lower(*shapes)  # type: ignore[attr-defined]
        pool = ThreadPoolExecutor(1, "compiler")
        self._future = pool.submit(lambda: jitted if lowered is None else lowered.compile())
        pool.shutdown(wait=False)

    def ready(self) -> Any:
        """The compiled function, once there is one."""
        return self._future.result()
