"""How an actor's loop drives its policy, whether that runs in the same process or in the learner's."""

from typing import NamedTuple, Protocol

import numpy as np

from repertory.core.chunk import Tree


class StepRows(NamedTuple):
    """The policy's inputs and outputs, as [rows, N, ...] arrays. A tree is a flat list of its arrays.

    Attributes:
        step_type: FIRST resets an environment's memory, and PAUSED leaves it as it was.
        carry: the memory that the policy had before each step.
    """

    obs: list[np.ndarray]
    step_type: np.ndarray
    action: np.ndarray
    extras: list[np.ndarray]
    carry: list[np.ndarray]

    @property
    def outputs(self) -> list[np.ndarray]:
        return [self.action, *self.extras, *self.carry]

    def with_room_for(self, rows: int) -> "StepRows":
        """New arrays of the same kinds, with that many rows."""

        def like(array: np.ndarray) -> np.ndarray:
            return np.zeros((rows, *array.shape[1:]), array.dtype)

        obs, extras, carry = (list(map(like, part)) for part in (self.obs, self.extras, self.carry))
        return StepRows(obs, like(self.step_type), like(self.action), extras, carry)


class Runner(Protocol):
    """Runs a policy step by step for N environments, and keeps its memory.

    The caller writes the inputs of a row, calls `start` and then `wait`, and reads that row's outputs.
    """

    rows: StepRows

    def begin_rollout(self, params: Tree, steps: float, progress: float, rank: np.ndarray) -> None:
        """Sets the parameters and the Context's fields for the following steps."""

    def draw_keys(self) -> None:
        """Gives every row a new random key, as `begin_rollout` does. Call it before a row is used again."""

    def start(self, row: int, is_last: bool = False) -> None:
        """Asks for a row's outputs. `is_last` says that no other request will follow at once."""

    def wait(self) -> None:
        """Returns once the outputs have been written."""

    def disconnect(self) -> bool:
        """Lets go of a learner that has gone, and says whether the policy's memory went with it."""
