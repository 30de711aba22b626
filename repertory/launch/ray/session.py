"""Makes this process a Ray driver for one run, on an existing cluster or on a Ray that it starts here."""

import contextlib
import faulthandler
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from repertory.core.errors import UsageError, one_line
from repertory.runtime.cleanup import cleanup_after_exit, make_private_folder
from repertory.runtime.console import python_running
from repertory.settings import fields
from repertory.store.result import RunFailed

_START_SECONDS = 120
_SOCKET_NAME_BYTES = 72  # As in `ray/session_DATE_TIME_MICROSECONDS_PID/sockets/plasma_store`.
# This script holds a local Ray until its input closes, which happens however the launcher ends.
_SCRIPT = """
import sys, ray
context = ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False, _temp_dir=sys.argv[1])
print("address", context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


def check_cluster(address: str) -> None:
    """Refuses an address at which nothing answers. Ray itself would keep trying for minutes."""
    if address != "auto" and not ray.is_initialized():
        try:
            socket.create_connection(fields.split_address(address), timeout=5).close()
        except (OSError, UnicodeError) as error:
            raise UsageError(f"No Ray cluster answers at {address}. {one_line(error)}") from error


def _restore_handlers(handlers: dict[signal.Signals, Any]) -> None:
    with contextlib.suppress(ValueError, TypeError):  # Outside the main thread, Ray has set none.
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def connected_to(address: str) -> Iterator[None]:
    """Connects to a cluster, and puts back the signal handlers that Ray replaces."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    dumps = faulthandler.is_enabled()
    try:
        try:
            ray.init(address, configure_logging=False, log_to_driver=False)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise UsageError(f"Cannot join the Ray cluster at {address}. {one_line(error)}") from error
        _restore_handlers(handlers)
        yield
    finally:
        ray.shutdown()
        _restore_handlers(handlers)
        if not dumps:
            faulthandler.disable()


def _restore_environment(saved: dict[str, str]) -> None:
    """Also undoes what Ray itself has set, which would mislead the next run in this process."""
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


def _reread_token() -> None:
    """Ray reads its authentication variables only once, unless its caches are cleared."""
    native: Any = ray._raylet
    native.Config.initialize("")
    native.AuthenticationTokenLoader.instance().reset_cache()


def _start(folder: str, log: Path, stack: contextlib.ExitStack) -> str:
    """Starts Ray and returns its address. It gets its own session, so that Ctrl-C lets the run save first."""
    # Even with usage statistics off, Ray queries cloud metadata addresses unless this file is in HOME.
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # Workers import NodeActor.
    with open(log, "ab") as output:
        process = subprocess.Popen(
            # Ray lets every user write to its own folder, so that has to be inside the private one.
            [*python_running(_SCRIPT), os.path.join(folder, "ray")],
            env={**os.environ, "HOME": folder, "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            start_new_session=True,
        )
    stack.enter_context(process)
    stack.enter_context(cleanup_after_exit([folder]))([process.pid])
    timer = threading.Timer(_START_SECONDS, process.kill)
    timer.start()
    try:
        line = next((each for each in process.stdout or () if each.startswith(b"address ")), None)
    finally:
        timer.cancel()
    if line is None:
        raise RunFailed(f"Ray did not start. See {log}")
    return line.split()[1].decode()


@contextlib.contextmanager
def local_ray(log: Path) -> Iterator[None]:
    """Starts a Ray that listens on loopback, admits only this run's token, and contacts no other host."""
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    variables.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    with contextlib.ExitStack() as stack:
        stack.callback(_reread_token)
        stack.callback(_restore_environment, dict(os.environ))
        os.environ.update(variables)
        _reread_token()
        # Ray read that last variable into a constant on import. While on, it seeks an outward address.
        constants: Any = ray._private.ray_constants
        stack.callback(setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER)
        constants.ENABLE_RAY_CLUSTER = False
        with connected_to(_start(make_private_folder(_SOCKET_NAME_BYTES), log, stack)):
            yield
