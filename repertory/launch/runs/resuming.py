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
from repertory.core.loops import fused_update as fused
from repertory.core.run.experiment import Experiment
from repertory.core.sources import Queue
from repertory.core.storage import checkpoint
from repertory.core.storage.checkpoint import Start
from repertory.launch.runs import defaults
from repertory.launch.settings import fields
from repertory.launch.runs import preflight
from repertory.launch.supervision import recovery
from repertory.launch.records import run_folder
from repertory.launch.nodes import checkpointing as saver
from repertory.launch.settings import overrides as settings
from repertory.launch.runs import training
from repertory.launch.records.display import say
from repertory.launch.job.job import Job, build_agent
from repertory.launch.records.result import Caller, Result
from repertory.launch.records.run_writer import Recorder


def _names(out: Path, description: Mapping[str, Any], agent: Any, env: Any) -> tuple[Any, Any]:
    run_folder.expose_code(description)
    agent, env = agent or description["agent"], env or description["env"]
    for word, found in (("agent", agent), ("env", env if description["has_env"] else "")):
        if found is None:
            raise UsageError(
                f"{out} was trained with an {word} that has no importable name. "
                f"Give it again, as `{word}=` in Python or as --{word} file.py:factory."
            )
    return agent, env


def _adapted(out: Path, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings, less those that were worked out for a launcher or a place that has changed."""
    kept = dict(stored)
    installed = {"launchpad": defaults.has_launchpad(), "ray": defaults.has_ray()}
    if not installed.get(kept.get("launcher", ""), True) or str(asked.get("debug")).lower() == "true":
        del kept["launcher"]
    for name, needed in defaults.ONLY_FOR.items():
        if asked.get("launcher", kept.get("launcher")) != needed:
            kept.pop(name, None)
    if kept.get("actors") == 0 and "port" not in kept:
        del kept["actors"]
    if (
        str(kept.get("dataset")).endswith(f"/{run_folder.OWN_DATASET}")
        and (out / run_folder.OWN_DATASET).exists()
    ):
        kept["dataset"] = (
            str(out / run_folder.OWN_DATASET) if not Path(kept["dataset"]).exists() else kept["dataset"]
        )
    return kept


def _first_state(job: Job, experiment: Experiment, config: Any) -> str:
    """The program that makes the initial state. A setting that changes it can no longer have its effect."""
    init = build_agent(job.factory, experiment.task, config).init
    return jax.jit(lambda key: fused.strong(init(key))).lower(seeds.random_key(0)).as_text()


def _check_changes(job: Job, experiment: Experiment, saved: recovery.Saved) -> None:
    if json.loads(json.dumps(saver.identity(job, experiment)["spaces"])) != saved.manifest["spaces"]:
        raise UsageError(f"The environment's spaces are not those that {job.out} was trained on.")
    then = tomlkit.parse(saved.manifest["settings"]).unwrap()
    known = {name: value for name, value in then["agent"].items() if name in fields.hints(job.config)}
    before = fields.override(job.config, known, "agent.")
    changed = {
        name: getattr(before, name) for name in known if getattr(before, name) != getattr(job.config, name)
    }
    if job.run.seed != then["seed"]:
        raise UsageError(f"seed cannot change on a resume. It was {then['seed']}.")
    if changed and (now := _first_state(job, experiment, job.config)) != _first_state(
        job, experiment, before
    ):
        for name, value in changed.items():
            if _first_state(job, experiment, dataclasses.replace(job.config, **{name: value})) != now:
                raise UsageError(
                    f"agent.{name} cannot change on a resume, since it shapes the state that a run "
                    f"starts with. It was {fields.spell(value)}."
                )
    checkpoint.read_state(saved.folder, jax.eval_shape(fused.strong, experiment.state_shapes))
    done = experiment.plan.position(saved.manifest["env_steps"], saved.manifest["updates"])
    if then["steps"] != experiment.plan.steps < done:
        raise UsageError(f"steps is the new total, and the run has already done {done:,}.")


def _finished(job: Job, experiment: Experiment, saved: recovery.Saved | None) -> Result | None:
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
    if saved.manifest["settings"] != settings.to_toml(job.run, job.config):
        say("The changed settings are not stored, since nothing is left to run.")
    say(f"{job.out} has already finished. {hint} to go on.")
    return result


def resume(out: Path, agent: Any, env: Any, config: Any, flags: Mapping[str, Any], caller: Caller) -> Result:
    description = run_folder.describe(out)
    flags, arrays = training.split_dataset(flags)
    if arrays is not None:
        say("The run goes on with the dataset that it has stored, not with the arrays given.")
    with run_folder.locked(out):
        agent, env = _names(out, description, agent, env)
        given = settings.as_layer(config)
        asked = {**given[0], **flags}
        stored = _adapted(out, settings.read_file(out / "config.toml"), asked)
        layers = [(stored, f"{out / 'config.toml'}: "), given, (flags, "")]
        job, experiment = preflight.prepare(agent, env, out, layers, say)
        source = experiment.plan.source
        if (
            isinstance(source, Queue)
            and job.run.actors != stored.get("actors")
            and "envs_per_actor" not in asked
        ):
            stored.pop("envs_per_actor", None)  # It was an actor's share of a round.
            job, experiment = preflight.prepare(agent, env, out, layers, lambda notice: None)
        if (saved := recovery.latest(out)) is not None:
            _check_changes(job, experiment, saved)
        if result := _finished(job, experiment, saved):
            return result

        def begin(recorder: Recorder) -> Start:
            start = recovery.rewind(saved, job, experiment, recorder)
            recorder.note("resume")
            return start

        return training.launch("Resuming", job, experiment, caller, begin)
