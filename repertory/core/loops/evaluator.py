"""Scoring a policy, on demand and as a node of a run."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from repertory.core.acting import policy_step
from repertory.core.chunk import Tree
from repertory.core.envs.batch import FIRST, MID, EnvBatch, Finished
from repertory.core.envs.episode_info import InfoMeans
from repertory.core.replay import messages
from repertory.core.replay.service import Client
from repertory.core.replay.subscriber import Subscriber
from repertory.core.run.experiment import Experiment
from repertory.core.run.node import Node

MAX_ENVS = 10
STEP_CAP = 10_000


@dataclasses.dataclass(frozen=True)
class Scores:
    """Every episode's return and length, and how many were cut short by the evaluation's own cap."""

    returns: list[float]
    lengths: list[int]
    capped: int
    info: InfoMeans


class MeanScores(NamedTuple):
    mean_return: float
    mean_length: float
    capped: int
    info: InfoMeans


def step_cap(max_steps: int | None, time_limit: int | None) -> int:
    """The step at which an evaluation truncates an episode."""
    return max_steps or time_limit or STEP_CAP


def shares(episodes: int, envs: int) -> list[int]:
    """How many episodes each environment runs. Taking the first ones to finish would favour short ones."""
    return [len(range(i, episodes, envs)) for i in range(envs)]


def as_row(scores: MeanScores, env_steps: int, updates: int) -> dict[str, Any]:
    """An evaluation's row of metrics. The counts are those at which its parameters were published."""
    if not math.isfinite(scores.mean_return):
        raise FloatingPointError("NaN or infinity in reward.")
    names = "eval_return", "eval_length", "eval_capped", "eval_env_steps", "eval_updates"
    row = dict(zip(names, (*scores[:3], env_steps, updates), strict=True))
    return {**row, **scores.info.as_metrics("eval_success", "eval_info/")}


def evaluate(
    envs: EnvBatch,
    act: Callable[[Tree, np.ndarray], np.ndarray],
    episodes: int,
    max_steps: int | None = None,
    stopping: Callable[[], bool] = lambda: False,
) -> Scores | None:
    """Runs exactly `episodes` episodes of `act(obs, first)`, or returns None if `stopping()` comes first."""
    cap, left = step_cap(max_steps, envs.time_limit), shares(episodes, len(envs))
    finished: list[Finished] = []
    time_step = envs.reset()
    while active := [i for i, count in enumerate(left) if count]:
        if stopping():
            return None
        time_step = envs.step(act(time_step.observation, time_step.step_type == FIRST), active, cap)
        while envs.episodes:
            finished.append(envs.episodes.pop(0))
            left[finished[-1].env] -= 1
    _, returns, lengths, infos = zip(*finished, strict=True)
    capped = 0 if cap == envs.time_limit else lengths.count(cap)
    return Scores(list(returns), list(lengths), capped, InfoMeans.of(infos))


class Evaluator:
    """Scores the greedy policy every `every` steps, and once more with the run's final parameters."""

    def __init__(
        self,
        experiment: Experiment,
        node: Node,
        report: Callable[[Mapping[str, Any], bytes], None],
        stopping: Callable[[], bool],
        *,
        episodes: int,
        every: int,
        max_steps: int | None,
    ) -> None:
        setup = dataclasses.replace(experiment.actor_setup, make_env=experiment.make_eval_env)
        self.envs = setup.single_envs(node, min(episodes, MAX_ENVS), allow_fewer=True)
        self._experiment, self._report, self._stopping = experiment, report, stopping
        self._runner = experiment.policy_runner(node, len(self.envs), rows=1, greedy=True)
        self._obs = jax.tree.leaves(self._runner.inputs.obs)
        self._episodes, self._every, self._max_steps = episodes, every, max_steps
        self.finished = False

    @property
    def env_steps(self) -> int:
        return self.envs.steps

    def connect(self, client: Client) -> None:
        """Connects to a replay service, or to the one that replaced it."""
        self._client, self._subscriber = client, Subscriber(client, self._experiment.params.from_bytes)
        self._due = self._every

    def step(self) -> bool:
        """Runs an evaluation if one is due, and returns whether it did."""
        self._subscriber.refresh()
        header, plan = self._subscriber.header, self._experiment.plan
        if header is None:
            return False
        position = plan.position(header.env_steps, header.updates)
        if not (header.finished or self._due <= position < plan.steps):
            return False
        self._due = (position // self._every + 1) * self._every
        began = time.perf_counter()
        if (means := self.score(self._subscriber.params)) is None:
            return False
        row = as_row(means, header.env_steps, header.updates)
        self._report(row, self._subscriber.payload)
        # The learner needs the score for a plateau schedule, and the time to find an inline run's bottleneck.
        event = {"eval_return": row["eval_return"], "seconds": time.perf_counter() - began}
        self._client.post(messages.encode(event))
        self.finished = header.finished
        return True

    def score(self, params: Tree) -> MeanScores | None:
        """Runs one evaluation, or returns None if the run stops first."""
        self._runner.set_parameters(params, policy_step.trained_context(greedy=True))
        scores = evaluate(self.envs, self._act, self._episodes, self._max_steps, self._stopping)
        if scores is None:
            return None
        return MeanScores(
            float(np.mean(scores.returns)), float(np.mean(scores.lengths)), scores.capped, scores.info
        )

    def close(self) -> None:
        self.envs.close()

    def _act(self, obs: Tree, first: np.ndarray) -> np.ndarray:
        runner = self._runner
        for buffer, leaf in zip(self._obs, jax.tree.leaves(obs), strict=True):
            buffer[0] = leaf
        runner.inputs.step_type[0] = np.where(first, FIRST, MID)
        runner.draw_keys()
        runner.start(0)
        return runner.outputs.action[0]
