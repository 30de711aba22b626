"""The key that admits a host to a served run, and the TLS settings that prove that a host has it.

A key file holds an Ed25519 private key, as PEM. Every host makes the same self-signed certificate from it,
presents that certificate, and trusts no other. So no certificate is ever stored, copied or renewed.
"""

import datetime
import os
import ssl
import tempfile
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from repertory.core.errors import UsageError
from repertory.launch.base import user_secrets

_DEFAULT_NAME = "key"
_HOW_TO_MAKE = "Copy the other host's key file, or make one: openssl genpkey -algorithm ed25519 -out FILE"
_MOST_BYTES = 2**16
# The certificate is valid at any time that a host's clock can show.
_VALID_FROM, _VALID_UNTIL = datetime.datetime(1950, 1, 1), datetime.datetime(9999, 12, 31)


class RunKey(NamedTuple):
    """A key's file, and the TLS settings for each end of a connection."""

    path: Path
    server: ssl.SSLContext
    client: ssl.SSLContext


def load(path: str | os.PathLike[str] | None) -> RunKey:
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


def generate() -> bytes:
    """The contents of a new key file."""
    return _as_pem(Ed25519PrivateKey.generate())


def _default_file() -> Path:
    try:
        return user_secrets.get_or_create(_DEFAULT_NAME, generate)
    except OSError as error:
        raise UsageError(
            f"Cannot make the key {user_secrets.path_of(_DEFAULT_NAME)}: {error.strerror}. "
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
