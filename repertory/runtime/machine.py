"""Keeps the launcher's process off the accelerator, where JAX would take memory that the learner needs."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import subprocess
from collections.abc import Iterator

from repertory.launch.base.command_line import python_running

_UNDO_CPU_ONLY = contextlib.ExitStack()


@functools.cache  # It reads the metadata of every installed package, and each command asks twice.
def has_plugin() -> bool:
    """Whether any of JAX's accelerator plug-ins is installed."""
    named = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    return named or bool(importlib.metadata.entry_points(group="jax_plugins"))


def learner_has_one() -> bool:
    """Whether a learner's process would find an accelerator. Only a process of its own may look for it."""
    if not has_plugin() or os.environ.get("JAX_PLATFORMS") == "cpu":
        return False
    look = python_running("import jax; print(jax.default_backend())")
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with contextlib.suppress(subprocess.SubprocessError):  # The learner will report what is wrong.
        found = subprocess.run(look, env=environment, capture_output=True, text=True, timeout=120, check=True)
        return found.stdout.split()[-1:] != ["cpu"]
    return False


def _skip_plugins() -> None:
    """JAX loads every plug-in, and with it CUDA's libraries, even when it is told to use only the CPU."""
    from jax._src import xla_bridge

    _UNDO_CPU_ONLY.callback(setattr, xla_bridge, "_plugins_registered", xla_bridge._plugins_registered)
    xla_bridge._plugins_registered = True


def skip_plugins_if_cpu_only() -> None:
    """For a node's process, which keeps to the CPU for good if its JAX_PLATFORMS says so."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        _skip_plugins()


@contextlib.contextmanager
def hidden_from_jax() -> Iterator[None]:
    """Makes JAX see only the CPU, until `allow`. It does nothing if JAX has already opened its devices."""
    with contextlib.ExitStack() as stack:
        if has_plugin():
            import jax
            import jax.extend.backend
            from jax._src import xla_bridge

            platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
            if platforms != "cpu" and not xla_bridge.backends_are_initialized():
                _UNDO_CPU_ONLY.callback(jax.extend.backend.clear_backends)
                _UNDO_CPU_ONLY.callback(jax.config.update, "jax_platforms", platforms)
                jax.config.update("jax_platforms", "cpu")
                _skip_plugins()
                stack.callback(allow)
        yield


def allow() -> None:
    """Lets JAX see the accelerator again, because the learner will run in this process."""
    _UNDO_CPU_ONLY.close()
