"""The machine and the process: cores, memory, accelerators, threads, files and the terminal.

It may import `core`, and nothing else of `launch`.
"""
