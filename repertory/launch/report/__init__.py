"""Reports on one run or several: a web page, figures and tables, made only from the runs' files.

This folder may import `core`, and the folders from `records` downwards in the list in `launch/__init__.py`.
"""
