"""What hosts tell each other through Reverb, beside experience and parameters. All of it is JSON."""

import dataclasses
import hashlib
import json
import secrets
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import repertory
from repertory.core.errors import UsageError
from repertory.core.replay.service import Table, Unavailable

if TYPE_CHECKING:
    from repertory.core.replay.reverb_service import ReverbClient, Tag
    from repertory.core.run.experiment import Experiment
    from repertory.launch.job.job import Job

DESCRIPTION, ORDERS = "description", "orders"
POLL_SECONDS = 0.5
LINGER_SECONDS = 2.5  # For which the end of a run stays on the board.


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 2**16):
        raise UsageError(f"The address should be HOST:PORT, not {address!r}.")
    return host.strip("[]"), int(port)


def direct(address: str | None) -> dict[str, str]:
    """Variables that keep gRPC from taking a web proxy to replay."""
    return {"no_grpc_proxy": split(address)[0] if address else "127.0.0.1"}


def connect(address: str) -> "ReverbClient":
    from repertory.core.replay.reverb_service import ReverbClient

    try:
        # gRPC backs off for seconds after a refusal, so its first attempt should wait for the server.
        socket.create_connection(split(address), timeout=1).close()
    except (OSError, UnicodeError) as error:
        raise Unavailable(
            f"Nothing answers at {address}: {getattr(error, 'strerror', None) or error}."
        ) from error
    return ReverbClient(address)


def check_port(port: int) -> None:
    from repertory.core.replay import reverb_service as replay_reverb

    if not replay_reverb.is_free(port):
        raise UsageError(f"Port {port} is in use, or is not allowed. Choose another --port.")


def check_version(client: "ReverbClient", address: str) -> None:
    if client.tag.version != repertory.__version__:
        raise UsageError(
            f"{address} runs Repertory {client.tag.version!r}, and this host has {repertory.__version__!r}. "
            "Install the same version on both."
        )


def shapes(job: "Job", experiment: "Experiment") -> dict[str, str]:
    """Digests of what an actor and its learner must agree on."""
    from repertory.core.replay.messages import named_leaves
    from repertory.launch.datasets.dataset_files import describe_spaces

    params = named_leaves(experiment.params.shapes).items()
    parts = {
        "the environment's spaces": describe_spaces(
            job.env.observation_space, job.env.action_space, job.env.masked
        ),
        "the policy's parameters": [[name, leaf.shape, leaf.dtype.name] for name, leaf in params],
        "the items of experience": [experiment.items.signature, experiment.plan.envs_per_actor],
    }
    return {name: _digest(part) for name, part in parts.items()}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def new_tag(shapes: Mapping[str, str]) -> "Tag":
    from repertory.core.replay.reverb_service import Tag

    return Tag(repertory.__version__, _digest(shapes), secrets.token_hex(4))


def order(client: "ReverbClient", address: str, table: Table, tag: "Tag") -> None:
    """Has `repertory replay` start afresh with this table."""
    check_version(client, address)
    if not client.has_board(ORDERS):
        raise UsageError(f"{address} is another run's server, where `repertory replay` was expected.")
    client.pin(ORDERS, json.dumps({"table": dataclasses.asdict(table), "tag": tag}).encode())
