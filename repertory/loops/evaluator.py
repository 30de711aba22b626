"""The evaluator: scores a run's greedy policy, as a node of the run."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from repertory.acting import policy_step
from repertory.acting.actor_setup import envs_to_play
from repertory.core.chunk import Tree
from repertory.data.items import Rows
from repertory.data.replay import service
from repertory.data.replay.service import Client, ParameterHeader, Subscriber
from repertory.envs import evaluation
from repertory.envs.episodes import Finished, InfoAverager, returns_by
from repertory.envs.evaluation import Cap, Scores
from repertory.envs.games import Games
from repertory.job.experiment import Experiment
from repertory.runtime import seeds
from repertory.runtime.nodes import Node

EARLIER_VERSIONS = "earlier_versions"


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
        count, members = min(episodes, evaluation.MAX_ENVS), experiment.plan.envs_per_actor
        self.envs = envs_to_play(experiment.eval_env, experiment.seed, node, count, members)
        self._runner = experiment.policy_runner(node, len(self.envs), rows=1, greedy=True)
        self.envs.row = Rows(self._runner.rows).for_envs(0)
        self._experiment, self._report, self._stopping = experiment, report, stopping
        self._episodes, self._every, self._cap = episodes, every, Cap.of(max_steps, self.envs.time_limit)
        self._random_play = evaluation.RandomPlay(seeds.derive(experiment.seed, *node.seed_names, "opponent"))
        self._average_infos, self.finished = InfoAverager(), False

    @property
    def env_steps(self) -> int:
        return self.envs.steps

    def connect(self, client: Client) -> None:
        """Connects to a replay service, or to the one that replaced it."""
        self._client, self._subscriber = client, Subscriber(client, self._experiment.params.from_bytes)
        self._headers, self._due = Subscriber(client, None), self._every

    def step(self) -> bool:
        """Runs an evaluation if one is due, and returns whether it did."""
        # Only an evaluation is worth a copy of the parameters, which may have to leave a device for it.
        if not (self._header_if_due(self._headers) and (header := self._header_if_due(self._subscriber))):
            return False
        position = self._experiment.plan.position(header.env_steps, header.updates)
        self._due = (position // self._every + 1) * self._every
        began = time.perf_counter()
        if (scores := self.score(self._subscriber.params)) is None:
            return False
        row = scores.as_row(header.env_steps, header.updates)
        self._report(row, self._subscriber.payload)
        # The learner needs the score for a plateau schedule, and the time to find an inline run's bottleneck.
        event = {"eval_return": row["eval_return"], "seconds": time.perf_counter() - began}
        self._client.post(service.encode_message(event))
        self.finished = header.finished
        return True

    def score(self, params: Tree) -> Scores | None:
        """Runs one evaluation, or returns None if the run stops first."""
        self._runner.set_parameters(params, policy_step.trained_context(greedy=True))
        envs, roster, others = self.envs, self.envs.spec.roster, dict[str, float]()
        if isinstance(envs, Games) and envs.roster.pool:
            finished = self._play_against(envs, 0, self._episodes)
            versions = range(1, int(params.pool.filled) + 1)
            each = math.ceil(self._episodes / len(versions))
            earlier = [one for version in versions for one in self._play_against(envs, version, each) or ()]
            if self._stopping():
                return None
            others[EARLIER_VERSIONS] = float(np.mean([one.episode_return for one in earlier]))
        else:
            finished = evaluation.play(envs, self._act, self._episodes, self._cap, self._stopping)
        if finished is None:
            return None
        by_group = returns_by(roster.groups, finished) if roster and len(roster.groups) > 1 else {}
        return Scores.of(finished, self._cap, self._average_infos)._replace(other_returns=by_group | others)

    def close(self) -> None:
        self.envs.close()

    def _header_if_due(self, subscriber: Subscriber) -> ParameterHeader | None:
        subscriber.refresh()
        header, plan = subscriber.header, self._experiment.plan
        position = plan.position(header.env_steps, header.updates) if header else 0
        return header if header and (header.finished or self._due <= position < plan.steps) else None

    def _play_against(self, games: Games, version: int, episodes: int) -> list[Finished] | None:
        """In self-play, against one of the policy's earlier versions, or with 0, against random play."""
        games.opponent_version, opponent = version, None if version else self._random_play
        return evaluation.play_against(games, self._act, opponent, episodes, self._cap, self._stopping)

    def _act(self, envs: Any) -> np.ndarray:
        self._runner.draw_keys()
        self._runner.start(0)
        return self._runner.rows.action[0]
