"""Network addresses as users type them."""

from repertory.core.errors import UsageError


def split(address: str) -> tuple[str, int]:
    """The host and the port of `HOST:PORT`."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 2**16):
        raise UsageError(f"The address should be HOST:PORT, not {address!r}.")
    return host.strip("[]"), int(port)
