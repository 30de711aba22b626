"""Saved policies: writing, loading, scoring, filming and exporting them, and recording their episodes.

It may import `core`, and the folders from `report` downwards in the list in `launch/__init__.py`.
"""
