"""The key, and the two forwarders, in front of a server that echoes."""

import contextlib
import os
import shutil
import socket
import ssl
import subprocess
import sys

import harness
import pytest
from cryptography import x509

from repertory.core.errors import UsageError
from repertory.launch.launchpad import forwarding, tls
from repertory.runtime import cleanup

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="`serve` and `join` need Linux")


def new_key(file):
    file.write_bytes(tls.generate_key())
    return tls.load_key(file)


class Echo:
    """A Gateway, and the server behind it."""

    def __init__(self, key, stack):
        self.key, self.port, self.said, self.admitted = key, harness.free_port(), [], 0
        path = os.path.join(stack.enter_context(cleanup.private_folder()), "echo")
        listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        harness.in_thread(lambda: self._serve(listener))
        stack.enter_context(forwarding.Gateway(self.port, key, path, self.said.append))
        self.said.clear()

    def _serve(self, listener):
        with contextlib.suppress(OSError):
            while True:
                accepted = listener.accept()[0]
                self.admitted += 1
                harness.in_thread(lambda accepted=accepted: pipe(accepted, accepted))

    def plain(self, source="127.0.0.1"):
        return socket.create_connection(("127.0.0.1", self.port), 20, (source, 0))


def pipe(source, target, seen=None):
    with contextlib.suppress(OSError), source:
        while data := source.recv(2**16):
            if seen is not None:
                seen += data
            target.sendall(data)


def round_trip(address, key, message=b"hello"):
    """What comes back through a Tunnel, and the Tunnel's failure."""
    with forwarding.Tunnel(address, key) as tunnel, socket.socket(socket.AF_UNIX) as local:
        local.settimeout(30)
        local.connect(tunnel.path)
        harness.in_thread(lambda: local.sendall(message))
        with contextlib.suppress(ConnectionResetError), local.makefile("rb") as answer:
            return answer.read(len(message)), tunnel.failure
        return b"", tunnel.failure


def await_close(connection):
    """Raises TimeoutError unless the other side closes."""
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(2**16):
            pass


