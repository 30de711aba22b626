"""`resume`: a run, from its last checkpoint. A changed setting is applied or refused, never ignored."""

import dataclasses
import functools
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from repertory.core.errors import UsageError
from repertory.core.sources import Queue
from repertory.data.plan import Plan
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.lookup import catalogue
from repertory.launch.policies import rebuilding
from repertory.launch.records.callback import Caller
from repertory.launch.runs import stored_settings
from repertory.launch.settings import overrides
from repertory.launch.supervision import recovery
from repertory.launch.supervision.run_state import RunState
from repertory.loops import fused_update
from repertory.runtime import seeds
from repertory.runtime.console import say
from repertory.settings import fields
from repertory.store import callback, checkpoint, run_folder, trust
from repertory.store.checkpoint import StartPoint
from repertory.store.result import Result
from repertory.workflows import preflight, training


def _agent_and_env(out: Path, description: Mapping[str, Any], agent: Any, env: Any) -> tuple[Any, Any]:
    agent, env = agent or description["agent"], env or description["env"]
    for word, found in (("agent", agent), ("env", env if description["has_env"] else "")):
        if found is None:
            raise UsageError(
                f"{out} was trained with an {word} that has no importable name. "
                f"Give it again, as `{word}=` in Python or as --{word} file.py:factory."
            )
    return agent, env


def _init_program(job: Job, config: Any) -> str:
    """The program that makes the initial state. A setting that changes it can have no effect on a resume."""
    init = dataclasses.replace(job, config=config).agent().init
    return (
        jax.jit(lambda key: fused_update.without_weak_types(init(key))).lower(seeds.random_key(0)).as_text()
    )


def _check_changes(job: Job, experiment: Experiment, saved: recovery.VerifiedCheckpoint) -> None:
    """Refuses a change that the checkpoint does not fit, or that could no longer have any effect."""
    saved_settings = stored_settings.at_checkpoint(saved)
    for name, asked in {"seed": job.run.seed, **job.env.rules._asdict()}.items():
        if saved_settings[name] not in (asked, getattr(job.run, name)):
            was = fields.spell(saved_settings[name])
            raise UsageError(f"{name} cannot change on a resume. It was {was}.")
    if saved_settings.get("init_from", "none") != fields.spell(job.run.init_from):
        raise UsageError("init_from cannot change on a resume. It is for a new run.")
    if json.loads(json.dumps(job.env.describe_spaces())) != saved.manifest["spaces"]:
        raise UsageError(f"The environment's spaces are not those that {job.out} was trained on.")
    before = stored_settings.config_at_checkpoint(job, saved)
    changed = {
        name: value
        for name in fields.hints(before)
        if (value := getattr(before, name)) != getattr(job.config, name)
    }
    if changed and (now := _init_program(job, job.config)) != _init_program(job, before):
        for name, value in changed.items():
            if _init_program(job, dataclasses.replace(job.config, **{name: value})) != now:
                raise UsageError(
                    f"agent.{name} cannot change on a resume, since it shapes the state that a run "
                    f"starts with. It was {fields.spell(value)}."
                )
    checkpoint.read_state(
        saved.folder, jax.eval_shape(fused_update.without_weak_types, experiment.state_shapes)
    )
    done = experiment.plan.position(saved.manifest["env_steps"], saved.manifest["updates"])
    if saved_settings["steps"] != experiment.plan.steps < done:
        raise UsageError(f"steps is the new total, and the run has already done {done:,}.")


def _mention_changed_defaults(job: Job, description: Mapping[str, Any]) -> None:
    """A run keeps only the settings that it has stored. One of format 1 began with other defaults for PPO."""
    may_use_ppo = not catalogue.is_built_in(job.agent_name) and catalogue.module_of("ppo") in sys.modules
    if (
        description["format"] == 1
        and may_use_ppo
        and not {"length", "learning_rate"} <= set(fields.hints(job.config))
    ):
        say(
            "PPO's defaults have changed since this run began, and its factory builds settings that the run "
            "has not stored. For the earlier defaults, give it ppo.Config(length=128, learning_rate=1e-3)."
        )


def finished_result(job: Job, plan: Plan) -> Result | None:
    """The stored result, if the run has spent this job's budget or has met its goal."""
    if (result := run_folder.read_result(job.out)) is None or result.status != "finished":
        return None
    goal = job.run.stop_at_return
    met = goal is not None and result.eval_return is not None and result.eval_return >= goal
    return result if met or plan.position(result.env_steps, result.updates) >= plan.steps else None


