"""Steps a batch of environments into preallocated arrays, and cuts the stream into items."""

import collections
import time
from collections.abc import Sequence

import jax
import numpy as np

from repertory.core import frames
from repertory.core.agent import Context
from repertory.core.chunk import Chunk, Tree
from repertory.core.environments import FIRST, LAST
from repertory.core.experiment import Experiment, Node
from repertory.core.messages import named_leaves


class Rollout:
    """Consecutive items overlap by just enough that every row starts exactly one window."""

    def __init__(self, experiment: Experiment, node: Node) -> None:
        self._plan, self._layout = experiment.plan, experiment.items
        count, rows = self._plan.envs_per_actor, self._plan.span + 1
        self.envs = experiment.envs(node, count)
        self._player = player = experiment.player(node, count, rows, greedy=False)
        # Time leads, so that a step writes one contiguous row of each array.
        self._rows = Chunk(
            obs=player.seen.obs,
            first=player.seen.first,
            reward=np.zeros((rows, count), np.float32),
            terminal=np.zeros((rows, count), bool),
            weight=None,
            **player.chosen._asdict(),
        )
        self._obs = jax.tree.leaves(self._rows.obs)
        self._filled = 0
        self.seconds: dict[str, float] = collections.defaultdict(float)  # The caller empties it.
        places = np.linspace(0, 1, self._plan.actors * count, dtype=np.float32)
        self._rank = places[node.number :: self._plan.actors]
        self._time_step = self.envs.reset()
        self._observe(0)
        # So that it compiles while the learner does. The first step resets the memory again.
        player.follow(experiment.params.zeros(), self._context(0))
        player.act(0)

    def gather(self, params: Tree, env_steps: int) -> np.ndarray:
        """Steps every environment until each has one more item, and returns those."""
        plan = self._plan
        self._player.follow(params, self._context(env_steps))
        self._player.draw_keys()
        if plan.whole_episodes:
            self._run_episodes()
            return self._pack()
        for row in range(self._filled, plan.span):
            self._step(row)
        items = self._pack()
        self._filled = plan.span - plan.advance
        for buffer in jax.tree.leaves(self._rows):
            buffer[: self._filled + 1] = buffer[plan.advance :]
        return items

    def _step(self, row: int, only: Sequence[int] | None = None, cap: int | None = None) -> None:
        rows, began = self._rows, time.perf_counter()
        self._player.act(row)
        chosen = time.perf_counter()
        self._time_step = self.envs.step(rows.action[row], only, cap)
        self.seconds["acting"] += chosen - began
        self.seconds["env"] += time.perf_counter() - chosen
        rows.reward[row], rows.terminal[row] = self._time_step.reward, self._time_step.discount == 0
        self._observe(row + 1)

    def _run_episodes(self) -> None:
        """One episode in each environment. All are waited for, since the first to end are the short ones."""
        for buffer in jax.tree.leaves(self._rows):
            buffer[...] = 0
        self._observe(0)
        running, lengths = np.arange(len(self.envs)), np.zeros(len(self.envs), int)
        while len(running):
            self._step(lengths.max(), running.tolist(), cap=self._plan.span)
            lengths[running] += 1
            running = running[self._time_step.step_type[running] != LAST]
        self._rows.first[1:] = np.arange(self._plan.span)[:, None] >= lengths  # Padding has weight zero.
        self._time_step = self.envs.reset()

    def _pack(self) -> np.ndarray:
        plan, rows = self._plan, self._rows
        items = self._layout.empty(len(self.envs))
        starts = jax.tree.map(lambda leaf: leaf[:: plan.stride], rows.carry)
        obs = frames.squeeze(rows.obs) if self._layout.stacked else rows.obs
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

    def _observe(self, row: int) -> None:
        for buffer, leaf in zip(self._obs, self.envs.fields):  # noqa: B905
            buffer[row] = leaf
        self._rows.first[row] = self._time_step.step_type == FIRST
