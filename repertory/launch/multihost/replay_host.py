"""`repertory replay`: Reverb on a host of its own. It needs no agent, and no JAX.

Each learner that starts sends a request for the table that it needs. Reverb cannot change a running server's
tables, and takes seconds to stop, so this process serves the request by starting itself again with `exec`.
"""

import json
import os
import sys
import tempfile
import time
from typing import Any, NoReturn

import pydantic

from repertory.core.replay import reverb_service
from repertory.core.replay.service import Table
from repertory.launch.launchers.launchpad import connection
from repertory.launch.supervision.signals import StopSignals

_REQUEST_VARIABLE = "REPERTORY_TABLE_REQUEST"  # Carries the request across the `exec`.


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


def serve(port: int) -> NoReturn:
    """Serves replay, and exits the process when a run that used it has ended."""
    address, request = f"127.0.0.1:{port}", _parse(os.environ.pop(_REQUEST_VARIABLE, ""))
    os.environ.update(connection.bypass_proxy(address))
    connection.check_port(port)
    table = request.table if request else Table(item_bytes=1, size=1, min_diff=0, max_diff=1)
    tag = reverb_service.Tag(*request.tag) if request else connection.new_tag({})
    with StopSignals() as signals:
        # Reverb needs a folder for checkpoints. None is saved here, so it is never created.
        scratch = os.path.join(tempfile.gettempdir(), f"repertory-replay-{os.getpid()}")
        _server = reverb_service.serve(
            table, port, scratch, tag, [connection.DESCRIPTION, connection.TABLE_REQUESTS]
        )
        client = connection.connect(address)
        doing = f"holds up to {table.size:,} items" if request else "waits for a learner"
        print(f"Replay on port {port} {doing}.", file=sys.stderr, flush=True)
        while not signals.received:
            if new := _parse(client.read_board(connection.TABLE_REQUESTS) or ""):
                command = [sys.executable, "-m", "repertory", "replay", "--port", str(port)]
                os.execve(sys.executable, command, {**os.environ, _REQUEST_VARIABLE: new.model_dump_json()})
            if json.loads(client.read_board(connection.DESCRIPTION) or "{}").get("ended"):
                time.sleep(connection.END_NOTICE_SECONDS)
                break
            time.sleep(connection.POLL_SECONDS / 2)
    # A normal exit could hang, because Reverb's threads can block the interpreter's shutdown.
    os._exit(128 + signals.received if signals.received else 0)
