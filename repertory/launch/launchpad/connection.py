"""Connecting to a run's Reverb server, across its restarts, and checking that it belongs to the same run.

Besides experience and parameters, a server may have boards: tables that hold one JSON message each.
"""

import contextlib
import dataclasses
import hashlib
import json
import secrets
import socket
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from repertory.core.errors import UsageError
from repertory.data.replay.service import Table, Unavailable
from repertory.version import VERSION

# `repertory replay` uses this module, and needs neither an agent nor JAX.
if TYPE_CHECKING:
    from repertory.data.replay.reverb_service import ReverbClient, Tag
    from repertory.job.experiment import Experiment
    from repertory.job.job import Job
    from repertory.launch.launchpad.forwarding import Tunnel

# The board on which `serve` describes its run, and the one on which a learner asks a replay host for a table.
DESCRIPTION, TABLE_REQUESTS = "description", "orders"
POLL_SECONDS = 0.5
# How long the news of a run's end stays on the board, for joined hosts to read.
END_NOTICE_SECONDS = 2.5
# How long to wait for a thread that uses a board to end. If one of its Reverb calls returns while Python is
# shutting down, the process aborts. A call that takes longer than this is taken to hang, and is abandoned.
LAST_CALL_SECONDS = 1.5
_GREETING_SECONDS = 2.0


def fixed_address(job: "Job") -> str | None:
    """The address at which replay admits holders of the key, if the run has a port."""
    return f"{job.run.replay_host or '127.0.0.1'}:{job.run.port}" if job.run.port else None


def connect(path: str) -> "ReverbClient":
    """Connects to a server's Unix socket, or to a Tunnel's. Raises Unavailable if no server answers."""
    from repertory.data.replay.reverb_service import ReverbClient

    # gRPC backs off for seconds after a failed connection, so a plain socket tries first. A Tunnel accepts
    # even when nothing is behind it, so this also waits for the greeting that a gRPC server sends unasked.
    greeting = b""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(_GREETING_SECONDS)
        probe.connect(path)
        greeting = probe.recv(1024)
    if not greeting:
        raise Unavailable("Replay does not answer.")
    return ReverbClient(path)


def check_version(client: "ReverbClient", address: str) -> None:
    if client.tag.version != VERSION:
        raise UsageError(
            f"{address} runs Repertory {client.tag.version!r}, and this host has {VERSION!r}. "
            "Install the same version on both."
        )


def shape_digests(job: "Job", experiment: "Experiment") -> dict[str, str]:
    """A digest of each thing that an actor and its learner must agree on, under its name for messages."""
    from repertory.runtime.trees import named_leaves

    params = named_leaves(experiment.params.shapes).items()
    parts = {
        "the environment's spaces": job.env.describe_spaces(),
        "the policy's parameters": [[name, leaf.shape, leaf.dtype.name] for name, leaf in params],
        "the items of experience": [experiment.items.signature, experiment.plan.envs_per_actor],
    }
    return {name: _digest(part) for name, part in parts.items()}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def new_tag(digests: Mapping[str, str]) -> "Tag":
    """The tag for one start of a server, from the run's `shape_digests`."""
    from repertory.data.replay.reverb_service import Tag

    return Tag(VERSION, _digest(digests), secrets.token_hex(4))


def request_table(client: "ReverbClient", address: str, table: Table, tag: "Tag") -> None:
    """Asks `repertory replay` to restart with this table."""
    check_version(client, address)
    if not client.has_board(TABLE_REQUESTS):
        raise UsageError(f"{address} is another run's server, where `repertory replay` was expected.")
    client.write_board(TABLE_REQUESTS, json.dumps({"table": dataclasses.asdict(table), "tag": tag}).encode())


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
            client = client or connect(self._tunnel.path)
            client.status()
        except Unavailable:
            nobody = Unavailable(f"No learner answers at {self._tunnel.address}.")
            raise self._tunnel.failure or nobody from None
        with contextlib.closing(client):  # This closes its writers, and leaves it connected.
            yield client
        self._kept = client
