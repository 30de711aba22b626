"""Reading users' datasets, checking them, and laying them out as actors lay out experience.

A new file format belongs in `dataset_files.py`. It may import `core`, and the folders from `lookup` downwards
in the list in `launch/__init__.py`.
"""
