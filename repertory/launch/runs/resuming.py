"""`resume`: a run, from its last checkpoint. A changed setting is applied or refused, never ignored."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import tomlkit

from repertory.core.compute import seeds
from repertory.core.errors import UsageError
from repertory.core.loops import fused_update
from repertory.core.run.experiment import Experiment
from repertory.core.sources import Queue
from repertory.core.storage import checkpoint
from repertory.core.storage.checkpoint import StartPoint
from repertory.launch.base.console import say
from repertory.launch.job.job import Job
from repertory.launch.job.resolve import OWN_DATASET
from repertory.launch.launchers.registry import LAUNCHERS
from repertory.launch.records import run_folder
from repertory.launch.records.callback import Caller
from repertory.launch.records.result import Result
from repertory.launch.runs import preflight, training
from repertory.launch.settings import fields, overrides, settings_file
from repertory.launch.supervision import recovery
from repertory.launch.supervision.run_state import RunState


def _agent_and_env(out: Path, description: Mapping[str, Any], agent: Any, env: Any) -> tuple[Any, Any]:
    run_folder.expose_code(description)
    agent, env = agent or description["agent"], env or description["env"]
    for word, found in (("agent", agent), ("env", env if description["has_env"] else "")):
        if found is None:
            raise UsageError(
                f"{out} was trained with an {word} that has no importable name. "
                f"Give it again, as `{word}=` in Python or as --{word} file.py:factory."
            )
    return agent, env


def _still_valid(out: Path, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings, less those that belong to a launcher or a folder that the run no longer has."""
    kept = dict(stored)
    stored_launcher = LAUNCHERS.get(kept.get("launcher", ""))
    if (stored_launcher and not stored_launcher.is_installed()) or str(asked.get("debug")).lower() == "true":
        kept.pop("launcher", None)
    for owner, each in LAUNCHERS.items():
        if asked.get("launcher", kept.get("launcher")) != owner:
            kept = {name: value for name, value in kept.items() if name not in each.own_settings}
    if kept.get("actors") == 0 and "port" not in kept:
        del kept["actors"]
    was_in_run_folder = str(kept.get("dataset")).endswith(f"/{OWN_DATASET}")
    if was_in_run_folder and (out / OWN_DATASET).exists() and not Path(kept["dataset"]).exists():
        kept["dataset"] = str(out / OWN_DATASET)  # The run folder has moved.
    return kept


def _init_program(job: Job, config: Any) -> str:
    """The program that makes the initial state. A setting that changes it can have no effect on a resume."""
    init = dataclasses.replace(job, config=config).agent().init
    return (
        jax.jit(lambda key: fused_update.without_weak_types(init(key))).lower(seeds.random_key(0)).as_text()
    )


def _check_changes(job: Job, experiment: Experiment, saved: recovery.VerifiedCheckpoint) -> None:
    """Refuses a change that the checkpoint does not fit, or that could no longer have any effect."""
    if json.loads(json.dumps(job.env.describe_spaces())) != saved.manifest["spaces"]:
        raise UsageError(f"The environment's spaces are not those that {job.out} was trained on.")
    saved_settings = tomlkit.parse(saved.manifest["settings"]).unwrap()
    known = {
        name: value for name, value in saved_settings["agent"].items() if name in fields.hints(job.config)
    }
    before = fields.override(job.config, known, "agent.")
    changed = {
        name: getattr(before, name) for name in known if getattr(before, name) != getattr(job.config, name)
    }
    if job.run.seed != saved_settings["seed"]:
        raise UsageError(f"seed cannot change on a resume. It was {saved_settings['seed']}.")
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


def _result_if_finished(
    job: Job, experiment: Experiment, saved: recovery.VerifiedCheckpoint | None
) -> Result | None:
    """The stored result, if there is nothing left to do."""
    try:
        stored = json.loads((job.out / "result.json").read_bytes())
        result = Result(
            out=job.out, **{name: stored[name] for name in Result.__annotations__ if name != "out"}
        )
    except (OSError, ValueError, KeyError):
        return None
    spent = experiment.plan.position(result.env_steps, result.updates) >= experiment.plan.steps
    goal = job.run.stop_at_return
    met = goal is not None and result.eval_return is not None and result.eval_return >= goal
    if result.status != "finished" or not (spent or met) or saved is None:
        return None
    hint = "Give a larger --steps" if spent else "Give a higher --stop-at-return, or none,"
    if saved.manifest["settings"] != settings_file.to_toml(job.run, job.config):
        say("The changed settings are not stored, since nothing is left to run.")
    say(f"{job.out} has already finished. {hint} to go on.")
    return result


def resume(out: Path, agent: Any, env: Any, config: Any, flags: Mapping[str, Any], caller: Caller) -> Result:
    """Runs `repertory.resume`, whose docstring gives the arguments."""
    description = run_folder.describe(out)
    flags, arrays = training.split_dataset(flags)
    if arrays is not None:
        say("The run goes on with the dataset that it has stored, not with the arrays given.")
    with run_folder.locked(out):
        agent, env = _agent_and_env(out, description, agent, env)
        given = overrides.as_layer(config)
        asked = {**given[0], **flags}
        stored = _still_valid(out, settings_file.read_file(out / "config.toml"), asked)
        layers = [(stored, f"{out / 'config.toml'}: "), given, (flags, "")]
        prepared = preflight.prepare(agent, env, out, layers, say)
        actors_changed = prepared.job.run.actors != stored.get("actors")
        if (
            isinstance(prepared.experiment.plan.source, Queue)
            and actors_changed
            and "envs_per_actor" not in asked
        ):
            stored.pop("envs_per_actor", None)  # It was each actor's share of a round.
            prepared = preflight.prepare(agent, env, out, layers, lambda notice: None)
        job, experiment, _ = prepared
        if (saved := recovery.latest_checkpoint(out)) is not None:
            _check_changes(job, experiment, saved)
        if result := _result_if_finished(job, experiment, saved):
            return result
        training.check_launch(job)

        def find_start(state: RunState) -> StartPoint:
            start = recovery.rewind(saved, job, experiment, state)
            state.writer.add_to_history("resume")
            return start

        return training.launch("Resuming", prepared, caller, find_start)
