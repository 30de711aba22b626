"""A Ray on this machine alone, for one run. It listens on loopback, and makes no outside look-ups."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from repertory.launch.outcome import RunFailed
from repertory.launch.sweeper import sweeping

_START_SECONDS = 120
# It lasts until its input closes, which that does however the launcher ends.
_SCRIPT = """
import sys, ray
cpus, folder = int(sys.argv[1]), sys.argv[2]
context = ray.init("local", num_cpus=cpus, include_dashboard=False, log_to_driver=False, _temp_dir=folder)
print("address", context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


def quiet_environment(home: Path) -> dict[str, str]:
    """With usage statistics off, Ray still asks cloud metadata addresses where it is, unless HOME says."""
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def started(cpus: int, log: Path) -> Iterator[str]:
    """Gives its address. It has a session of its own, so that a signal to ours lets the run save first."""
    # Ray keeps sockets in there, whose paths must be short.
    folder = tempfile.mkdtemp(prefix="ray", dir="/tmp" if len(tempfile.gettempdir()) > 20 else None)
    environment = {**os.environ, **quiet_environment(Path(folder))}
    # An actor's class must be found as the launcher found it.
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with (
        open(log, "ab") as output,
        subprocess.Popen(
            [sys.executable, "-c", _SCRIPT, str(cpus), folder],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            start_new_session=True,
        ) as process,
        sweeping([folder]) as list_groups,
    ):
        list_groups([process.pid])
        timer = threading.Timer(_START_SECONDS, process.kill)
        timer.start()
        try:
            line = next((each for each in process.stdout or () if each.startswith(b"address ")), None)
        finally:
            timer.cancel()
        if line is None:
            raise RunFailed(f"Ray did not start. See {log}")
        yield line.split()[1].decode()
