"""Reverb's C++ server and client, loaded without TensorFlow's Python package.

`import reverb` imports all of TensorFlow, which costs each node 2 s and 280 MB. The C++ extension needs only
TensorFlow's shared library. Reverb's Python wrappers also double the cost of writing, and fetch only one item
for each round trip. Bypassing them is safe because Reverb's version is pinned exactly.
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
    # Use Reverb's own module name, so that an `import reverb`, before or after, shares this copy.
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
