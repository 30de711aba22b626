"""The command line, settings, the run folder and the launchers. Nothing in here is public."""
