"""The identity of one actor, learner, evaluator or replay server in a run."""

from typing import NamedTuple

JOINED_PREFIX = "guest-"


class Node(NamedTuple):
    """A node that replaces another, or starts in a resumed run, has an `incarnation` of its own."""

    role: str
    number: int = 0
    incarnation: str = ""

    @property
    def lease_name(self) -> str:
        """A guest, which has joined from another host, goes by its incarnation. Others go by their place."""
        return self.incarnation if self.incarnation.startswith(JOINED_PREFIX) else str(self.number)

    @property
    def name(self) -> str:
        return f"actor {self.number}" if self.role == "actor" else self.role

    @property
    def words(self) -> tuple[str | int, ...]:
        """What its seeds are derived from."""
        return (self.role, self.number, self.incarnation) if self.incarnation else (self.role, self.number)
