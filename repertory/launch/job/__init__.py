"""A Job, which is all that a node needs as one value, and how names and settings become one.

It may import `core`, and the folders from `datasets` downwards in the list in `launch/__init__.py`.
"""
