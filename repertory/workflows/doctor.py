"""`repertory doctor`: what works on this machine, and how to get the rest."""

import importlib.metadata
import importlib.util
import platform
import shutil
import subprocess

from repertory.launch.registry import LAUNCHERS
from repertory.runtime import machine
from repertory.runtime.console import python_running
from repertory.version import VERSION

_DEVICES = """
import collections, jax
assert (jax.numpy.ones(2) + 1).sum() == 4
kinds = collections.Counter(device.device_kind for device in jax.devices())
print(", ".join(f"{count} x {kind}" for kind, count in kinds.items()))
"""
_LOAD_LAUNCHER = "from repertory.launch.registry import LAUNCHERS; LAUNCHERS[{!r}].load()"
_LOAD_REVERB = "; from repertory.data.replay import reverb_service, reverb_extension as e; e.check()"
_EXTRAS = {
    "atari": ("ale_py", "cv2"),
    "envpool": ("envpool",),
    "jax-envs": ("gymnax",),
    "mujoco": ("mujoco",),
    "multi-agent": ("pettingzoo",),
    "flax": ("flax",),
    "onnx": ("jax2onnx",),
    "tune": ("optuna",),
    "datasets": ("h5py", "minari"),
    "video": ("av", "PIL", "pygame"),
}


def _try(code: str) -> tuple[bool, str]:
    """Runs code in another process, where it may crash or hang. Gives its success and its last line."""
    try:
        done = subprocess.run(python_running(code), capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        return False, "it did not load in two minutes"
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return not done.returncode, lines[-1] if lines else ""


def _show(works: bool, name: str, detail: str) -> None:
    print(f"{'yes' if works else 'no':4} {name}{f': {detail}' if detail else ''}", flush=True)


def diagnose() -> bool:
    """Prints what works, and returns whether anything can be trained at all."""
    jax = importlib.metadata.version("jax")
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    print(f"Repertory {VERSION}, JAX {jax}, {system}, {machine.usable_cores()} cores")
    works, devices = _try(_DEVICES)
    for name, launcher in LAUNCHERS.items():
        if launcher.in_process:
            loads, problem = works, f"JAX fails. {devices}"
        elif launcher.is_installed():
            loads, problem = _try(
                _LOAD_LAUNCHER.format(name) + _LOAD_REVERB * ("reverb" in launcher.packages)
            )
        else:
            loads, problem = False, f"it {launcher.requirement}"
        also = ", with serve and join" if "port" in launcher.own_settings else ""
        _show(loads, f"launcher {name}{also}", "" if loads else problem)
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
