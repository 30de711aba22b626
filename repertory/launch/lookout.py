"""Watching a server from another host, in a thread, since Reverb's calls can block."""

import contextlib
import json
import threading
import time
from typing import Any

from repertory.core.errors import UsageError
from repertory.core.replay import Unavailable
from repertory.launch import wire


class Lookout:
    """Reads the run's description again and again.

    Attributes:
        description: the last that was read.
        seen: when that was.
        problem: why the last attempt failed.
        refusal: why no attempt can succeed.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self.description: dict[str, Any] | None = None
        self.seen = self._tried = time.monotonic()
        self.problem, self.refusal = f"Nothing answers at {address}.", ""
        self._thread: threading.Thread | None = None

    def poll(self) -> None:
        """Starts an attempt if one is due. One that hangs is left behind."""
        busy = self._thread is not None and self._thread.is_alive()
        if self._thread is None or time.monotonic() - self._tried > (30 if busy else wire.POLL_SECONDS):
            self._tried, self._thread = time.monotonic(), threading.Thread(target=self._read, daemon=True)
            self._thread.start()

    def _read(self) -> None:
        from repertory.core.replay_reverb import Foreign

        try:
            with contextlib.closing(wire.connect(self._address)) as client:
                wire.check_version(client, self._address)
                if not client.has_board(wire.DESCRIPTION):
                    raise UsageError(f"The run at {self._address} was not started with `repertory serve`.")
                message = client.read(wire.DESCRIPTION)
            if message is None:
                raise Unavailable(f"{self._address} has no learner yet.")
            if not isinstance(description := json.loads(message), dict):
                raise ValueError("It is no JSON object.")
            self.description, self.seen = description, time.monotonic()
        except (UsageError, Foreign) as error:
            self.refusal = str(error)
        except ValueError as error:
            self.refusal = f"{self._address} describes its run in a form that cannot be read. {error}"
        except (OSError, RuntimeError) as error:
            self.problem = str(error)
