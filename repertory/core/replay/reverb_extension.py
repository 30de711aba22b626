"""Reverb's C++ server and client, loaded without TensorFlow's Python package.

`import reverb` imports all of TensorFlow, which costs each node 2 s and 280 MB. The extension behind
it needs only TensorFlow's shared library. Its Python wrappers also cost twice as much to write through,
and fetch one item for each round trip. The exact pin on Reverb is what makes going below them safe.
"""

import ctypes
import importlib.util
import sys
from pathlib import Path
from typing import Any

from repertory.core.replay import libpython


def _folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return Path(spec.origin).parent


def _load_extension() -> Any:
    # Under Reverb's own name for it, so that `import reverb`, before or after, shares the one copy.
    name = "reverb.libpybind"
    if name not in sys.modules:
        libpython.preload()
        ctypes.CDLL(str(_folder("tensorflow") / "libtensorflow_framework.so.2"))
        spec = importlib.util.spec_from_file_location(name, _folder("reverb") / "libpybind.so")
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


reverb = _load_extension()
