"""The worker behind each role, the same under every launcher."""

from collections.abc import Callable
from typing import Protocol

from repertory.core.loops.actor import Actor
from repertory.core.loops.evaluator import Evaluator
from repertory.core.replay.service import Client
from repertory.core.run.experiment import Experiment, Node
from repertory.core.storage.checkpoint import Start
from repertory.launch.job.job import Job
from repertory.launch.nodes.checkpointing import SavingLearner, Tell


class Worker(Protocol):
    """Does a bounded piece of work at each step, and never waits for long."""

    @property
    def finished(self) -> bool: ...

    def join(self, client: Client) -> None:
        """Starts on a replay service."""

    def step(self) -> bool:
        """Says whether there was anything to do."""

    def close(self) -> None: ...


def nodes(job: Job, life: str) -> list[Node]:
    """Every node of the run. Unless replay has a process or a host of its own, the learner's hosts it."""
    run = job.run
    counts = {
        "replay": not run.replay_host,
        "learner": 1,
        "actor": run.actors or 0,
        "evaluator": run.eval_episodes > 0,
    }
    return [Node(role, number, life) for role, count in counts.items() for number in range(count)]


def start(
    node: Node, job: Job, experiment: Experiment, origin: Start, tell: Tell, stopping: Callable[[], bool]
) -> Worker:
    if node.role == "learner":
        return SavingLearner(job, experiment, origin, tell)
    if node.role == "actor":
        return Actor(experiment, node)
    assert job.run.eval_every is not None
    return Evaluator(
        experiment,
        node,
        lambda row, payload: tell("evaluation", row, payload),
        stopping,
        episodes=job.run.eval_episodes,
        every=job.run.eval_every,
        max_steps=job.run.eval_max_steps,
    )


def end(worker: Worker, tell: Tell) -> None:
    """What a worker has to save or to say when it has finished or been stopped."""
    if isinstance(worker, SavingLearner):
        worker.end()
    elif isinstance(worker, Actor):
        tell("acted", {"actor_steps": worker.count})
