"""The built-in agents and add-ons, one file for each algorithm.

Each module offers a `Config`, its losses, and `make_agent` or `add_on`. They use only the public kit of
`repertory.core`, so a copy of any file works as your own agent.
"""
