"""Makes the first state of a run with `--init-from`, scores it, and saves it as a checkpoint."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box

from repertory.acting.actor_setup import envs_to_play
from repertory.core import spaces
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.envs import space_json
from repertory.envs.evaluation import Scores
from repertory.envs.roster import Roster
from repertory.job import fine_tuning
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.nodes import checkpointing, messages
from repertory.launch.supervision.run_state import RunState
from repertory.loops import evaluator, learner
from repertory.loops.progress import Counters
from repertory.runtime import cleanup, seeds, trees
from repertory.runtime.console import say
from repertory.runtime.nodes import Node
from repertory.runtime.user_code import as_usage_error
from repertory.store import checkpoint, run_folder
from repertory.store.checkpoint import StartPoint
from repertory.workflows import scoring
from repertory.workflows.init_from import copying, fitting, source_run
from repertory.workflows.init_from.source_run import SourceRun
from repertory.workflows.preflight import Prepared

_COMPARED_STEPS, _ROUNDS, _STEPS_PER_ROUND, _MOST_BYTES = 400, 4, 6_000, 200e6
_UNTRAINED_TRIES = 3
_SAME, _CLOSE = 5e-3, 0.15
_NODE = Node("evaluator", incarnation="init-from")


def _but_for_bounds(space: Any) -> Tree:
    def form(leaf: Any) -> Any:
        if not isinstance(leaf, Box):
            return space_json.to_json(leaf)
        return leaf.shape, "float" if leaf.low.dtype.kind == "f" else leaf.low.dtype.name

    return spaces.map_space(form, space)


def _with_source_bounds(own: Any, theirs: Any) -> Any:
    """The source's space if only bounds differ, since a policy can read values beyond those it has seen."""
    if own is None or theirs is None:
        return own
    return theirs if _but_for_bounds(own) == _but_for_bounds(theirs) else own


def _is_same_game(own: Roster | None, theirs: Roster | None) -> bool:
    if own is None or theirs is None:
        return own is theirs
    observation_spaces = {
        agent: _with_source_bounds(space, theirs.observation_spaces.get(agent))
        for agent, space in own.observation_spaces.items()
    }
    state_space = _with_source_bounds(own.state_space, theirs.state_space)
    alike = dataclasses.replace(own, observation_spaces=observation_spaces, state_space=state_space)
    return alike.to_json() == theirs.to_json()


def _check_spaces(job: Job, source: SourceRun) -> None:
    deployed = source.greedy.without_critic_keys()
    own, theirs = deployed.part_of(job.env.observation_space), deployed.observation_space
    if not _is_same_game(job.env.roster, source.greedy.env.roster):
        raise UsageError(
            f"Nothing in {source.path} fits this run. To start from a game's policy, a run needs the same "
            "agents, spaces and groups, the same self-play, and a critic that sees the same."
        )
    exactly = source.greedy.description.has_env is not False and job.env.make_env is not None
    try:
        scoring.check_spaces(_with_source_bounds(own, theirs), job.env.action_space, deployed, exactly)
    except UsageError as error:
        raise UsageError(f"Nothing in {source.path} fits this run, whose spaces differ. {error}") from error
    if exactly and space_json.from_json(space_json.to_json(own)) != theirs:
        say("The observations have other bounds than the source's. They are taken to be in the same units.")


def _byte_scales(space: Any) -> list[Any]:
    """The default networks divide uint8 observations by their upper bounds."""
    boxes = (leaf for _, leaf in spaces.leaves(space) if isinstance(leaf, Box))
    return [box.high.tolist() for box in boxes if box.dtype == np.uint8]


def _why_no_networks(job: Job, source: SourceRun) -> str | None:
    theirs = source.greedy.env
    differing = dict(source_run.differing_settings(job.config, source))
    if changed := differing.keys() & source_run.CHANGE_MEANING:
        return f"agent.{min(changed)} differs"
    if theirs.rules_in_effect.scale_images != job.env.rules_in_effect.scale_images:
        return "scale_images differs"
    if _byte_scales(theirs.observation_space) != _byte_scales(job.env.observation_space):
        return "uint8 observations are scaled by other bounds"
    if theirs.rules_in_effect.action_unit != job.env.rules_in_effect.action_unit:
        return "action_unit differs"
    return None if theirs.action_space == job.env.action_space else "the actions' bounds differ"


def _streams(job: Job, experiment: Experiment, arrays: Any, stack: contextlib.ExitStack) -> fitting.Streams:
    if job.env.make_env:
        envs = envs_to_play(job.env, job.run.seed, _NODE, 1 if job.env.why_only_one else fitting.STREAMS)
        return fitting.FromEnvs(stack.enter_context(contextlib.closing(envs)))
    sampler = job.load_dataset(experiment.agent, arrays)
    assert sampler is not None
    return fitting.FromDataset(sampler.data, job.run.seed)


def _copied(state: Tree, job: Job, source: SourceRun) -> Tree:
    """The state with whatever fits it from the source. It says what that is."""
    if job.env.roster:
        state = copying.of_game(state, source, _why_no_networks(job, source))
        say(
            f"From {source.path} this run takes all networks and normalisers. "
            "It leaves the optimisers and any replay."
        )
        return state
    copy = copying.Copy(state, source, _why_no_networks(job, source))
    left = [f"{name}, since {why}" for name, why in copy.left.items()]
    say(f"From {source.path} this run takes {', '.join(copy.taken) or 'no weights'}.")
    new = f" It has new weights for {', '.join(copy.new)}." * bool(copy.new)
    say(f"It leaves {'; '.join([*left, 'the optimisers and any replay'])}.{new}")
    return copy.state


