"""The identity of one actor, learner, evaluator or replay server in a run."""

from typing import NamedTuple

# A joined actor's incarnation starts with this. It is sent in events and goes into seeds, so it must stay.
JOINED_PREFIX = "guest-"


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
