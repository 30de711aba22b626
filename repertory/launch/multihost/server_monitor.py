"""Watching a server from another host, in a thread, since Reverb's calls can block."""

import contextlib
import json
import threading
import time
from typing import Any

from repertory.core.errors import UsageError
from repertory.core.replay.service import Unavailable
from repertory.launch.launchers.launchpad import connection as wire


class Lookout:
    """Reads the run's description again and again.

    Attributes:
        description: the last that was read.
        seen: when its learner last showed life.
        problem: why the last attempt failed.
        refusal: why no attempt can succeed.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self.description: dict[str, Any] | None = None
        self.seen, self._count = time.monotonic(), None
        self.problem, self.refusal = f"Nothing answers at {address}.", ""
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="lookout", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @property
    def has_ended(self) -> bool:
        return bool(self.description and self.description.get("ended"))

    def _watch(self) -> None:
        while not self.has_ended:
            attempt = threading.Thread(target=self._read, daemon=True)
            attempt.start()
            attempt.join(30)  # One that hangs is left behind.
            if self._closed.wait(wire.POLL_SECONDS):
                return

    def _read(self) -> None:
        from repertory.core.replay.reverb_service import Foreign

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
            before, self._count = self._count, description.pop("count", None)
            self.description = description
            if self._count == before:
                raise Unavailable(f"The learner behind {self._address} is silent.")
            self.seen = time.monotonic()
        except (UsageError, Foreign) as error:
            self.refusal = str(error)
        except ValueError as error:
            self.refusal = f"{self._address} describes its run in a form that cannot be read. {error}"
        except (OSError, RuntimeError) as error:
            self.problem = str(error)
