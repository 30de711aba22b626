"""What a run writes about itself: its folder, metrics, result, progress display and TensorBoard events.

A new place to send metrics belongs here. The metrics themselves come from `loops/metrics.py`. It may
import `core`, and the folders from `job` downwards in the list in `launch/__init__.py`.
"""
