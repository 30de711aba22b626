"""Connecting to a run's Reverb server, and checking that both sides belong to the same run.

Besides experience and parameters, a server may have boards: tables that hold one JSON message each.
"""

import dataclasses
import hashlib
import json
import secrets
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from repertory.core.errors import UsageError
from repertory.core.replay.service import Table, Unavailable
from repertory.launch.base import addresses
from repertory.version import VERSION

# `repertory replay` uses this module, and needs neither an agent nor JAX.
if TYPE_CHECKING:
    from repertory.core.replay.reverb_service import ReverbClient, Tag
    from repertory.core.run.experiment import Experiment
    from repertory.launch.job.job import Job

# The board on which `serve` describes its run, and the one on which a learner asks a replay host for a table.
DESCRIPTION, TABLE_REQUESTS = "description", "orders"
POLL_SECONDS = 0.5
# How long the news of a run's end stays on the board, for joined hosts to read.
END_NOTICE_SECONDS = 2.5
# How long to wait for a thread that uses a board to end. If one of its Reverb calls returns while Python is
# shutting down, the process aborts. A call that takes longer than this is taken to hang, and is abandoned.
LAST_CALL_SECONDS = 1.0


def fixed_address(job: "Job") -> str | None:
    """Replay's address, if the user has chosen its port."""
    return f"{job.run.replay_host or '127.0.0.1'}:{job.run.port}" if job.run.port else None


def bypass_proxy(address: str | None) -> dict[str, str]:
    """Environment variables that keep gRPC from sending replay's traffic through a web proxy."""
    return {"no_grpc_proxy": addresses.split(address)[0] if address else "127.0.0.1"}


def connect(address: str) -> "ReverbClient":
    """Raises Unavailable if no server answers."""
    from repertory.core.replay.reverb_service import ReverbClient

    try:
        # gRPC backs off for seconds after a refused connection, so a plain socket tries first.
        socket.create_connection(addresses.split(address), timeout=1).close()
    except (OSError, UnicodeError) as error:
        raise Unavailable(
            f"Nothing answers at {address}: {getattr(error, 'strerror', None) or error}."
        ) from error
    return ReverbClient(address)


def check_port(port: int) -> None:
    from repertory.core.replay import reverb_service

    if not reverb_service.is_free(port):
        raise UsageError(f"Port {port} is in use, or is not allowed. Choose another --port.")


def check_version(client: "ReverbClient", address: str) -> None:
    if client.tag.version != VERSION:
        raise UsageError(
            f"{address} runs Repertory {client.tag.version!r}, and this host has {VERSION!r}. "
            "Install the same version on both."
        )


def shape_digests(job: "Job", experiment: "Experiment") -> dict[str, str]:
    """A digest of each thing that an actor and its learner must agree on, under its name for messages."""
    from repertory.core.storage.trees import named_leaves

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
    from repertory.core.replay.reverb_service import Tag

    return Tag(VERSION, _digest(digests), secrets.token_hex(4))


def request_table(client: "ReverbClient", address: str, table: Table, tag: "Tag") -> None:
    """Asks `repertory replay` to restart with this table."""
    check_version(client, address)
    if not client.has_board(TABLE_REQUESTS):
        raise UsageError(f"{address} is another run's server, where `repertory replay` was expected.")
    client.write_board(TABLE_REQUESTS, json.dumps({"table": dataclasses.asdict(table), "tag": tag}).encode())
