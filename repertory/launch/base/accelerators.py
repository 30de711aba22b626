"""Keeps the launcher's own process off the accelerator, where JAX would take memory from the learner."""

import contextlib
import functools
import importlib.metadata
import importlib.util
from collections.abc import Iterator

_AWAY = contextlib.ExitStack()


@functools.cache  # It reads every installed package's metadata, and a command asks twice.
def has_plugin() -> bool:
    """Whether JAX could find an accelerator at all."""
    named = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    return named or bool(importlib.metadata.entry_points(group="jax_plugins"))


@contextlib.contextmanager
def kept_away() -> Iterator[None]:
    """Inside it JAX finds only the CPU, until `allow`. It is too late where the caller has used JAX."""
    with contextlib.ExitStack() as stack:
        if has_plugin():
            import jax
            import jax.extend.backend
            from jax._src import xla_bridge

            platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
            if platforms != "cpu" and not xla_bridge.backends_are_initialized():
                _AWAY.callback(jax.extend.backend.clear_backends)
                _AWAY.callback(jax.config.update, "jax_platforms", platforms)
                jax.config.update("jax_platforms", "cpu")
                stack.callback(allow)
        yield


def allow() -> None:
    """For a process that is to be the learner itself."""
    _AWAY.close()
