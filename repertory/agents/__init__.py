"""The built-in agents. Each module offers `Config`, its losses and `make_agent`."""
