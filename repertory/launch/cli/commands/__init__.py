"""One module for each subcommand. It may import anything but `dispatch.py`."""
