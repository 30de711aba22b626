"""Saved policies: writing, loading, scoring and exporting them, and their episodes as a dataset or a video.

It may import `core`, and the folders from `report` downwards in the list in `launch/__init__.py`.
"""
