"""Carries replay's traffic between hosts, over TLS, for holders of the run's key.

    a node -> Unix socket -> Tunnel -> TLS over TCP -> Gateway -> Unix socket -> Reverb

Neither end looks at the bytes. Both are threads of the `repertory` command's own process, and not of a node.
"""

import abc
import collections
import contextlib
import math
import os
import socket
import ssl
import threading
import time
from typing import TypeVar

from repertory.core.errors import UsageError
from repertory.data.replay.service import Unavailable
from repertory.launch.launchpad.tls import RunKey, TlsStream, hang_up, in_thread
from repertory.launch.nodes import entry
from repertory.runtime import cleanup
from repertory.runtime.console import Say
from repertory.settings import fields

HANDSHAKE_SECONDS = 10.0
MOST_HANDSHAKES = 128
_ACCEPT_SECONDS = 0.2  # Not every system wakes a thread that is waiting on a listener when that is shut down.
_DIAL_SECONDS = 2.0
_RETRY_SECONDS = 0.5
_NOTICE_SECONDS = 60.0
_BACKLOG = 4096
_Self = TypeVar("_Self", bound="_Forwarder")


def listen(port: int) -> socket.socket:
    """A listener on every interface, for IPv4 and IPv6. Raises UsageError if the port cannot be used."""
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    try:
        return socket.create_server(("", port), family=family, backlog=_BACKLOG, dualstack_ipv6=has_ipv6)
    except OSError as error:
        raise UsageError(f"Port {port} is in use, or is not allowed. Choose another --port.") from error


def dial(address: str, key: RunKey, stack: contextlib.ExitStack) -> TlsStream:
    """Connects to a Gateway, until `stack` closes.

    Raises Unavailable if a later attempt may succeed, and UsageError if none can.
    """
    try:
        remote = stack.enter_context(socket.create_connection(fields.split_address(address), _DIAL_SECONDS))
        remote.settimeout(HANDSHAKE_SECONDS)
        return TlsStream(remote, key.client)
    except ssl.SSLCertVerificationError as error:
        raise UsageError(
            f"Wrong key: {address} has another key than this host's {key.path}. Copy that host's key file "
            "here, and give it with --key. There it is ~/.config/repertory/key by default, and the command "
            "names it when it starts."
        ) from error
    except ssl.SSLError as error:
        raise UsageError(
            f"{address} does not answer with TLS 1.3 ({error.reason}). It is another program, or an earlier "
            "version of Repertory. Install the same version on both hosts."
        ) from error
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Unavailable(f"Nothing answers at {address}: {reason}.") from error


