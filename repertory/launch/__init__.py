"""The launchers, their supervisor, and what a node does inside its process."""
