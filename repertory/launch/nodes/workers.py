"""The nodes that a run has, and the worker that does each one's job. They are the same for every launcher."""

from collections.abc import Callable

from repertory.core.run.node import Node
from repertory.data.datasets.sampler import DatasetSampler
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.nodes import messages
from repertory.launch.nodes.checkpointing import CheckpointingLearner
from repertory.launch.nodes.main_loop import Worker
from repertory.launch.nodes.messages import Send
from repertory.loops.actor import Actor
from repertory.loops.evaluator import Evaluator
from repertory.store.checkpoint import StartPoint


def nodes_of(job: Job) -> list[Node]:
    """Every node of a run. Replay is listed even where it shares the learner's process."""
    run = job.run
    counts = {
        "replay": not run.replay_host,
        "learner": 1,
        "actor": run.actors or 0,
        "evaluator": run.eval_episodes > 0,
    }
    return [Node(role, number) for role, count in counts.items() for number in range(count)]


def create(
    node: Node,
    job: Job,
    experiment: Experiment,
    start: StartPoint,
    send: Send,
    should_stop: Callable[[], bool],
    sampler: DatasetSampler | None = None,
) -> Worker:
    """A node's worker. A learner loads the run's dataset itself, unless it is given a `sampler` of it."""
    if node.role == "learner":
        return CheckpointingLearner(
            job, experiment, sampler or job.load_dataset(experiment.agent), start, send
        )
    if node.role == "actor":
        return Actor(experiment.actor_setup, node)
    assert job.run.eval_every is not None
    return Evaluator(
        experiment,
        node,
        lambda row, params: send(messages.Evaluation(row, params)),
        should_stop,
        episodes=job.run.eval_episodes,
        every=job.run.eval_every,
        max_steps=job.run.eval_max_steps,
    )


def finish(worker: Worker, send: Send) -> None:
    """Has a worker save and report what it must, once it has finished or has been told to stop."""
    if isinstance(worker, CheckpointingLearner):
        worker.finish()
    elif isinstance(worker, Actor):
        send(messages.ActorDone(worker.count))
