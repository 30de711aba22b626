"""What a node does inside its process, and its messages to the supervisor."""
