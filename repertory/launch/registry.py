"""The interface of a launcher, and the list of them all.

To add a launcher, write a module with `check` and `run`, list it here, and add its name to
`RunSettings.launcher`. A launcher that has processes also writes a `Spawner`, and leaves all watching and
restarting to `RunSupervisor`. This module imports no launcher until it is needed, and never JAX.
"""

import dataclasses
import importlib.util
import os
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from repertory.job.job import Job
    from repertory.launch.supervision.run_supervisor import Launch


class LauncherModule(Protocol):
    """The two functions that a launcher's module has. The compiled one also has `run_together`."""

    def check(self, job: "Job") -> None:
        """Raises UsageError if this launcher cannot run the job. Nothing has been started or written yet."""

    def run(self, launch: "Launch") -> None:
        """Returns when the run has finished or has been stopped, and raises RunFailed if it cannot go on."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launcher:
    """What can be known about a launcher without importing it.

    Attributes:
        module: the name of its module, within `repertory.launch`.
        in_process: whether every node runs in the caller's process.
        packages: the packages that must be installed for it.
        requirement: how to get those, as a phrase to follow the word "It".
        own_settings: the run settings that only this launcher serves.
        has_inference_server: whether it has `--inference learner`.
    """

    module: str
    in_process: bool = False
    packages: tuple[str, ...] = ()
    requirement: str = ""
    own_settings: tuple[str, ...] = ()
    has_inference_server: bool = False

    def load(self) -> LauncherModule:
        return cast(LauncherModule, importlib.import_module(f"repertory.launch.{self.module}"))

    def is_installed(self) -> bool:
        """A launcher that has processes also needs a Unix, for its signals and its process groups."""
        return (self.in_process or os.name == "posix") and all(
            importlib.util.find_spec(name) for name in self.packages
        )


LAUNCHERS = {
    "compiled": Launcher(module="compiled", in_process=True),
    "inline": Launcher(module="inline", in_process=True),
    "launchpad": Launcher(
        module="launchpad.program",
        packages=("launchpad", "reverb"),
        requirement=(
            "needs Python 3.10 on Linux x86-64, where installing Repertory brings Launchpad and Reverb"
        ),
        own_settings=("replay_process", "port", "key", "replay_host"),
    ),
    "processes": Launcher(
        module="processes.launcher", requirement="needs Linux or macOS", has_inference_server=True
    ),
    "ray": Launcher(
        module="ray.cluster",
        packages=("ray",),
        requirement="needs the extra `ray`, on Linux or macOS: pip install '.[ray]' in a clone",
        own_settings=("ray_address",),
    ),
}
