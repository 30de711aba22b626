"""rlax and distrax, imported so that they neither load TensorFlow nor trip over it.

Both import tensorflow-probability, which loads TensorFlow where it is installed (seconds, and
hundreds of megabytes), and raises if Reverb's old TensorFlow was loaded first. Only its JAX half is
used, so TensorFlow is hidden for the length of the import.
"""

import sys

_loaded = sys.modules.get("tensorflow")
sys.modules["tensorflow"] = None  # type: ignore[assignment]
try:
    import distrax
    import rlax
finally:
    if _loaded is None:
        del sys.modules["tensorflow"]
    else:
        sys.modules["tensorflow"] = _loaded

__all__ = ["distrax", "rlax"]
