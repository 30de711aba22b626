"""Reverb on Unix sockets. Each test has a new process, in which Reverb's extension is as it was installed."""

import harness
import pytest

pytestmark = pytest.mark.reverb
START = """
import os, sys, numpy, psutil
from repertory.data.replay import reverb_extension, reverb_service
from repertory.data.replay.reverb_extension import reverb
from repertory.data.replay.service import Table

def serve():
    return reverb_service.serve(Table(item_bytes=1, size=9, min_diff=-9, max_diff=9), sys.argv[1], "scratch")

def ports():
    return {each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"}
"""


@pytest.fixture
def run(tmp_path):
    from repertory.runtime import cleanup

    def run(code):
        with cleanup.private_folder() as folder:
            done = harness.python("-c", f"{START}{code}\nos._exit(0)", folder, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def test_a_server_opens_no_port_and_leaves_the_folder_and_a_users_own_server_as_they_were(run):
    port = harness.free_port()
    run(f"""
before, server = os.getcwd(), serve()
assert not ports() and os.getcwd() == before
table = reverb_service._table("own", reverb.FifoSelector(), 1, reverb_service._NO_LIMITS, once=True)
own = reverb.Server([table], {port}, None)
assert ports() == {{{port}}}
""")


def test_only_the_servers_own_client_samples_without_grpc(run):
    """Reverb gives a memory address to any client that it takes for local, if their process ids are equal."""
    said = run("""
import socket
proxy = socket.socket()  # It refuses every connection.
proxy.bind(("127.0.0.1", 0))
os.environ["http_proxy"] = f"http://127.0.0.1:{proxy.getsockname()[1]}"
server, path = serve(), reverb_extension.path_in(sys.argv[1])
client = reverb_service.ReverbClient(path)
client.insert(numpy.ones((1, 1), numpy.uint8), 1.0)
assert client.flush(10)
reverb.Client(f"unix:{path}").NewSampler(client.tag.name("experience"), 1, 1).GetNextTrajectory()
print("Now its own.", file=sys.stderr, flush=True)
client.sample(1)
""")
    others, own = said.split("Now its own.")
    assert "without gRPC" in own and "without gRPC" not in others


@pytest.mark.parametrize("change", ['.replace(b"[::]:", b"[::1]")', '+ b"\\0[::]:\\0"', "[1:]"])
def test_a_reverb_with_other_bytes_is_not_started(run, change):
    run(f"""
import pathlib
read = pathlib.Path.read_bytes
pathlib.Path.read_bytes = lambda path: read(path){change}
try:
    serve()
except ValueError as error:
    assert "cannot be kept off the network" in str(error) and not ports() and not os.listdir(sys.argv[1])
else:
    sys.exit("It started.")
""")
