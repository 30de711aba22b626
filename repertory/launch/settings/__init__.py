"""The settings of a run, and how flags, keywords and TOML files are checked and applied.

A new flag of `train` is a field in `run_settings.py`. It may import `core` and `base`.
"""
