"""Ctrl-C, SIGTERM and a closed terminal always end the work, and a run saves first.

Python runs a signal's handler in the main thread, between two bytecodes. So a handler alone is not enough:

- Its exception can be swallowed, by a garbage-collection callback or a bare `except`. It is raised again.
- It does not run while the main thread is in native code. A thread hears the signal instead.
- No thread runs if that native code holds the GIL. The process of `gil_monitor.py` then kills this one.
"""

import _thread
import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from repertory.launch.supervision import gil_monitor
from repertory.runtime import console, nodes
from repertory.runtime.console import say

_HANG_UP = getattr(signal, "SIGHUP", None)
_TICK_SECONDS = 0.25
# The time that the main thread has to unwind, when nothing is left to save, before the process is ended.
_UNWIND_SECONDS = 3.0
# A script has code of its own to run after the exception, so a slow native call gets longer to return.
_SCRIPTS_EXTRA_SECONDS = 10.0
_HINT_SECONDS = 6.0
# Those that have been entered in the main thread, innermost last. The innermost one takes the signals.
_entered: list["StopSignals"] = []
_gil_limits = [math.inf]


class StopSignals:
    """Takes the signals for the length of a `with` block. Blocks may nest.

    With `saves_first`, the first signal is only noted, so that a run can save and end, and a second one
    raises at once. Without it, the first one raises.
    """

    def __init__(self, saves_first: bool = True) -> None:
        self._saves_first, self._stack = saves_first, contextlib.ExitStack()
        # The handler and the listener's thread each see every signal, but either may be the first to.
        self._handled, self._heard = list[int](), list[int]()
        self._requested, self._is_retry = 0, False
        self._ticks_waiting = self._ticks_unwinding = 0

    @property
    def received(self) -> int:
        """The first signal's number, or zero."""
        return next(iter(self._handled + self._heard), self._requested)

    @property
    def repeated(self) -> bool:
        """Whether there has been a second signal."""
        return _is_repeated(self._handled) or _is_repeated(self._heard)

    def exception(self) -> BaseException:
        """The exception that stands for the signal, to be raised once the run has saved."""
        return KeyboardInterrupt() if self.received == signal.SIGINT else SystemExit(128 + self.received)

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is not threading.main_thread():
            return self
        if _entered and _entered[-1]._is_urgent:
            raise _entered[-1].exception()
        under_nohup = _HANG_UP is None or signal.getsignal(_HANG_UP) == signal.SIG_IGN
        wanted = filter(None, (signal.SIGINT, signal.SIGTERM, None if under_nohup else _HANG_UP))
        # None means a handler that was not set from Python, and so could not be put back.
        numbers = [number for number in wanted if signal.getsignal(number) is not None]
        with contextlib.ExitStack() as stack:
            if not _entered:
                stack.enter_context(_listening(numbers))
            _entered.append(self)
            stack.callback(_entered.remove, self)
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, self._handle))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._stack.close()
        # A library may have swallowed the exception, or turned it into another, such as an ImportError.
        if self._is_urgent and not isinstance(error, KeyboardInterrupt | SystemExit):
            raise self.exception() from None

    @property
    def _is_urgent(self) -> bool:
        return self.repeated if self._saves_first else bool(self.received)

    def _handle(self, number: int, _: object) -> None:
        is_retry, self._is_retry = self._is_retry, False
        if is_retry and isinstance(sys.exc_info()[1], KeyboardInterrupt | SystemExit):
            return  # The exception is on its way out.
        if not is_retry:
            self._handled.append(number)
        if self._is_urgent:
            raise self.exception()

    def _tick(self) -> None:
        """Sees to it that a signal which should raise does end the work. The listener's thread calls it."""
        if self._is_urgent:
            self._ticks_unwinding += 1
            if self._ticks_unwinding == 1:
                return  # The signal's own handler gets one tick to run.
            if may_end_process(self._ticks_unwinding * _TICK_SECONDS - _UNWIND_SECONDS):
                end_process()
            self._is_retry = True
            _thread.interrupt_main(signal.Signals(self.received))
        elif self.received == signal.SIGINT:
            self._ticks_waiting += 1
            if self._ticks_waiting * _TICK_SECONDS == _HINT_SECONDS:
                say("Waiting for the run to save. Press Ctrl-C again to end it at once.")


def _is_repeated(numbers: list[int]) -> bool:
    """A closing terminal sends SIGHUP twice, and a logout may add SIGTERM. Neither is a user's impatience."""
    return any(each == signal.SIGINT or _HANG_UP not in (each, numbers[0]) for each in numbers[1:])


def received() -> int:
    """The number of a signal that has come for the work under way, or zero."""
    return max((each.received for each in _entered), default=0)


