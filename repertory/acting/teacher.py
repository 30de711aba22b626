"""Another run's greedy policy, which labels the learner's batches with the actions that it would take."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from repertory.acting import exported_program
from repertory.core.agent import Agent, Context
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.spaces import Path, pick
from repertory.core.task import TEACHER_ACTION


@dataclasses.dataclass(frozen=True)
class Teacher:
    """It holds all that it needs, so a learner on another host does without the teacher's folder.

    Attributes:
        program: an exported function from the fields of N observations to actions, as agents see both.
        paths: where each of those fields is in the student's observations.
    """

    program: bytes
    paths: tuple[Path, ...]

    def labelling(self, agent: Agent) -> Agent:
        """The agent with `TEACHER_ACTION` in each batch's `info`, from before any add-on has changed it."""
        exported = functools.cache(functools.partial(exported_program.deserialize, self.program))

        def labelled(chunk: Chunk) -> Chunk:
            steps = (pick(chunk.obs, path)[:, :-1] for path in self.paths)
            fields = [
                each.reshape(-1, *each.shape[2:]).astype(wanted.dtype)
                for each, wanted in zip(steps, exported().in_avals, strict=True)
            ]
            action = exported_program.over_rows(exported().call)(fields).reshape(chunk.action.shape)
            return chunk._replace(info={**chunk.info, TEACHER_ACTION: action.astype(chunk.action.dtype)})

        def update(state: Tree, batches: Mapping[str, Chunk], context: Context, key: Array) -> Any:
            return agent.update(state, {name: labelled(each) for name, each in batches.items()}, context, key)

        return dataclasses.replace(agent, update=update)
