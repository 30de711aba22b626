"""The HTML report on one run or several. It is made only from the files in the run folders.

This folder may import `core`, and the folders from `records` downwards in the list in `launch/__init__.py`.
"""
