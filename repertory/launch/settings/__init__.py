"""The settings of a run, and how flags, keywords and TOML files are checked and applied.

To add a flag to `train`, add a field in `run_settings.py`. This folder may import `core` and `base`.
"""
