"""`repertory sweep`: a run for each seed of each point in a grid of settings.

`grid.py` lays the runs out, `sweeping.py` works through them, and `workers.py` gives each batch of them a
process, whose code is `worker_main.py`. It may import the rest of `runs`, and what that may import.
"""