@pytest.fixture
def echo(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Echo(new_key(tmp_path / "key"), stack)


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_many_megabytes_cross_in_both_directions_at_once(echo, host):
    if host == "[::1]" and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("needs IPv6")
    message = os.urandom(20_000_001)
    assert round_trip(f"{host}:{echo.port}", tls.load_key(echo.key.path), message) == (message, None)


def test_the_wire_shows_nothing_of_what_crosses(echo):
    seen, message = bytearray(), b"parameters" * 1000
    with socket.create_server(("127.0.0.1", 0)) as tap:

        def listen_in():
            client, server = tap.accept()[0], echo.plain()
            harness.in_thread(lambda: pipe(server, client, seen))
            pipe(client, server, seen)

        harness.in_thread(listen_in)
        assert round_trip(f"127.0.0.1:{tap.getsockname()[1]}", echo.key, message)[0] == message
    assert len(seen) > 2 * len(message) and b"parameters" not in seen


def test_a_wrong_key_is_named_on_both_sides_and_only_once_by_the_server(echo, tmp_path):
    with echo.plain() as garbage:  # The notice about this one must not use up the other's turn.
        garbage.sendall(b"GET / HTTP/1.0\r\n\r\n")
        await_close(garbage)
    other = new_key(tmp_path / "other")
    for _ in range(2):
        answer, failure = round_trip(f"127.0.0.1:{echo.port}", other)
        assert not answer and "Wrong key" in str(failure) and str(other.path) in str(failure)
    assert echo.admitted == 0 and echo.said == [
        "Turned away 127.0.0.1, which showed no key.",
        f"Turned away 127.0.0.1, which has the wrong key. It needs a copy of {echo.key.path}",
    ]


@pytest.mark.parametrize("client", ["no key", "wrong key", "old TLS"])
def test_a_client_that_accepts_any_server_is_turned_away_too(echo, client, tmp_path):
    context = {
        "no key": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        "wrong key": new_key(tmp_path / "other").client,
        "old TLS": tls.load_key(echo.key.path).client,
    }[client]
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if client == "old TLS":
        context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises((ssl.SSLError, ConnectionError)), context.wrap_socket(echo.plain()) as connection:
        connection.sendall(b"hello")
        connection.recv(5)
    harness.wait_until(lambda: echo.said, 10)
    assert echo.admitted == 0 and ("wrong key" in echo.said[0]) == (client == "wrong key")


def test_a_crowd_of_silent_connections_displaces_neither_a_slow_host_nor_a_new_one(echo):
    with contextlib.ExitStack() as stack:
        slow = stack.enter_context(echo.plain("127.0.0.2"))
        crowd = [stack.enter_context(echo.plain()) for _ in range(3 * forwarding.MOST_HANDSHAKES)]
        crowd[0].settimeout(forwarding.HANDSHAKE_SECONDS / 2)
        await_close(crowd[0])
        assert round_trip(f"127.0.0.1:{echo.port}", echo.key) == (b"hello", None)
        with echo.key.client.wrap_socket(slow) as connection:
            connection.sendall(b"hello")
            assert connection.recv(5) == b"hello"
    assert echo.admitted == 2


def test_a_silent_connection_is_dropped_in_time_and_a_silent_key_holder_is_not(echo, monkeypatch):
    with echo.key.client.wrap_socket(echo.plain()) as holder:
        harness.wait_until(lambda: echo.admitted, 10)
        monkeypatch.setattr(forwarding, "HANDSHAKE_SECONDS", 0.2)
        with echo.plain() as silent:
            silent.settimeout(5)
            await_close(silent)
        holder.sendall(b"hello")
        assert holder.recv(5) == b"hello"


def test_a_server_without_tls_is_told_from_one_that_is_away(tmp_path):
    key = new_key(tmp_path / "key")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address, held = f"127.0.0.1:{server.getsockname()[1]}", []
        harness.in_thread(lambda: held.append(server.accept()[0]) or held[0].sendall(bytes(50)))
        failure = round_trip(address, key)[1]
        assert isinstance(failure, UsageError) and "earlier version" in str(failure)
    failure = round_trip(address, key)[1]
    assert isinstance(failure, ConnectionError) and "Nothing answers" in str(failure)


def test_the_certificate_is_valid_whatever_a_clock_shows(echo):
    with echo.key.client.wrap_socket(echo.plain()) as connection:
        certificate = x509.load_der_x509_certificate(connection.getpeercert(binary_form=True))
    assert certificate.not_valid_before_utc.year < 1970 and certificate.not_valid_after_utc.year == 9999


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_key_that_was_saved_on_windows_works(echo, encoding, tmp_path):
    (tmp_path / "copy").write_bytes(echo.key.path.read_text().replace("\n", "\r\n").encode(encoding))
    assert round_trip(f"127.0.0.1:{echo.port}", tls.load_key(tmp_path / "copy")) == (b"hello", None)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_the_manuals_command_makes_a_key_and_other_kinds_are_refused(tmp_path):
    def make(options):
        subprocess.run(f"openssl genpkey {options} -out key".split(), cwd=tmp_path, check=True, timeout=30)
        return tls.load_key(tmp_path / "key")

    assert "openssl genpkey -algorithm ed25519" in (harness.ROOT / "docs/deployment.md").read_text()
    with contextlib.ExitStack() as stack:
        echo = Echo(make("-algorithm ed25519"), stack)
        assert round_trip(f"127.0.0.1:{echo.port}", echo.key) == (b"hello", None)
    for options in ("-algorithm x25519", "-algorithm ed25519 -aes256 -pass pass:secret"):
        with pytest.raises(UsageError, match="is not a key"):
            make(options)


def test_the_default_key_is_private_and_is_made_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    first = (path := tls.load_key(None).path).read_bytes()
    assert path == tmp_path / "repertory/key" and path.stat().st_mode & 0o777 == 0o600
    assert tls.load_key(None).path.read_bytes() == first
    monkeypatch.setenv("XDG_CONFIG_HOME", str(path))
    with pytest.raises(UsageError, match=r"Cannot make the key.*--key"):
        tls.load_key(None)