def _result_if_finished(
    job: Job, experiment: Experiment, saved: recovery.VerifiedCheckpoint | None
) -> Result | None:
    """The stored result, if there is nothing left to do."""
    if (result := finished_result(job, experiment.plan)) is None or saved is None:
        return None
    spent = experiment.plan.position(result.env_steps, result.updates) >= experiment.plan.steps
    hint = "Give a larger --steps" if spent else "Give a higher --stop-at-return, or none,"
    if stored_settings.changes(stored_settings.at_checkpoint(saved), job):
        say("The changed settings are not stored, since nothing is left to run.")
    say(f"{job.out} has already finished. {hint} to go on.")
    # The policy is that of the stored settings, whatever changes were asked for.
    if (config := stored_settings.config_at_checkpoint(job, saved)) != job.config:
        job = dataclasses.replace(job, config=config)
        experiment = job.experiment()
    return rebuilding.ensure_policy(job, experiment, saved.folder, result)


def resume(
    out: Path, agent: Any, env: Any, config: Any, flags: Mapping[str, Any], caller: Caller, is_trusted: bool
) -> Result:
    """Runs `repertory.resume`, whose docstring gives the arguments."""
    description = run_folder.describe(out)
    flags, arrays = training.split_dataset(flags)
    if arrays is not None:
        say("The run goes on with the dataset that it has stored, not with the arrays given.")
    with run_folder.locked(out):
        given = overrides.as_layer(config)
        asked = {**given[0], **flags}
        saved = recovery.latest_checkpoint(out)
        stored = stored_settings.still_valid(out, stored_settings.of_the_run(out, saved), asked)
        needed = [
            *([] if agent else trust.code_in_agent(description)),
            *([] if env else trust.code_in_env(description)),
            *trust.code_in_settings(stored, asked, out / "config.toml"),
            *trust.code_in_other_files(out),
        ]
        trust.admit(out, description, needed, is_trusted)
        agent, env = _agent_and_env(out, description, agent, env)
        in_file = stored_settings.in_folder(out, saved, agent)
        stored = stored_settings.still_valid(out, in_file, asked)
        layers = [(stored, f"{out / 'config.toml'}: "), given, (flags, "")]
        spaces = saved.manifest["spaces"] if saved else None
        env_changes = callback.read(out)
        prepare = functools.partial(
            preflight.prepare, saved_spaces=spaces, has_curriculum=caller.has_curriculum or bool(env_changes)
        )
        prepared = prepare(agent, env, out, layers, say)
        actors_changed = prepared.job.run.actors != stored.get("actors")
        if (
            isinstance(prepared.experiment.plan.source, Queue)
            and actors_changed
            and "envs_per_actor" not in asked
        ):
            stored.pop("envs_per_actor", None)  # It was each actor's share of a round.
            prepared = prepare(agent, env, out, layers, lambda notice: None)
        _mention_changed_defaults(prepared.job, description)
        if env_changes and not caller.has_curriculum:
            say("The environments get the changes that a callback has made. For more, give it again.")
        opened = reopen(prepared, saved, in_file)
        return opened if isinstance(opened, Result) else training.launch(opened, caller)


def reopen(
    prepared: preflight.Prepared, saved: recovery.VerifiedCheckpoint | None, in_file: Mapping[str, Any]
) -> training.Opened | Result:
    """A job in a locked run folder, ready to go on. If nothing is left to do, it is the run's Result."""
    if prepared.job.has_trust_region and saved and not checkpoint.has_trust_region(saved.manifest):
        job = dataclasses.replace(prepared.job, has_trust_region=False)  # It began with an earlier release.
        prepared = prepared._replace(job=job, experiment=job.experiment())
    job, experiment, _ = prepared
    if saved is not None:
        _check_changes(job, experiment, saved)
    if result := _result_if_finished(job, experiment, saved):
        return result
    training.check_launch(job)
    if changes := stored_settings.changes(stored_settings.at_checkpoint(saved) if saved else in_file, job):
        say(f"Changed {changes}.")
    if saved is not None:
        run_folder.note_checkpoint(job.out)

    def find_start(state: RunState) -> StartPoint:
        start = recovery.rewind(saved, job, experiment, state)
        state.writer.add_to_history("resume", changed=changes)
        return start

    return training.Opened("Resuming", prepared, find_start)
