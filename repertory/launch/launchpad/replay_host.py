"""`repertory replay`: Reverb on a host of its own. It needs no agent, and no JAX.

Each learner that starts sends a request for the table that it needs. Reverb cannot change a running server's
tables, and takes seconds to stop, so this process serves the request by starting itself again with `exec`.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import pydantic

from repertory.data.replay import reverb_extension, reverb_service
from repertory.data.replay.service import Table
from repertory.launch.launchpad import connection, forwarding, tls
from repertory.launch.supervision.signals import StopSignals
from repertory.runtime import cleanup
from repertory.runtime.console import say

_REQUEST_VARIABLE = "REPERTORY_TABLE_REQUEST"  # Carries the request across the `exec`.
_servers: list[reverb_service.Server] = []  # Freeing a server would stop it, and wait for that.


class _TableRequest(pydantic.BaseModel):
    table: Table
    tag: tuple[str, str, str]


def _parse(message: Any) -> _TableRequest | None:
    """The request in a message, or None if it has none, or has one that would make Reverb abort."""
    try:
        request = _TableRequest.model_validate_json(message)
    except pydantic.ValidationError:
        return None
    table = request.table
    is_valid = (
        min(table.size, table.min_size) > 0 and table.samples_per_insert > 0 and (table.exponent or 0) >= 0
    )
    return (
        request if is_valid and table.min_diff <= table.max_diff and "/" not in "".join(request.tag) else None
    )


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    with open(os.dup(2), "wb") as saved, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 2)


def _serve_one_table(folder: str, port: int, key: tls.RunKey, signals: StopSignals) -> _TableRequest | None:
    """Returns a learner's request for another table, or None after a signal or at the end of the run."""
    request, path = _parse(os.environ.pop(_REQUEST_VARIABLE, "")), reverb_extension.path_in(folder)
    table = request.table if request else Table(item_bytes=1, size=1, min_diff=0, max_diff=1)
    tag = reverb_service.Tag(*request.tag) if request else connection.new_tag({})
    forwarding.listen(port).close()  # A busy port is refused before Reverb has started any thread.
    with _without_stderr():  # Reverb would announce its two Unix sockets as ports 1 and 2.
        boards = [connection.DESCRIPTION, connection.TABLE_REQUESTS]
        _servers.append(reverb_service.serve(table, folder, os.path.join(folder, "scratch"), tag, boards))
    with forwarding.Gateway(port, key, path, say):
        client = connection.connect(path)
        doing = f"holds up to {table.size:,} items" if request else "waits for a learner"
        say(f"Replay on port {port} {doing}.")
        while not signals.received:
            if new := _parse(client.read_board(connection.TABLE_REQUESTS) or ""):
                return new
            if json.loads(client.read_board(connection.DESCRIPTION) or "{}").get("ended"):
                time.sleep(connection.END_NOTICE_SECONDS)
                break
            time.sleep(connection.POLL_SECONDS / 2)
    return None


def serve(port: int, key_file: str | None) -> NoReturn:
    """Serves replay, and exits the process when a run that used it has ended."""
    key = tls.load_key(key_file)
    with StopSignals() as signals, cleanup.private_folder() as folder:
        request = _serve_one_table(folder, port, key, signals)
    if request and not signals.received:
        command = [sys.executable, "-m", "repertory", "replay", "--port", str(port), "--key", str(key.path)]
        os.execve(sys.executable, command, {**os.environ, _REQUEST_VARIABLE: request.model_dump_json()})
    # A normal exit could hang, because Reverb's threads can block the interpreter's shutdown.
    os._exit(128 + signals.received if signals.received else 0)
