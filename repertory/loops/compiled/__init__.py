"""The compiled loop, in which environments, acting, replay and updates are one XLA program."""
