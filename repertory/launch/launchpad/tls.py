"""The key that admits a host to a served run, and the TLS connections of those that hold it.

A key file holds an Ed25519 private key, as PEM. Every host makes the same self-signed certificate from it,
presents that certificate, and trusts no other. So no certificate is ever stored, copied or renewed.
"""

import contextlib
import datetime
import mmap
import os
import socket
import ssl
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from repertory.core.errors import UsageError
from repertory.runtime import files

_DEFAULT_NAME = "key"
_HOW_TO_MAKE = "Copy the other host's key file, or make one: openssl genpkey -algorithm ed25519 -out FILE"
_MOST_BYTES = 2**16
# The certificate is valid at any time that a host's clock can show.
_VALID_FROM, _VALID_UNTIL = datetime.datetime(1950, 1, 1), datetime.datetime(9999, 12, 31)
_CHUNK_BYTES = 2**18
_RECORD_BYTES = 2**14  # The most that one TLS record holds.
# A host that has vanished is noticed after two minutes of silence, which frees its connections.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


class RunKey(NamedTuple):
    """A key's file, and the TLS settings for each end of a connection."""

    path: Path
    server: ssl.SSLContext
    client: ssl.SSLContext


def load_key(path: str | os.PathLike[str] | None) -> RunKey:
    """Reads a key file, or raises UsageError. With no path it reads this user's, made at first use."""
    file = _default_file() if path is None else Path(os.path.expanduser(path)).absolute()
    private = _read(file)
    certificate = _certificate(private)
    # `ssl` loads a key only from a file. This one has no name, so nothing is left behind.
    with tempfile.TemporaryFile(buffering=0) as both:
        both.write(_as_pem(private) + certificate)
        server, client = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
        for context in (server, client):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
            context.load_cert_chain(f"/proc/self/fd/{both.fileno()}")
            context.load_verify_locations(cadata=certificate.decode())
    server.num_tickets = 0  # Each connection proves the key anew.
    return RunKey(file, server, client)


def generate_key() -> bytes:
    """The contents of a new key file."""
    return _as_pem(Ed25519PrivateKey.generate())


def _default_file() -> Path:
    try:
        return files.get_or_create_secret(_DEFAULT_NAME, generate_key)
    except OSError as error:
        raise UsageError(
            f"Cannot make the key {files.secret_path(_DEFAULT_NAME)}: {error.strerror}. "
            "Give a key file with --key."
        ) from error


def _read(file: Path) -> Ed25519PrivateKey:
    try:
        with open(file, "rb") as opened:
            data = opened.read(_MOST_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read the key {file}: {error.strerror}. {_HOW_TO_MAKE}") from error
    if not data.strip():
        raise UsageError(f"The key file {file} is empty. {_HOW_TO_MAKE}")
    try:
        private = serialization.load_pem_private_key(data.decode("utf-8-sig").encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        private = None  # The error is dropped, since it may quote the file.
    if not isinstance(private, Ed25519PrivateKey):
        raise UsageError(
            f"{file} is not a key: it should hold an Ed25519 private key as PEM, with no passphrase. "
            f"{_HOW_TO_MAKE}"
        )
    return private


def _as_pem(private: Ed25519PrivateKey) -> bytes:
    return private.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _certificate(private: Ed25519PrivateKey) -> bytes:
    """An Ed25519 signature has no random part, so the same key always gives the same bytes."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "repertory")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private.public_key(),
        serial_number=1,
        not_valid_before=_VALID_FROM,
        not_valid_after=_VALID_UNTIL,
    )
    return builder.sign(private, algorithm=None).public_bytes(serialization.Encoding.PEM)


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
