"""The first code in a node's process: `python entry.py SCRIPT ARGUMENTS...`.

Before anything slow is imported, it asks Linux to kill the process if the launcher dies. On every system,
`runtime/cleanup.py` does that too. It also sets the launcher's import path, since the script's own folder
would otherwise shadow a user's `node.py`.
"""

import contextlib
import ctypes
import faulthandler
import gc
import json
import os
import runpy
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def allow_many_open_files() -> None:
    """Each actor that a process serves, or seed that it runs, takes a few. macOS allows 256 by default."""
    import resource  # Windows has none.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16) if hard > 0 else 10_240), hard)
        )


def run(arguments: list[str]) -> None:
    """Runs a script with its arguments."""
    die_with_parent()
    if os.getppid() != int(os.environ["REPERTORY_LAUNCHER_PID"]):
        sys.exit("The launcher is gone.")
    faulthandler.register(signal.SIGUSR2)  # The supervisor sends this to get a stuck node's stack.
    sys.path[:] = json.loads(os.environ["REPERTORY_PATH"])
    gc.set_threshold(20_000)  # Imports and tracing make many long-lived objects, so collect less often.
    from repertory.runtime import process_setup

    process_setup.preload_libpython()
    sys.argv[:] = arguments
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    run(sys.argv[1:])
