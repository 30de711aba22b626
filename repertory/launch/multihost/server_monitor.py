"""Watches a served run from a joined host. It uses a thread, since Reverb's calls can block."""

import json
import threading
import time
from typing import Any

from repertory.core.errors import UsageError
from repertory.data.replay.service import Unavailable
from repertory.launch.launchpad import connection
from repertory.launch.launchpad.forwarding import Tunnel
from repertory.launch.multihost.polling import Poller
from repertory.runtime.console import say
from repertory.store.result import RunFailed

_AWAY_SECONDS = 5.0
_ATTEMPT_SECONDS = 30.0


class ServerMonitor:
    """Reads the run's description again and again.

    Attributes:
        is_away: whether the server has been silent for a few seconds.
    """

    def __init__(self, tunnel: Tunnel, patience: float) -> None:
        self._poller, self._address = Poller(tunnel), tunnel.address
        self._patience, self.is_away = patience, False
        self._description: dict[str, Any] | None = None
        self._last_seen, self._count = time.monotonic(), None
        self._problem = f"Nothing answers at {self._address}."  # Why the last attempt failed.
        self._refusal = ""  # Why no attempt can ever succeed.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="server monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(connection.LAST_CALL_SECONDS)

    @property
    def run_has_ended(self) -> bool:
        return bool(self._description and self._description.get("ended"))

    def description(self) -> dict[str, Any] | None:
        """The latest one. It says when the server goes and returns, and raises once `patience` runs out."""
        if self._refusal:
            raise UsageError(self._refusal)
        silence = time.monotonic() - self._last_seen
        if silence > self._patience and not self.run_has_ended:
            raise RunFailed(f"{self._problem} Gave up after {silence:.0f} s (see --patience).")
        if self.is_away != (silence > _AWAY_SECONDS):
            self.is_away = not self.is_away
            say(f"{self._problem} Waiting for it." if self.is_away else f"{self._address} answers.")
        return self._description

    def _watch(self) -> None:
        while not self.run_has_ended:
            attempt = threading.Thread(target=self._read, daemon=True)
            attempt.start()
            attempt.join(_ATTEMPT_SECONDS)  # An attempt that hangs is abandoned.
            if self._closed.wait(connection.POLL_SECONDS):
                return

    def _read(self) -> None:
        try:
            with self._poller.client() as client:
                connection.check_version(client, self._address)
                message = client.read_board(connection.DESCRIPTION)
            if message is None:
                raise Unavailable(f"{self._address} has no learner yet.")
            if not isinstance(description := json.loads(message), dict):
                raise ValueError("It is not a JSON object.")
            count_before, self._count = self._count, description.pop("count", None)
            self._description = description
            if self._count == count_before:
                raise Unavailable(f"The learner behind {self._address} is silent.")
            self._last_seen = time.monotonic()
        except UsageError as error:
            self._refusal = str(error)
        except ValueError as error:
            self._refusal = f"{self._address} describes its run in a form that cannot be read. {error}"
        except (OSError, RuntimeError) as error:
            self._problem = str(error)
