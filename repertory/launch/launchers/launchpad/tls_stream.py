"""One TLS connection between two hosts, and the copying of bytes between it and a local Unix socket."""

import contextlib
import mmap
import socket
import ssl
import threading
from collections.abc import Callable

_CHUNK_BYTES = 2**18
_RECORD_BYTES = 2**14  # The most that one TLS record holds.
# A host that has vanished is noticed after two minutes of silence, which frees its connections.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


def in_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="forwarder", daemon=True)
    thread.start()
    return thread


def hang_up(*sockets: socket.socket) -> None:
    """Wakes every thread that is blocked on one of the sockets, which closing them would not do."""
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _new_buffer() -> memoryview:
    """Mapped memory takes no room until it is used, and most messages are small."""
    return memoryview(mmap.mmap(-1, _CHUNK_BYTES, mmap.MAP_PRIVATE))


class TlsStream:
    """TLS over a connected TCP socket, which stays the caller's to close.

    An `ssl.SSLSocket` cannot be read in one thread while another writes to it. Here TLS works on buffers in
    memory, under a lock, so each direction can have a thread that blocks on a plain socket.
    """

    def __init__(self, remote: socket.socket, context: ssl.SSLContext) -> None:
        """Makes the handshake. Raises `ssl.SSLError` if that fails, or another OSError if the link does."""
        self._remote, self._lock = remote, threading.Lock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_server)
        remote.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        remote.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            remote.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        while not self._continue_handshake():
            if not (data := remote.recv(_RECORD_BYTES)):
                raise ConnectionResetError("the connection was closed")
            self._incoming.write(data)

    def relay(self, local: socket.socket) -> None:
        """Copies bytes in both directions, until either side closes."""
        self._remote.settimeout(None)
        sender = in_thread(self._copy, self._send, local)
        self._copy(self._receive, local)
        sender.join()

    def _continue_handshake(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            # After a failure this is the alert, which tells the other side why.
            with contextlib.suppress(OSError):
                self._remote.sendall(self._outgoing.read())
        return True

    def _copy(self, direction: Callable[[socket.socket], None], local: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):
                direction(local)
        finally:
            hang_up(local, self._remote)

    def _send(self, local: socket.socket) -> None:
        buffer = _new_buffer()
        while plain := buffer[: local.recv_into(buffer)]:
            with self._lock:
                while plain:
                    plain = plain[self._tls.write(plain) :]
                encrypted = self._outgoing.read()
            self._remote.sendall(encrypted)

    def _receive(self, local: socket.socket) -> None:
        buffer = _new_buffer()
        size = 0  # The first data may have come along with the end of the handshake.
        while True:
            records = []
            with self._lock:
                self._incoming.write(buffer[:size])
                try:
                    while self._incoming.pending:
                        records.append(self._tls.read(_RECORD_BYTES))
                        if not records[-1]:
                            return  # The other side has ended the session.
                except ssl.SSLWantReadError:
                    pass  # The rest of a record is still to come.
            if records:
                local.sendall(b"".join(records))
            if not (size := self._remote.recv_into(buffer)):
                return
