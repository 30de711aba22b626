"""Starting and watching nodes, restarting them, and returning to a checkpoint."""
