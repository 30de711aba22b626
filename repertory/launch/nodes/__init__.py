"""What a node does inside its process, and the typed messages that it sends to the supervisor.

It may import `core`, and the folders from `policies` downwards in the list in `launch/__init__.py`.
"""
