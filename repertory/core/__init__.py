"""The kit that agents are written with.

It has the `Agent` and `Chunk` contracts, the `Trainer`, and the networks, returns and settings that agents
share. Whatever a built-in agent uses, your agent may use. A name is public if it is in its module's
`__all__`, and the general-purpose ones can also be imported from here.

Names load on first use, so that `repertory --help` and `load_policy` do not spend time importing haiku, optax
and rlax. `__init__.pyi` lists the names, both for the lazy loader and for type checkers.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
