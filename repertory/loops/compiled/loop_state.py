"""What the compiled program keeps between calls, and what it exchanges with the host."""

from typing import NamedTuple

from repertory.core.chunk import Array, Chunk, Tree
from repertory.data.replay.on_device import Ring
from repertory.loops.compiled.device_actor import ActorState, Episodes, Row
from repertory.loops.progress import Progress, StepCount


class Experience(NamedTuple):
    """The environments and the random streams. With these in a checkpoint, a resume is exact."""

    actor_state: ActorState
    overlap: Row
    acting_key: Array
    learning_key: Array


class LoopState(NamedTuple):
    """All that one seed keeps on the device.

    Attributes:
        ring: replay, or None for an agent that learns in rounds.
    """

    agent: Tree
    experience: Experience
    ring: Ring | None
    progress: Progress

    def with_items(self, items: Chunk | None) -> "LoopState":
        """The same state with other items in its ring, if it has one."""
        return self._replace(ring=self.ring and self.ring._replace(items=items))  # type: ignore[arg-type]


class HostInputs(NamedTuple):
    """What the host tells one seed for a call. The seed gathers nothing more once it is at `pause_at`.

    `env_params` has those of the environment's params that a curriculum has set.
    """

    is_running: Array
    pause_at: StepCount
    evaluations: Array
    score: Array
    env_params: dict[str, Array]


class Limits(NamedTuple):
    """How often one call may gather items, and how often it may run a pack of updates."""

    gathers: Array
    packs: Array


class CallTotals(NamedTuple):
    """What one seed did in a call. It stops at its first fault, and at the first metric that is not finite.

    Attributes:
        packs: how often it ran a pack of updates.
        metrics: the sums, over those, of the updates' mean metrics.
        faults: as in `Gathered`.
    """

    packs: Array
    episodes: Episodes
    metrics: dict[str, Array]
    faults: dict[str, Array]


class Results(NamedTuple):
    """What a call gives the host, for each seed. `is_waiting` says that it has nothing left to do."""

    totals: CallTotals
    steps: StepCount
    is_waiting: Array
