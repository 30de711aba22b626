"""The HTML report on one run or several, which is made from the run folders alone.

It may import `core`, and the folders from `records` downwards in the list in `launch/__init__.py`.
"""
