"""`repertory sweep` and `repertory tune`: many runs, each with settings of its own.

For a sweep, `grid.py` lays the runs out and `sweeping.py` works through them. For a study, `study.py` draws
them from a `search_space.py`, and `tuning.py` works through them. Both use `pool.py`, which gives each batch
of runs a supervised process, whose code is `worker_main.py`. It may import the rest of `runs`, and what that
may import.
"""
