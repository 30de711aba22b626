"""Scoring a policy, on demand and as a node of a run."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from repertory.acting import policy_step
from repertory.acting.policy_runner import PolicyRunner
from repertory.core.chunk import Tree
from repertory.data.replay import service
from repertory.data.replay.service import Client, Subscriber
from repertory.envs import playing
from repertory.envs.batch import FIRST, MID, EnvBatch, Finished, shares
from repertory.envs.episodes import InfoMeans
from repertory.envs.games import Games
from repertory.job.actor_setup import ActorSetup
from repertory.job.experiment import Experiment
from repertory.runtime import nodes, seeds
from repertory.runtime.nodes import Node

MAX_ENVS = 10
STEP_CAP = 10_000
EARLIER_VERSIONS = "earlier_versions"
Stopping = Callable[[], bool]


@dataclasses.dataclass(frozen=True)
class Scores:
    """Every episode's return and length, and how many were cut short by the evaluation's own cap."""

    returns: list[float]
    lengths: list[int]
    capped: int
    info: InfoMeans


class MeanScores(NamedTuple):
    """`other_returns` are those of a game's groups, and that against earlier versions in self-play."""

    mean_return: float
    mean_length: float
    capped: int
    info: InfoMeans
    other_returns: Mapping[str, float] = {}


def step_cap(max_steps: int | None, time_limit: int | None) -> int:
    """The step at which an evaluation truncates an episode."""
    return max_steps or time_limit or STEP_CAP


def as_row(scores: MeanScores, env_steps: int, updates: int) -> dict[str, Any]:
    """An evaluation's row of metrics. The counts are those at which its parameters were published."""
    if not math.isfinite(scores.mean_return):
        raise FloatingPointError("NaN or infinity in reward.")
    names = "eval_return", "eval_length", "eval_capped", "eval_env_steps", "eval_updates"
    row = dict(zip(names, (*scores[:3], env_steps, updates), strict=True))
    row |= {f"eval_return/{name}": each for name, each in scores.other_returns.items()}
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
        nodes.note_progress()
        time_step = envs.step(act(time_step.observation, time_step.step_type == FIRST), active, cap)
        while envs.episodes:
            finished.append(envs.episodes.pop(0))
            left[finished[-1].env] -= 1
    return summarise(finished, None if cap == envs.time_limit else cap)


def summarise(finished: Sequence[Finished], cap: int | None) -> Scores:
    """`cap` is the length at which the evaluation itself has cut episodes, if it has."""
    _, returns, lengths, infos, _ = zip(*finished, strict=True)
    return Scores(list(returns), list(lengths), lengths.count(cap), InfoMeans.of(infos))


def _means(scores: Scores, other_returns: Mapping[str, float]) -> MeanScores:
    returns, lengths = float(np.mean(scores.returns)), float(np.mean(scores.lengths))
    return MeanScores(returns, lengths, scores.capped, scores.info, other_returns)


class _InEnvs:
    """Scores a policy in environments of one agent."""

    def __init__(self, experiment: Experiment, setup: ActorSetup, node: Node, count: int) -> None:
        self.envs = setup.single_envs(node, count, allow_fewer=True)
        self.runner = experiment.policy_runner(node, len(self.envs), rows=1, greedy=True)
        self._obs = jax.tree.leaves(self.runner.inputs.obs)

    def score(
        self, params: Tree, episodes: int, max_steps: int | None, stopping: Stopping
    ) -> MeanScores | None:
        scores = evaluate(self.envs, self._act, episodes, max_steps, stopping)
        return None if scores is None else _means(scores, {})

    def _act(self, obs: Tree, first: np.ndarray) -> np.ndarray:
        for buffer, leaf in zip(self._obs, jax.tree.leaves(obs), strict=True):
            buffer[0] = leaf
        return _act(self.runner, np.where(first, FIRST, MID))


class _InGames:
    """Scores a policy in games. In self-play it meets a random opponent, and then each earlier version."""

    def __init__(self, experiment: Experiment, setup: ActorSetup, node: Node, count: int) -> None:
        self.envs = setup.games(node, count)
        self.runner = experiment.policy_runner(node, len(self.envs), rows=1, greedy=True)
        self._obs = [leaf[0] for leaf in jax.tree.leaves(self.runner.inputs.obs)]
        self._random = playing.RandomPlay(seeds.derive(experiment.seed, *node.seed_names, "opponent"))

    def score(
        self, params: Tree, episodes: int, max_steps: int | None, stopping: Stopping
    ) -> MeanScores | None:
        games, cap, roster = self.envs, step_cap(max_steps, None), self.envs.roster
        if roster.pool:
            finished = playing.against(games, self._play, self._random, episodes, cap, stopping)
        else:
            finished = playing.play(games, self._play, episodes, cap, stopping)
        versions, earlier = int(params.pool.filled) if roster.pool else 0, list[Finished]()
        for version in range(1, versions + 1):
            play = functools.partial(self._play, version=version)
            earlier += playing.against(games, play, None, -(-episodes // versions), cap, stopping) or []
        if finished is None or stopping():
            return None
        others = playing.returns_by(roster.groups, finished) if len(roster.groups) > 1 else {}
        if earlier:
            others[EARLIER_VERSIONS] = float(np.mean([each.episode_return for each in earlier]))
        return _means(summarise(finished, cap), others)

    def _play(self, games: Games, version: int = 0) -> dict[str, np.ndarray]:
        games.write_rows(self._obs, version)
        return games.by_agent(_act(self.runner, games.step_type))


def _act(runner: PolicyRunner, step_type: np.ndarray) -> np.ndarray:
    runner.inputs.step_type[0] = step_type
    runner.draw_keys()
    runner.start(0)
    return runner.outputs.action[0]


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
        kind: Any = _InGames if experiment.plan.roster else _InEnvs
        self._scorer = kind(experiment, setup, node, min(episodes, MAX_ENVS))
        self.envs = self._scorer.envs
        self._experiment, self._report, self._stopping = experiment, report, stopping
        self._episodes, self._every, self._max_steps = episodes, every, max_steps
        self.finished = self._has_success_flag = False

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
        self._client.post(service.encode_message(event))
        self.finished = header.finished
        return True

    def score(self, params: Tree) -> MeanScores | None:
        """Runs one evaluation, or returns None if the run stops first."""
        self._scorer.runner.set_parameters(params, policy_step.trained_context(greedy=True))
        means = self._scorer.score(params, self._episodes, self._max_steps, self._stopping)
        if means and means.info.success_rate is None and self._has_success_flag:
            return means._replace(info=means.info._replace(success_rate=0.0))  # It is set only on success.
        self._has_success_flag |= means is not None and means.info.success_rate is not None
        return means

    def close(self) -> None:
        self.envs.close()