def request_stop() -> None:
    """Has the effect of a first SIGTERM, and never counts as a second signal. Any thread may call it."""
    for each in _entered[-1:]:
        each._requested = signal.SIGTERM


def may_end_process(seconds_overdue: float) -> bool:
    """Whether the process may be ended, since its main thread is that late in coming back from native code.

    An interactive session never is, since it holds the user's other work. A script waits for a compilation.
    """
    if console.owns_process():
        return seconds_overdue >= 0
    is_compiling = nodes.declared_by_main_thread()[-1:] == [nodes.Activity.COMPILING]
    return seconds_overdue >= _SCRIPTS_EXTRA_SECONDS and not (is_compiling or hasattr(sys, "ps1"))


@contextlib.contextmanager
def limiting_gil_holds(seconds: float) -> Iterator[None]:
    """Has the process killed, with no signal, if native code holds the GIL for that long within the block."""
    _gil_limits.append(seconds)
    try:
        yield
    finally:
        _gil_limits.pop()


def end_process(status: int | None = None) -> NoReturn:
    """Exits without waiting for any other thread. By default, the status is that of the signal, or else 1."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.write("\x1b[?25h" if stream.isatty() else "")  # The live display hides the cursor.
            stream.flush()
    os._exit(status or (128 + received() if received() else 1))


@contextlib.contextmanager
def ending_the_process() -> Iterator[None]:
    """For the whole work of a process of Repertory's own. After a signal, no thread can hold up its exit."""
    console.take_process()
    try:
        with StopSignals(saves_first=False):
            yield
    except (KeyboardInterrupt, SystemExit) as stop:
        status = stop.code if isinstance(stop, SystemExit) else 128 + signal.SIGINT
        if isinstance(status, int) and status > 128:
            if nodes.is_compiling_in_background():  # XLA cannot be interrupted.
                end_process(status)
            deadline = threading.Timer(_UNWIND_SECONDS, end_process, [status])
            deadline.daemon = True
            deadline.start()
        raise


@contextlib.contextmanager
def _listening(numbers: list[int]) -> Iterator[None]:
    """Python's handler in C writes each signal's number to the wake-up socket, whatever the threads do."""
    with contextlib.ExitStack() as stack:
        ours, other_end = map(stack.enter_context, socket.socketpair())
        wake_up, signs_of_life = other_end, None
        if os.name == "posix" and not hasattr(sys, "ps1"):
            # The monitor reads the numbers first, and sends them back.
            wake_up, signs_of_life = ours, stack.enter_context(_gil_monitor(other_end, numbers))
        wake_up.setblocking(False)
        ours.settimeout(_TICK_SECONDS)
        arguments = ours, signs_of_life, numbers
        listener = threading.Thread(target=_listen, args=arguments, name="signals", daemon=True)
        listener.start()
        stack.callback(listener.join)
        stack.callback(ours.shutdown, socket.SHUT_RDWR)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wake_up.fileno()))
        yield


@contextlib.contextmanager
def _gil_monitor(signals_link: socket.socket, numbers: list[int]) -> Iterator[socket.socket]:
    """Starts the monitor with these signals blocked, and yields the socket for signs of life."""
    command = [sys.executable, "-I", "-S", gil_monitor.__file__, *(str(int(each)) for each in numbers)]
    with contextlib.ExitStack() as stack:
        signs_of_life, its_end = map(stack.enter_context, socket.socketpair())
        signs_of_life.setblocking(False)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            monitor = subprocess.Popen(command, stdin=signals_link.fileno(), stdout=its_end.fileno())
            stack.enter_context(monitor)
            stack.callback(monitor.kill)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield signs_of_life


def _listen(link: socket.socket, signs_of_life: socket.socket | None, numbers: list[int]) -> None:
    last_tick = time.monotonic()
    while True:
        heard = b""
        with contextlib.suppress(TimeoutError):
            if not (heard := link.recv(256)):
                return
        for signals in _entered[-1:]:
            signals._heard += [each for each in heard if each in numbers]
            if time.monotonic() - last_tick >= _TICK_SECONDS:
                last_tick = time.monotonic()
                signals._tick()
        if signs_of_life:
            with contextlib.suppress(OSError):
                signs_of_life.send(f"{_gil_limits[-1]}\n".encode())


def _forget_in_child() -> None:
    """A forked process, such as a worker of an AsyncVectorEnv, must not report its signals as this one's."""
    if _entered:
        _entered.clear()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if isinstance(getattr(signal.getsignal(number), "__self__", None), StopSignals):
                # A terminal signals the whole group, and the run still needs its environments to save.
                signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else lambda *_: None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
