"""Passes Ctrl-Z on to a run's processes, which are in sessions of their own and so do not get it."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

import psutil

from repertory.launch.supervision.child import Child


def _local_processes(children: Iterable[Child]) -> list[psutil.Process]:
    """The nodes that descend from this process, and whatever those have started. Any others go on."""
    pids, found = {child.location[1] for child in children if child.location}, []
    for process in psutil.Process().children(recursive=True):
        if process.pid in pids:
            with contextlib.suppress(psutil.Error):
                found += [process, *process.children(recursive=True)]
    return found


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


@contextlib.contextmanager
def together_with(children: Callable[[], Iterable[Child]]) -> Iterator[None]:
    """While it lasts, the processes that `children` gives stop when this one does, and continue with it."""

    def pause(number: int, frame: object) -> None:
        paused = _local_processes(children())
        _send(paused, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)  # This returns when the shell continues the job.
        _send(paused, signal.SIGCONT)

    in_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if in_main_thread and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, pause))
        yield
