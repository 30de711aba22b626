"""Replay: the service's interface, its implementations on Reverb and in memory, and a ring on the device."""
