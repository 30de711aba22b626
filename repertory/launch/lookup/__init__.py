"""From the names that users type to agents, add-ons and environments, and back.

`catalogue.py` lists the built-in agents, and `inspect_env.py` tries an environment before a run. It may
import `core`, and the folders from `settings` downwards in the list in `launch/__init__.py`.
"""
