"""`repertory doctor`: what works on this machine, and how to get the rest."""

import importlib.metadata
import importlib.util
import platform
import shutil
import subprocess
import sys

import repertory
from repertory.launch.base import cores
from repertory.launch.runs import defaults

_DEVICES = """
import collections, jax
assert (jax.numpy.ones(2) + 1).sum() == 4
kinds = collections.Counter(device.device_kind for device in jax.devices())
print(", ".join(f"{count} x {kind}" for kind, count in kinds.items()))
"""
_REVERB = "import repertory.core.replay.reverb_service, repertory.launch.launchers.launchpad.program"
_EXTRAS = {"atari": ("ale_py", "cv2"), "datasets": ("h5py", "minari"), "video": ("av", "PIL", "pygame")}


def _try(code: str) -> tuple[bool, str]:
    """In another process, since a broken library may crash or hang. Gives its last line."""
    try:
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        return False, "it did not load in two minutes"
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return not done.returncode, lines[-1] if lines else ""


def _show(works: bool, name: str, detail: str) -> None:
    print(f"{'yes' if works else 'no':4} {name}{f': {detail}' if detail else ''}", flush=True)


def diagnose() -> bool:
    """Says whether anything can be trained at all."""
    jax = importlib.metadata.version("jax")
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    print(f"Repertory {repertory.__version__}, JAX {jax}, {system}, {cores.usable()} cores")
    works, devices = _try(_DEVICES)
    _show(works, "launcher inline", "" if works else f"JAX fails. {devices}")
    for name, installed, code, needs in (
        ("launchpad, with serve and join", defaults.has_launchpad(), _REVERB, defaults.LAUNCHPAD_NEEDS),
        ("ray", defaults.has_ray(), "import repertory.launch.launchers.ray.cluster", defaults.RAY_NEEDS),
    ):
        loads, detail = _try(code) if installed else (False, f"it {needs}")
        _show(loads, f"launcher {name}", "" if loads else detail)
    _show(works, "devices", devices if works else "")
    if works and devices.endswith("x cpu"):
        found = (
            "JAX does not see this machine's NVIDIA GPU. It"
            if shutil.which("nvidia-smi")
            else "an NVIDIA GPU"
        )
        _show(False, "accelerator", f"{found} needs its driver, and pip install '.[cuda]' in a clone")
    for extra, modules in _EXTRAS.items():
        there = all(map(importlib.util.find_spec, modules))
        _show(there, f"extra {extra}", "" if there else f"pip install '.[{extra}]' in a clone")
    return works
