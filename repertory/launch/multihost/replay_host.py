"""`repertory replay`: Reverb on a host of its own. It needs no agent, and no JAX.

Each learner that starts orders its table, as plain data. Reverb cannot change a server's tables, and takes
seconds to stop, so the process then replaces itself.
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

_ORDER = "REPERTORY_ORDER"


class _Order(pydantic.BaseModel):
    table: Table
    tag: tuple[str, str, str]


def _parse(message: Any) -> _Order | None:
    """None for what is no order, or one on which Reverb would abort."""
    try:
        order = _Order.model_validate_json(message)
    except pydantic.ValidationError:
        return None
    table = order.table
    sound = (
        min(table.size, table.min_size) > 0 and table.samples_per_insert > 0 and (table.exponent or 0) >= 0
    )
    return order if sound and table.min_diff <= table.max_diff and "/" not in "".join(order.tag) else None


def serve(port: int) -> NoReturn:
    """Exits when a run that used it has ended."""
    address, order = f"127.0.0.1:{port}", _parse(os.environ.pop(_ORDER, ""))
    os.environ.update(connection.bypass_proxy(address))
    connection.check_port(port)
    table = order.table if order else Table(item_bytes=1, size=1, min_diff=0, max_diff=1)
    tag = reverb_service.Tag(*order.tag) if order else connection.new_tag({})
    with StopSignals() as signals:
        # Nothing is saved here, so the folder for that is never made.
        scratch = os.path.join(tempfile.gettempdir(), f"repertory-replay-{os.getpid()}")
        _server = reverb_service.serve(
            table, port, scratch, tag, [connection.DESCRIPTION, connection.TABLE_REQUESTS]
        )
        client = connection.connect(address)
        doing = f"holds up to {table.size:,} items" if order else "waits for a learner"
        print(f"Replay on port {port} {doing}.", file=sys.stderr, flush=True)
        while not signals.received:
            if new := _parse(client.read(connection.TABLE_REQUESTS) or ""):
                command = [sys.executable, "-m", "repertory", "replay", "--port", str(port)]
                os.execve(sys.executable, command, {**os.environ, _ORDER: new.model_dump_json()})
            if json.loads(client.read(connection.DESCRIPTION) or "{}").get("ended"):
                time.sleep(connection.END_NOTICE_SECONDS)
                break
            time.sleep(connection.POLL_SECONDS / 2)
    # Reverb's threads can block an interpreter's own teardown.
    os._exit(128 + signals.received if signals.received else 0)
