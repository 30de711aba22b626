"""Repertory's version, in a module of its own so that any other module may import it."""

VERSION = "0.1.0"
