"""rlax and distrax, imported in a way that neither loads TensorFlow nor fails because of it.

Both import tensorflow-probability. That loads TensorFlow if it is installed, which takes seconds and hundreds
of megabytes, and it raises an error if Reverb's old TensorFlow was loaded first. Only its JAX backend is
used, so TensorFlow is hidden during the import.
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
