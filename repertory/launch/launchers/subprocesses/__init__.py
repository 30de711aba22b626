"""Nodes as child processes of the launcher's process, for any launcher that needs them.

It may import no launcher.
"""