class _Forwarder(abc.ABC):
    """Accepts connections while a `with` block lasts, and gives each one a thread."""

    def __init__(self, say: Say) -> None:
        self._say, self._last_said = say, collections.defaultdict[str, float](lambda: -math.inf)
        self._stack, self._closed, self._lock = contextlib.ExitStack(), threading.Event(), threading.Lock()
        self._accepted: set[socket.socket] = set()

    def __enter__(self: _Self) -> _Self:
        entry.allow_many_open_files()
        with contextlib.ExitStack() as stack:
            listener = self._listen(stack)
            listener.settimeout(_ACCEPT_SECONDS)
            stack.callback(self._stop, listener, in_thread(self._accept, listener))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @abc.abstractmethod
    def _listen(self, stack: contextlib.ExitStack) -> socket.socket:
        """Opens the listener, until `stack` closes."""

    @abc.abstractmethod
    def _forward(self, accepted: socket.socket, stack: contextlib.ExitStack) -> None:
        """Serves one connection to its end. `stack` closes then."""

    def _before_accepting(self) -> None:  # noqa: B027
        """Is called before each connection, and several times a second."""

    def _say_rarely(self, kind: str, text: str) -> None:
        with self._lock:
            if time.monotonic() - self._last_said[kind] < _NOTICE_SECONDS:
                return
            self._last_said[kind] = time.monotonic()
        self._say(text)

    def _accept(self, listener: socket.socket) -> None:
        while not self._closed.is_set():
            self._before_accepting()
            try:
                accepted = listener.accept()[0]
                with self._lock:
                    self._accepted.add(accepted)
                try:
                    in_thread(self._serve, accepted)
                except RuntimeError:  # The system has no thread to spare. The client will try again.
                    self._release(accepted)
            except TimeoutError:
                pass
            except OSError:  # It has no file descriptor to spare, or the listener has been closed.
                self._closed.wait(0.1)

    def _serve(self, accepted: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(self._release, accepted)
            self._forward(accepted, stack)

    def _release(self, accepted: socket.socket) -> None:
        with self._lock:
            self._accepted.remove(accepted)
            accepted.close()

    def _stop(self, listener: socket.socket, acceptor: threading.Thread) -> None:
        self._closed.set()
        hang_up(listener)
        acceptor.join()
        with self._lock:
            hang_up(*self._accepted)


class Gateway(_Forwarder):
    """Listens on a TCP port, and connects those who prove that they have the key to Reverb's Unix socket."""

    def __init__(self, port: int, key: RunKey, path: str, say: Say) -> None:
        super().__init__(say)
        self._port, self._key, self._path = port, key, path
        # The host and the starting time of each unfinished handshake, oldest first.
        self._handshakes: dict[socket.socket, tuple[str, float]] = {}

    def _listen(self, stack: contextlib.ExitStack) -> socket.socket:
        listener = stack.enter_context(listen(self._port))
        self._say(f"Port {self._port} admits the hosts that have a copy of the key {self._key.path}")
        return listener

    def _before_accepting(self) -> None:
        """Drops handshakes that are overdue or too many, so that silent connections cannot lock anyone out.

        Room is made at the cost of the host that has the most.
        """
        with self._lock:
            waiting, overdue = self._handshakes, time.monotonic() - HANDSHAKE_SECONDS
            dropped = [each for each, (_, began) in waiting.items() if began < overdue]
            if (excess := len(waiting) - MOST_HANDSHAKES) > len(dropped):
                counts = collections.Counter(host for host, _ in waiting.values())
                dropped = sorted(waiting, key=lambda each: -counts[waiting[each][0]])[:excess]
            for each in dropped:
                del waiting[each]
                hang_up(each)

    def _forward(self, accepted: socket.socket, stack: contextlib.ExitStack) -> None:
        stream = self._admit(accepted)
        local = stack.enter_context(socket.socket(socket.AF_UNIX))
        if local.connect_ex(self._path):
            # The learner is starting. The wait keeps all its actors from making handshakes without a pause.
            self._closed.wait(_RETRY_SECONDS)
        else:
            stream.relay(local)

    def _admit(self, accepted: socket.socket) -> TlsStream:
        host = accepted.getpeername()[0].removeprefix("::ffff:")
        with self._lock:
            self._handshakes[accepted] = host, time.monotonic()
        try:
            return TlsStream(accepted, self._key.server)
        except ssl.SSLError as error:
            # A client with another key rejects this side's certificate first, and says so with an alert.
            if isinstance(error, ssl.SSLCertVerificationError) or error.reason == "TLSV1_ALERT_UNKNOWN_CA":
                notice = f"Turned away {host}, which has the wrong key. It needs a copy of {self._key.path}"
                self._say_rarely("wrong key", notice)
            else:
                self._say_rarely("no key", f"Turned away {host}, which showed no key.")
            raise
        finally:
            with self._lock:
                self._handshakes.pop(accepted, None)


class Tunnel(_Forwarder):
    """Listens on a private Unix socket, and carries each connection to another host's Gateway.

    Attributes:
        path: the socket, while the `with` block lasts.
        failure: what the last attempt to reach the Gateway raised, as `dial` describes, if it failed.
    """

    def __init__(self, address: str, key: RunKey, say: Say = lambda notice: None) -> None:
        super().__init__(say)
        self.address, self._key, self.path = address, key, ""
        self.failure: Unavailable | UsageError | None = None

    def _listen(self, stack: contextlib.ExitStack) -> socket.socket:
        self.path = os.path.join(stack.enter_context(cleanup.private_folder()), "tunnel")
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(self.path)
        listener.listen(_BACKLOG)
        return listener

    def _forward(self, accepted: socket.socket, stack: contextlib.ExitStack) -> None:
        try:
            stream, self.failure = dial(self.address, self._key, stack), None
        except Unavailable as error:
            self.failure = error
        except UsageError as error:
            self.failure = error
            self._say_rarely("refusal", str(error))
            self._closed.wait(_RETRY_SECONDS)
        else:
            stream.relay(accepted)
