"""Steps a batch of environments into preallocated arrays, and cuts the stream into items."""

import collections
import time
from collections.abc import Sequence

import jax
import numpy as np

from repertory.core.agent import Context
from repertory.core.chunk import Chunk, Tree
from repertory.core.envs import frame_stack
from repertory.core.envs.batch import FIRST, LAST, Row
from repertory.core.run.experiment import Experiment
from repertory.core.run.node import Node
from repertory.core.storage.trees import named_leaves


class Rollout:
    """An actor's environments and policy, with the rows of the items in progress.

    Consecutive items of an environment overlap, by just enough that no window is skipped or repeated.
    """

    def __init__(self, experiment: Experiment, node: Node) -> None:
        self._plan, self._layout = experiment.plan, experiment.items
        count, rows = self._plan.envs_per_actor, self._plan.span + 1
        self.envs = experiment.envs(node, count)
        self._runner = runner = experiment.policy_runner(node, count, rows, greedy=False)
        # Time is the first dimension, so that a step writes one contiguous row of each array.
        self._reward, self._discount = np.zeros((2, rows, count), np.float32)
        numbers, fields = (
            (runner.inputs.step_type, self._reward, self._discount),
            jax.tree.leaves(runner.inputs.obs),
        )
        self._buffers = [*numbers, *fields, *jax.tree.leaves(runner.outputs)]
        # Writing one number to a memoryview takes half as long as writing it to a NumPy array.
        self._rows = [
            Row._make([*(each[row].data for each in numbers), [each[row] for each in fields]])
            for row in range(rows)
        ]
        self._filled = 0
        self.seconds: dict[str, float] = collections.defaultdict(float)  # The caller empties it.
        places = np.linspace(0, 1, self._plan.actors * count, dtype=np.float32)
        self._rank = places[node.number :: self._plan.actors]
        self.envs.reset_into(self._rows[0])
        # Act once now, so that the policy compiles while the learner does. The first real step resets the
        # carry.
        runner.set_parameters(experiment.params.zeros(), self._context(0))
        runner.act(0)

    def gather(self, params: Tree, env_steps: int) -> np.ndarray:
        """Steps every environment until each has one more item, and returns those items."""
        plan = self._plan
        self._runner.set_parameters(params, self._context(env_steps))
        self._runner.draw_keys()
        if plan.whole_episodes:
            return self._gather_episodes()
        for row in range(self._filled, plan.span):
            self._step(row)
        items = self._make_items()
        self._filled = plan.span - plan.advance
        for buffer in self._buffers:
            buffer[: self._filled + 1] = buffer[plan.advance :]
        return items

    def _step(self, row: int, only: Sequence[int] | None = None, cap: int | None = None) -> None:
        began = time.perf_counter()
        self._runner.act(row)
        chosen = time.perf_counter()
        self.envs.step_into(self._rows[row + 1], self._runner.outputs.action[row], only, cap)
        self.seconds["acting"] += chosen - began
        self.seconds["env"] += time.perf_counter() - chosen

    def _gather_episodes(self) -> np.ndarray:
        """Runs one episode in each environment. It waits for all, since the first to end are the shortest."""
        step_type = self._runner.inputs.step_type
        for buffer in self._buffers:
            buffer[1:] = 0
        step_type[1:], self._discount[1:] = FIRST, 1  # This gives the padding a weight of zero.
        running, row = list(range(len(self.envs))), 0
        while running:
            self._step(row, running, cap=self._plan.span)
            row += 1
            running = [i for i in running if step_type[row, i] != LAST]
        items = self._make_items()
        self.envs.reset_into(self._rows[0])
        return items

    def _make_items(self) -> np.ndarray:
        """Copies the rows into one item for each environment, and checks that every float is finite."""
        plan, seen, items = self._plan, self._runner.inputs, self._layout.empty(len(self.envs))
        rows = Chunk(
            obs=seen.obs,
            first=seen.step_type == FIRST,
            reward=self._reward[1:],
            terminal=self._discount[1:] == 0,
            weight=None,
            **self._runner.outputs._asdict(),
        )
        starts = jax.tree.map(lambda leaf: leaf[:: plan.stride], rows.carry)
        obs = frame_stack.squeeze(rows.obs) if self._layout.stacked else rows.obs
        filled = named_leaves(rows._replace(obs=obs, carry=starts))
        fields = jax.tree.leaves(self._layout.chunk(items))
        for (name, source), field in zip(filled.items(), fields, strict=True):
            field[...] = source[: field.shape[1]].swapaxes(0, 1)
            if field.dtype.kind == "f" and not np.isfinite(field).all():
                raise FloatingPointError(f"NaN or infinity in {name[1:].replace('obs', 'observation', 1)}.")
        return items

    def _context(self, env_steps: int) -> Context:
        progress = min(1.0, env_steps / self._plan.steps)
        return Context(steps=np.float32(env_steps), progress=np.float32(progress), rank=self._rank)
