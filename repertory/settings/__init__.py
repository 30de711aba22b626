"""The settings of a run, from flags, keywords, presets and files."""
