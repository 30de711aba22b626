"""A node's identity, and the slow work that it declares so that it is not mistaken for stalled.

A node's heartbeat thread reads what the working thread has declared here.
"""

import contextlib
import enum
import threading
from collections.abc import Iterator
from typing import NamedTuple

# A joined actor's incarnation starts with this. It is sent in events and goes into seeds, so it must stay.
JOINED_PREFIX = "guest-"
COMPILER_THREAD = "compiler"  # The name of a thread that compiles in the background starts with this.


class Node(NamedTuple):
    """A node's role and number. A restarted node, or one in a resumed run, also has a new `incarnation`."""

    role: str
    number: int = 0
    incarnation: str = ""

    @property
    def actor_id(self) -> str:
        """The id that the learner assigns slots to: a joined actor's incarnation, or else the number."""
        return self.incarnation if self.incarnation.startswith(JOINED_PREFIX) else str(self.number)

    @property
    def name(self) -> str:
        return f"actor {self.number}" if self.role == "actor" else self.role

    @property
    def seed_names(self) -> tuple[str | int, ...]:
        """The names from which `seeds.derive` makes this node's seeds."""
        return (self.role, self.number, self.incarnation) if self.incarnation else (self.role, self.number)


class Activity(str, enum.Enum):
    """What a node is doing. Each value completes the sentence "The node was ... for ten seconds"."""

    # The heartbeat infers these three from the node's progress.
    WORKING = "working"
    IDLE = "idle"
    STUCK = "stuck"
    # Code declares these with `doing`.
    WAITING_FOR_REPLAY = "waiting for replay"
    COMPILING = "compiling"
    LOADING = "loading"
    SAVING = "saving"


SLOW_WORK = (Activity.COMPILING, Activity.LOADING, Activity.SAVING)
# This prompts a heartbeat. Otherwise code that hangs with the GIL just then would count as slow work still.
slow_work_has_ended = threading.Event()
_MAIN_THREADS_STACK: list[Activity] = []


class _PerThread(threading.local):
    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self.stack = _MAIN_THREADS_STACK if is_main else []
        self.milestones = [0]


_THREAD = _PerThread()


def declared() -> list[Activity]:
    """The calling thread's activities, innermost last. The list stays current, and any thread may read it."""
    return _THREAD.stack


def declared_by_main_thread() -> list[Activity]:
    return _MAIN_THREADS_STACK


def is_compiling_in_background() -> bool:
    return any(thread.name.startswith(COMPILER_THREAD) for thread in threading.enumerate())


def milestones() -> list[int]:
    """How often the calling thread has noted progress, in a list of one that stays current."""
    return _THREAD.milestones


def note_progress() -> None:
    """Says that one piece of a long task is done, such as making one of many environments."""
    _THREAD.milestones[0] += 1


@contextlib.contextmanager
def doing(activity: Activity) -> Iterator[None]:
    """Declares an activity for the length of a `with` block, or of each call of a decorated function."""
    stack = _THREAD.stack
    depth = len(stack)
    stack.append(activity)
    try:
        yield
    finally:
        del stack[depth:]
        if not depth and activity in SLOW_WORK:
            slow_work_has_ended.set()
