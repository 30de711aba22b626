"""The inline launcher: every node takes its turn in one thread, so one seed gives one result."""

import collections
import contextlib
import os
import traceback
from collections.abc import Iterator

import jax

from repertory.core import seeds
from repertory.core.actor import Actor
from repertory.core.experiment import Experiment
from repertory.core.replay_memory import MemoryClient, MemoryServer
from repertory.launch import roles
from repertory.launch.interrupts import Interrupts
from repertory.launch.job import Job
from repertory.launch.outcome import RunFailed
from repertory.launch.recorder import Recorder


def run(job: Job, experiment: Experiment, recorder: Recorder, interrupts: Interrupts) -> None:
    """Returns when the run has finished or has been stopped, and raises RunFailed if a node fails."""
    server = MemoryServer(experiment.table, seeds.derive(job.run.seed, "replay"))
    indices, evaluates = range(experiment.plan.actors), job.run.eval_episodes > 0
    listed = [
        ("replay", 0),
        ("learner", 0),
        *(("actor", i) for i in indices),
        *[("evaluator", 0)] * evaluates,
    ]
    recorder.nodes((role, index, os.getpid()) for role, index in listed)

    def stopping() -> bool:
        return bool(interrupts.received) or recorder.goal_met

    @contextlib.contextmanager
    def node(role: str, index: int = 0) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            report = traceback.format_exc()
            (job.out / "logs" / f"{role}-{index}.log").write_text(report)
            if job.run.debug:
                raise  # A debugger's post-mortem should land where it happened.
            raise RunFailed(f"{roles.node_name(role, index)} failed:\n{report.rstrip()}") from error

    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.disable_jit(job.run.debug))
        actors, evaluator = [], None
        for index in indices:
            with node("actor", index):
                actors.append(
                    stack.enter_context(contextlib.closing(Actor(experiment, MemoryClient(server), index)))
                )
        if evaluates:
            with node("evaluator"):
                evaluator = roles.start_evaluator(
                    job, experiment, MemoryClient(server), recorder.hear, stopping
                )
                stack.callback(evaluator.close)
        with node("learner"):
            learner = roles.start_learner(experiment, MemoryClient(server), recorder.hear)
        order = collections.deque(indices)
        while not (learner.finished or stopping()):
            for index in order:
                with node("actor", index):
                    actors[index].step()
            order.rotate(-1)  # Or the first few would take all the room that the limiter makes.
            with node("learner"):
                # With no replay ratio there is always more to learn, so the sides take equal turns.
                while learner.step() and experiment.plan.limited and not (learner.finished or stopping()):
                    pass
            if evaluator:
                with node("evaluator"):
                    evaluator.step()
        with node("learner"):
            roles.end_learner(job, learner, recorder.hear)