def _acting_as_source(state: Tree, job: Job, experiment: Experiment, source: SourceRun, streams: Any) -> Tree:
    """Equal names and shapes do not make equal policies, so the two are always compared by their actions."""
    student, teacher = fitting.Student(experiment), fitting.Teacher(source, job.env.actions, job.run.seed)
    step_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(experiment.task.observation))
    steps = min(_STEPS_PER_ROUND, int(_MOST_BYTES / _ROUNDS / step_bytes))
    compared = teacher.label(streams, min(steps, _COMPARED_STEPS))
    if student.agreement(state, compared).is_within(_SAME):
        return state
    copied = copying.layer_by_layer(state, student.arrays, source)
    if copied is not None and student.agreement(copied, compared).is_within(_SAME):
        say("The new policy has the same layers as the source's, so it takes their weights.")
        return copied
    say("The new policy does not yet act as the source's does, so it is fitted to the source's actions.")
    gathered: list[fitting.Examples] = []
    for index in range(_ROUNDS):
        key = seeds.random_key(job.run.seed, "init-from", index)
        gathered.append(
            teacher.label(streams, steps, student.acting(state, len(streams), key) if index else None)
        )
        # Earlier rounds are repeated to fill the arrays, whose shapes then stay the same.
        repeated = (gathered[each % len(gathered)] for each in range(_ROUNDS))
        try:
            state = student.fit(state, jax.tree.map(lambda *parts: np.concatenate(parts, 1), *repeated), key)
        except UsageError as error:
            raise UsageError(f"Nothing in {source.path} fits this run's policy: {error}.") from error
    agreement = student.agreement(state, teacher.label(streams, steps // 3))
    say(f"{agreement}." + " That is a poor fit." * (not agreement.is_within(_CLOSE)))
    return state


class WarmStart:
    """The constructor does all the work, on the CPU, and raises UsageError if nothing fits."""

    def __init__(self, prepared: Prepared, arrays: Any) -> None:
        self._job, self._experiment = job, experiment = prepared[:2]
        source = SourceRun(str(job.run.init_from), job.factory)
        _check_spaces(job, source)
        init = jax.jit(lambda key: trees.without_weak_types(experiment.agent.init(key)))
        fresh = init(seeds.random_key(job.run.seed, "init"))
        self._unbounded = checkpoint.not_finite(fresh)
        if job.has_trust_region:
            self._state = dataclasses.replace(fresh, inner=_copied(fresh.inner, job, source))
        else:
            self._state = _copied(fresh, job, source)
        with (
            as_usage_error(f"Cannot start from {source.path}"),
            seeds.global_generators(job.run.seed),
            cleanup.new_processes_end_with_this_one(),
        ):
            if job.env.roster:
                self._state = copying.as_saved_policy(self._state, experiment.agent.publish, source)
            else:
                with contextlib.ExitStack() as stack:
                    streams = _streams(job, experiment, arrays, stack)
                    self._state = _acting_as_source(self._state, job, experiment, source, streams)
            self._evaluation = self._evaluate() if job.run.eval_episodes else None
            if job.has_trust_region:
                self._anchor(init)

    def save(self) -> None:
        """Writes the first checkpoint. From then on, the run needs its source no more."""
        job, experiment = self._job, self._experiment
        random = np.random.default_rng(seeds.derive(job.run.seed, "learner")).bit_generator.state
        progress = Counters(random=random).to_save()
        snapshot = checkpoint.Snapshot(self._state, progress, self._unbounded)
        with run_folder.writing(job.out):
            checkpoint.save(
                job.out / "checkpoints", snapshot, checkpointing.describe_run(job, experiment), None, 1
            )
        run_folder.note_checkpoint(job.out)

    def begin(self, state: RunState) -> StartPoint:
        """Makes its score the run's first evaluation, and says where the learner starts."""
        if self._evaluation:
            state.hear(self._evaluation)
        return StartPoint(str(checkpoint.folders(self._job.out / "checkpoints")[-1]))

    def _anchor(self, init: Callable[[Array], Tree]) -> None:
        """Centres the trust region on the policy. An untrained one's score says how much there is to lose."""
        experiment, scores = self._experiment, None
        if self._evaluation:
            own = self._evaluation.row["eval_return"]
            for attempt in range(_UNTRAINED_TRIES):  # Initial weights are sometimes good by luck.
                key = seeds.random_key(experiment.seed, "init", *([attempt] if attempt else []))
                scores = own, self._score(init(key)).mean_return
                if scores[1] < own:
                    break
        self._state = fine_tuning.begin(
            experiment.agent, experiment.task, self._state, experiment.plan.steps, scores
        )
        until = int(self._state.region.frozen_until)
        say(f"The policy is frozen for {until:,} steps, while any critics learn its values.")

    def _score(self, state: Tree) -> Scores:
        run, experiment = self._job.run, self._experiment
        scorer = evaluator.Evaluator(
            experiment, _NODE, print, bool, episodes=run.eval_episodes, every=1, max_steps=run.eval_max_steps
        )
        with contextlib.closing(scorer):
            scores = scorer.score(experiment.agent.publish(state))
        assert scores is not None
        return scores

    def _evaluate(self) -> messages.Evaluation:
        experiment, scores = self._experiment, self._score(self._state)
        params = experiment.agent.publish(self._state)
        say(f"Before any training, the policy's evaluation return is {scores.mean_return:.4g}.")
        return messages.Evaluation(scores.as_row(0, 0), learner.as_payload(experiment, params))
