"""The launchpad launcher, on Reverb, and runs on several hosts: `serve`, `join` and `replay`."""
