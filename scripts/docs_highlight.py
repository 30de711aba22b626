"""A MkDocs hook that lets mkdocstrings 1.0 work with pymdown-extensions 12.3.

There, `Highlight` requires the argument `md`, which mkdocstrings does not pass. The hook gives it a default.
Only the titles of code blocks use it, and the API pages have none. Delete this once mkdocstrings passes `md`.
"""

import inspect
from typing import Any

from pymdownx.highlight import Highlight


def on_startup(**_: Any) -> None:
    md = inspect.signature(Highlight).parameters.get("md")
    if md is not None and md.default is md.empty:
        Highlight.__init__.__defaults__ = (None, *Highlight.__init__.__defaults__)
