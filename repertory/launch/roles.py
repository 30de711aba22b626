"""Each role's start and end, the same under every launcher."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from repertory.core import checkpoint
from repertory.core.actor import Actor
from repertory.core.evaluation import Evaluator
from repertory.core.experiment import Experiment
from repertory.core.learner import Learner
from repertory.core.replay import Client
from repertory.launch.job import Job


class Tell(Protocol):
    """Sends a message to the run's Recorder."""

    def __call__(self, kind: str, fields: Mapping[str, Any], payload: bytes = b"") -> None: ...


def node_name(role: str, index: int) -> str:
    return f"actor {index}" if role == "actor" else role


def start_learner(experiment: Experiment, client: Client, tell: Tell) -> Learner:
    return Learner(experiment, client, lambda row: tell("metrics", row))


def end_learner(job: Job, learner: Learner, tell: Tell) -> None:
    if not learner.finished:
        learner.finish()
    tally, rates = learner.tally, learner.tally.warm_rates()
    checkpoint.save(job.out / "checkpoints", learner.state, env_steps=tally.env_steps, updates=tally.updates)
    actor_steps = {str(index): event["env_steps"] for index, event in tally.actors.items()}
    tell("learned", {"rates": rates, "actor_steps": actor_steps}, learner.payload)


def end_actor(actor: Actor, index: int, tell: Tell) -> None:
    tell("acted", {"actor_steps": {str(index): actor.env_steps}})


def start_evaluator(
    job: Job, experiment: Experiment, client: Client, tell: Tell, stopping: Callable[[], bool]
) -> Evaluator:
    assert job.run.eval_every is not None
    return Evaluator(
        experiment,
        client,
        lambda row, payload: tell("evaluation", row, payload),
        stopping,
        episodes=job.run.eval_episodes,
        every=job.run.eval_every,
        max_steps=job.run.eval_max_steps,
    )
