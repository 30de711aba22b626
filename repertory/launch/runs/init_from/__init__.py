"""`--init-from`: a new run that starts from another run's networks.

`source_run.py` reads that run, and `adopting.py` takes over its settings. `starting.py` then makes the first
state, with `copying.py` and, where the policies differ in form, with `fitting.py`. That state is the new
run's first checkpoint, so no launcher knows of any of this. `job/fine_tuning.py` limits how far the
policy then moves. This folder may import the rest of `runs`, and what that may import.
"""
