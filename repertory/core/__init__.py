"""The kit that agents are written with, and the machinery that runs an agent.

The kit is the modules directly in this folder: the `Agent` and `Chunk` contracts, the `Trainer`, and the
networks, returns and settings that agents share. Whatever a built-in agent uses, your agent may use. A name
is public if it is in its module's `__all__`, and the general-purpose ones can also be imported from here.

Each part below may import only the parts that follow it, and none may import `repertory.agents` or
`repertory.launch`:

- `loops/`: the loops of the actor, the learner and the evaluator, and the run's metrics.
- `run/`: the plan and the array shapes of one experiment.
- `acting/`: running a policy on a batch of environments, and exporting it.
- `replay/`: the replay service, its two implementations, items and priorities.
- `storage/`: checkpoints and file formats.
- The kit. Its modules may import each other, but not in a circle.
- `compute/`: devices, precision, seeds and compilation.
- `envs/`: making and stepping environments, their spaces and action masks.
- `chunk.py` and `errors.py`: the two kit modules that every other part may import. So may any part import
  `activity.py`, by which slow work declares itself to a node's heartbeat.

Names load on first use, so that `repertory --help` and `load_policy` do not spend time importing haiku, optax
and rlax. `__init__.pyi` lists the names, both for the lazy loader and for type checkers.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
