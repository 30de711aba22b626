"""Cleans up even after SIGKILL: a small process outlives the launcher, to end others and remove folders."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import psutil

from repertory.runtime.console import python_running

# The shell's input closes when the launcher ends, however that happens. The last line that it read by then
# lists the process groups to kill.
_SCRIPT = """
trap '' INT TERM HUP
while read -r line; do groups=$line; done
for group in $groups; do kill -s KILL -- "-$group"; done
rm -rf -- "$@"
"""
# This one watches its parent's id and not a pipe, which the processes that it is to end may hold open.
_GUARD = """
import contextlib, os, sys, psutil
parent, guarded = int(sys.argv[1]), []
for pid in sys.argv[2:]:
    with contextlib.suppress(psutil.Error):
        guarded.append(psutil.Process(int(pid)))
while guarded and os.getppid() == parent:
    guarded = psutil.wait_procs(guarded, timeout=0.5)[1]
for process in list(guarded):
    with contextlib.suppress(psutil.Error):
        guarded += process.children(recursive=True)
for end in (psutil.Process.terminate, psutil.Process.kill):
    for process in guarded:
        with contextlib.suppress(psutil.Error):
            end(process)
    guarded = psutil.wait_procs(guarded, timeout=2)[1]
"""
_guards: list[subprocess.Popen[bytes]] = []
_LONGEST_SOCKET_PATH = 100  # In bytes. The limit is a little higher, and differs between systems.


@contextlib.contextmanager
def new_processes_end_with_this_one() -> Iterator[None]:
    """Any process that the block starts and leaves running, such as a simulator, ends when this one does.

    It is not ended sooner, since other copies of the environment may be using it.
    """
    before = set(psutil.Process().children())
    try:
        yield
    finally:
        _guards[:] = [guard for guard in _guards if guard.poll() is None]
        if started := [str(each.pid) for each in psutil.Process().children() if each not in before]:
            silent: Any = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
            command = [*python_running(_GUARD), str(os.getpid()), *started]
            _guards.append(subprocess.Popen(command, start_new_session=True, **silent))


@contextlib.contextmanager
def cleanup_after_exit(folders: Sequence[str]) -> Iterator[Callable[[Iterable[int]], None]]:
    """Removes `folders` at the end. It yields a function that sets which process groups are killed then."""
    command, silent = ["/bin/sh", "-c", _SCRIPT, "repertory-cleanup", *folders], subprocess.DEVNULL
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True
    ) as shell:

        def register_groups(groups: Iterable[int]) -> None:
            assert shell.stdin is not None
            with contextlib.suppress(OSError):
                shell.stdin.write(f"{' '.join(map(str, groups))}\n".encode())

        try:
            yield register_groups
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.communicate(timeout=2)
            shell.kill()  # A process that the caller has forked may be holding the shell's input open.


def make_private_folder(room: int = 10) -> str:
    """A new folder that only this user can enter, in which a Unix socket's name may have `room` bytes."""
    longest = os.path.join(tempfile.gettempdir(), "repertory-12345678", "x" * room)
    # gRPC reads a socket's path as a URI, and aborts on characters such as `?`.
    is_usable = len(longest) <= _LONGEST_SOCKET_PATH and re.fullmatch(r"[\w./-]+", longest, re.ASCII)
    return tempfile.mkdtemp(prefix="repertory-", dir=None if is_usable else "/tmp")


@contextlib.contextmanager
def private_folder() -> Iterator[str]:
    """A folder from `make_private_folder`, which is removed however the block or this process ends."""
    folder = make_private_folder()
    with cleanup_after_exit([folder]):
        yield folder
