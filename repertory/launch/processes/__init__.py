"""The processes launcher: each node is a child process, and replay is reached through shared memory."""
