"""A client for reading or writing replay's boards again and again, across the server's restarts."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from repertory.data.replay.service import Unavailable
from repertory.launch.launchpad import connection

if TYPE_CHECKING:
    from repertory.data.replay.reverb_service import ReverbClient
    from repertory.launch.launchpad.forwarding import Tunnel


class Poller:
    """Keeps a connection from one poll to the next, since TLS handshakes would take CPU time from actors."""

    def __init__(self, tunnel: "Tunnel") -> None:
        self._tunnel = tunnel
        self._kept: ReverbClient | None = None

    @contextlib.contextmanager
    def client(self) -> Iterator["ReverbClient"]:
        """A client whose server has just answered. It is kept only if the block ends without an error.

        Raises Unavailable if no server answers, and UsageError if the one that does can never be used.
        """
        client, self._kept = self._kept, None
        try:
            client = client or connection.connect(self._tunnel.path)
            client.status()
        except Unavailable:
            nobody = Unavailable(f"No learner answers at {self._tunnel.address}.")
            raise self._tunnel.failure or nobody from None
        with contextlib.closing(client):  # This closes its writers, and leaves it connected.
            yield client
        self._kept = client
