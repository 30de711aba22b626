"""From names and settings to a Job, which is all that a node needs, and to the Agent that it builds."""
