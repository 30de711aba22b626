"""A child process's end of the socket pair to its supervisor."""

import faulthandler
import json
import os
import select
import signal
import socket
import struct
import threading
import time
from typing import Any, NoReturn

from repertory.core.run.node import Node
from repertory.launch.nodes import main_loop, messages

MESSAGE_LENGTH = struct.Struct("<Q")  # Precedes each message.
STOP = b"!"  # The supervisor's request to stop.


class PipeLink(main_loop.SupervisorLink):
    """Sends messages with their lengths in front."""

    def __init__(self) -> None:
        self._pipe = socket.socket(fileno=int(os.environ.pop("REPERTORY_PIPE")))
        self._pipe.set_inheritable(False)
        self._send_lock = threading.Lock()
        super().__init__()

    def send(self, message: messages.Message) -> None:
        data = messages.encode(message)
        with self._send_lock:
            self._pipe.sendall(MESSAGE_LENGTH.pack(len(data)) + data)

    def should_stop(self, wait: float = 0) -> bool:
        if 0 < wait < 0.01:  # poll() would round the wait up to a whole millisecond.
            time.sleep(wait)
            wait = 0
        # A signal's handler calls this too, perhaps in mid-wait, and one poll object cannot serve both.
        stop_requests = select.poll()
        stop_requests.register(self._pipe, select.POLLIN)
        return bool(stop_requests.poll(1000 * wait))  # The request is never read, so it stays.


def start_fields() -> dict[str, Any]:
    """The fields of the StartPoint that this process was started with."""
    return json.loads(os.environ["REPERTORY_START"])


def run_in_child(role: str, number: int, set_up: main_loop.SetUp) -> NoReturn:
    """Runs a node in a process that `SubprocessSpawner` has started."""
    link = PipeLink()

    def on_signal(signal_number: int, _: object) -> None:
        # Slurm and systemd signal every process at once. The supervisor then asks for an orderly stop, so
        # the node dies of the signal only if no such request follows.
        if not link.should_stop(wait=2):
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)

    # These replace Launchpad's handlers, which would swallow the signals.
    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, on_signal)
    faulthandler.register(signal.SIGUSR2)
    node = Node(role, number, os.environ["REPERTORY_INCARNATION"])
    main_loop.run_node(node, set_up, link)
    os._exit(1)
