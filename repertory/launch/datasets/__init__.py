"""Reads users' datasets, checks them, and converts them to the Chunk format that actors produce.

A new file format belongs in `dataset_files.py`. This folder may import `core`, and the folders from `lookup`
downwards in the list in `launch/__init__.py`.
"""
