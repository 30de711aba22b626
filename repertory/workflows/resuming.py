"""`resume`: a run, from its last checkpoint. A changed setting is applied or refused, never ignored."""

import contextlib
import dataclasses
import functools
import json
import math
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax

from repertory.core.errors import UsageError
from repertory.core.sources import Queue
from repertory.data.plan import Plan
from repertory.envs.roster import GameSettings
from repertory.job import agent_lookup
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.job.resolve import OWN_DATASET, names_in
from repertory.launch.registry import LAUNCHERS
from repertory.launch.supervision import run_supervisor
from repertory.launch.supervision.run_state import RunState
from repertory.runtime import seeds, trees, x64
from repertory.runtime.console import say
from repertory.settings import fields, settings_file
from repertory.store import (
    checkpoint,
    curriculum_file,
    named_code,
    policy_writer,
    run_description,
    run_folder,
    trust,
)
from repertory.store.callback import Caller
from repertory.store.checkpoint import Checkpoint, StartPoint
from repertory.store.result import Result, read_result
from repertory.store.run_description import RunDescription
from repertory.workflows import changes, preflight, training
from repertory.workflows.changes import Changes

# The settings of built-in agents that decide how many steps are gathered in one go.
_SIZES = {
    "actors",
    "envs",
    "envs_per_actor",
    "agent.rollouts",
    "agent.length",
    "agent.episodes",
    "agent.pack",
}


def _config_at_checkpoint(job: Job, saved: Checkpoint) -> Any:
    """The agent's config as it was at the checkpoint."""
    known = fields.hints(job.config)
    table = {name: value for name, value in saved.settings()["agent"].items() if name in known}
    return fields.override(job.config, table, "agent.")


def _filled(edited: Mapping[str, Any], before: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    missing = set(names) - {name.replace("-", "_") for name in edited}
    return {**{name: value for name, value in before.items() if name in missing}, **edited}


def _run_settings(out: Path, saved: Checkpoint | None) -> dict[str, Any]:
    """The part of `settings_in_folder` that needs no agent, and so runs none of the folder's code."""
    stored = run_folder.settings(out)
    if saved is None:
        return stored
    before = saved.settings()
    if stored.get("epochs", "none") != "none":  # A budget in epochs replaces the one in steps.
        del before["steps"]
    before.setdefault("randomise", False)  # Before that setting, no task was randomised.
    return _filled(stored, before, before)


def settings_in_folder(out: Path, saved: Checkpoint | None, agent: Any) -> dict[str, Any]:
    """The run's `config.toml`, with any missing setting as the checkpoint has it. This imports the agent."""
    stored = _run_settings(out, saved)
    if saved is None:
        return stored
    config = agent_lookup.default_config(agent_lookup.find_agent(agent))
    return {**stored, "agent": _filled(stored["agent"], saved.settings()["agent"], fields.hints(config))}


def _still_valid(out: Path, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings, less those that belong to a launcher or a folder that the run no longer has."""
    # A run stores no key. A folder from someone else must not choose who may join.
    kept = {name: value for name, value in stored.items() if name != "key"}
    stored_launcher = LAUNCHERS.get(str(kept.get("launcher")))
    if (stored_launcher and not stored_launcher.is_installed()) or str(asked.get("debug")).lower() == "true":
        kept.pop("launcher", None)
    if asked.get("inference") == "learner" and not (stored_launcher and stored_launcher.has_inference_server):
        kept.pop("launcher", None)  # That flag implies a launcher of its own.
    for owner, each in LAUNCHERS.items():
        if asked.get("launcher", kept.get("launcher")) != owner:
            kept = {name: value for name, value in kept.items() if name not in each.own_settings}
    launcher = LAUNCHERS.get(str(asked.get("launcher", kept.get("launcher"))))
    if not (launcher and launcher is stored_launcher):
        for name in ("inference", "replay_on"):  # Each launcher has its own defaults.
            kept.pop(name, None)
    if kept.get("actors") == 0 and "port" not in kept:
        del kept["actors"]
    was_in_run_folder = str(kept.get("dataset")).endswith(f"/{OWN_DATASET}")
    if was_in_run_folder and (out / OWN_DATASET).exists() and not Path(kept["dataset"]).exists():
        kept["dataset"] = str(out / OWN_DATASET)  # The run folder has moved.
    return kept


def _share_envs_again(stored: dict[str, Any], prepared: preflight.Prepared) -> bool:
    """Fits the stored `envs_per_actor` to a new number of actors, and says whether it had to."""
    job, source = prepared.job, prepared.experiment.plan.source
    before, now = stored.get("actors"), job.run.actors
    if now == before:
        return False
    if isinstance(source, Queue):
        stored.pop("envs_per_actor", None)  # It was each actor's share of the rollouts.
        return True
    # Fewer actors keep the total, which is part of what is learned. An env's own batch may need its size.
    is_free = not (
        job.env.why_only_one or job.run.port or (job.env.make_env and job.env.make_env.may_mix_tasks)
    )
    if is_free and job.run.launcher != "compiled" and isinstance(before, int) and now and now < before:
        stored["envs_per_actor"] = math.ceil(before * (job.run.envs_per_actor or 1) / now)
        return True
    return False


def _restore_shortened(stored: dict[str, Any], description: RunDescription) -> set[str]:
    """Puts back the defaults that shrank to fit the run's budget, and returns their names. An edit stays."""
    agent = stored["agent"]
    restored = {name: old for name, (old, new) in description.shortened.items() if agent.get(name) == new}
    stored["agent"] = {**agent, **restored}
    return {f"agent.{name}" for name in restored}


def _agent_and_env(out: Path, description: RunDescription, agent: Any, env: Any) -> tuple[Any, Any]:
    agent, env = agent or description.agent, env or description.env
    for word, found in (("agent", agent), ("env", env if description.has_env else "")):
        if found is None:
            raise UsageError(
                f"{out} was trained with an {word} that has no importable name. "
                f"Give it again, as `{word}=` in Python or as --{word} file.py:factory."
            )
    return agent, env


def _init_program(job: Job, config: Any) -> str:
    """The program that makes the initial state. A setting that changes it can have no effect on a resume."""
    init = dataclasses.replace(job, config=config).agent().init
    return jax.jit(lambda key: trees.without_weak_types(init(key))).lower(seeds.random_key(0)).as_text()


def _check_changes(job: Job, experiment: Experiment, saved: Checkpoint, phrase: str) -> None:
    """Refuses a change that the checkpoint does not fit, or that could no longer have any effect."""
    saved_settings = saved.settings()
    for name, asked in {"seed": job.run.seed, **job.env.rules._asdict()}.items():
        stored = saved_settings[name]
        was = fields.spell(tuple(stored) if isinstance(stored, list) else stored)
        if was != fields.spell(getattr(job.run, name)) and stored != asked:
            raise UsageError(f"{name} cannot change on a resume. It was {was or 'none'}.")
    if saved_settings.get("init_from", "none") != fields.spell(job.run.init_from):
        raise UsageError("init_from cannot change on a resume. It is for a new run.")
    if bool(job.run.add_normaliser) != (saved_settings.get("add_normaliser") is True):
        raise UsageError(
            f"add_normaliser cannot change on a resume. It was {fields.spell(not job.run.add_normaliser)}."
        )
    if json.loads(json.dumps(job.env.describe_spaces())) != saved.manifest.spaces:
        for name in GameSettings._fields:
            was = saved_settings.get(name, getattr(job.run, name))
            if job.env.roster and was != getattr(job.run, name) and name != "self_play_latest":
                raise UsageError(
                    f"{name} cannot change on a resume, since the saved networks depend on it. "
                    f"It was {fields.spell(was)}."
                )
        cause = f" This resume changes {phrase}." * bool(phrase)
        raise UsageError(f"The environment's spaces are not those that {job.out} was trained on.{cause}")
    before = _config_at_checkpoint(job, saved)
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
    checkpoint.read_state(saved.folder, jax.eval_shape(trees.without_weak_types, experiment.state_shapes))
    done = experiment.plan.position(saved.manifest.env_steps, saved.manifest.updates)
    if saved_settings["steps"] != experiment.plan.steps < done:
        raise UsageError(f"steps is the new total, and the run has already done {done:,}.")


def _mention_changed_defaults(job: Job, description: RunDescription) -> None:
    """A run keeps only the settings that it has stored, so a user's factory may now get other defaults."""
    is_users_own = not agent_lookup.is_built_in(job.agent_name)
    may_use_ppo = is_users_own and agent_lookup.module_of("ppo") in sys.modules
    has_stored_them = {"length", "learning_rate"} <= set(fields.hints(job.config))
    if description.has_old_ppo_defaults and may_use_ppo and not has_stored_them:
        say(
            "PPO's defaults have changed since this run began, and its factory builds settings that the run "
            "has not stored. For the earlier defaults, give it ppo.Config(length=128, learning_rate=1e-3)."
        )


def finished_result(job: Job, plan: Plan) -> Result | None:
    """The stored result, if the run has spent this job's budget or has met its goal."""
    if (result := read_result(job.out)) is None or result.status != "finished":
        return None
    goal = job.run.stop_at_return
    met = goal is not None and result.eval_return is not None and result.eval_return >= goal
    return result if met or plan.position(result.env_steps, result.updates) >= plan.steps else None


def _result_if_finished(
    job: Job, experiment: Experiment, saved: Checkpoint | None, changed: Changes
) -> Result | None:
    """The stored result, if there is nothing left to do."""
    if (result := finished_result(job, experiment.plan)) is None or saved is None:
        return None
    spent = experiment.plan.position(result.env_steps, result.updates) >= experiment.plan.steps
    if changed.is_new_task and not spent:
        return None  # It met its goal on another task.
    hint = "Give a larger --steps" if spent else "Give a higher --stop-at-return, or none,"
    if changed.phrase:
        say(f"Nothing is left to run, so these changes have no effect and are not stored: {changed.phrase}.")
    say(f"{job.out} has already finished. {hint} to go on.")
    # The policy is that of the stored settings, whatever changes were asked for.
    if (config := _config_at_checkpoint(job, saved)) != job.config:
        job = dataclasses.replace(job, config=config)
        experiment = job.experiment()
    return policy_writer.ensure_policy(job, experiment, saved.folder, result)


def resume(
    out: Path, agent: Any, env: Any, config: Any, flags: Mapping[str, Any], caller: Caller, is_trusted: bool
) -> Result:
    """Runs `repertory.resume`, whose docstring gives the arguments."""
    description = run_description.read(out)
    flags, arrays = training.split_dataset(flags)
    if arrays is not None:
        say("The run goes on with the dataset that it has stored, not with the arrays given.")
    with run_folder.locked(out), contextlib.ExitStack() as stack:
        given = settings_file.as_layer(config)
        asked = {**given[0], **flags}
        saved = run_folder.latest_checkpoint(out)
        if saved and saved.has_64_bits():  # The script that turned them on may not be the one that resumes.
            stack.enter_context(x64.turned_on())
        stored = _still_valid(out, _run_settings(out, saved), asked)
        needed = [
            *([] if agent else named_code.in_agent(description)),
            *([] if env else named_code.in_env(description)),
            *named_code.in_file(stored, asked, out / "config.toml"),
            *named_code.in_other_files(out),
        ]
        trust.admit(out, description, needed, is_trusted)
        agent, env = _agent_and_env(out, description, agent, env)
        in_file = settings_in_folder(out, saved, agent)
        stored = _still_valid(out, in_file, asked)
        chosen = names_in([given, (flags, "")])
        has_new_sizes, shortened = bool(chosen & _SIZES), _restore_shortened(stored, description)
        if not has_new_sizes:  # Then only what shrank to fit the old budget may change with the new one.
            chosen |= names_in([({"agent": stored["agent"]}, "")]) - shortened
        layers = [(stored, f"{out / 'config.toml'}: "), given, (flags, "")]
        env_changes = curriculum_file.read(out).changes
        prepare = functools.partial(
            preflight.prepare,
            saved_spaces=saved.manifest.spaces if saved else None,
            curriculum=caller.curriculum,
            has_env_changes=bool(env_changes),
            given=chosen,
            fits_budget=has_new_sizes or bool(shortened),
        )
        prepared = prepare(agent, env, out, layers, say)
        if not asked.keys() & {"envs", "envs_per_actor"} and _share_envs_again(stored, prepared):
            prepared = prepare(agent, env, out, layers, lambda notice: None)
        _mention_changed_defaults(prepared.job, description)
        if env_changes and caller.curriculum is None:
            say("The environments get the changes that a callback has made. For more, give it again.")
        opened = reopen(prepared, saved, in_file)
        return opened if isinstance(opened, Result) else training.launch(opened, caller)


def reopen(
    prepared: preflight.Prepared, saved: Checkpoint | None, in_file: Mapping[str, Any]
) -> training.Opened | Result:
    """A job in a locked run folder, ready to go on. If nothing is left to do, it is the run's Result."""
    if prepared.job.has_trust_region and saved and not saved.manifest.has_trust_region:
        job = dataclasses.replace(prepared.job, has_trust_region=False)  # It began with an earlier release.
        prepared = prepared._replace(job=job, experiment=job.experiment())
    changed = changes.of_resume(prepared.job, saved.settings() if saved else in_file)
    if prepared.job.has_trust_region and changed.is_new_task:
        job = dataclasses.replace(prepared.job, has_new_task=True)
        prepared = prepared._replace(job=job, experiment=job.experiment())
    job, experiment, _ = prepared
    if saved is not None:
        _check_changes(job, experiment, saved, changed.phrase)
    if result := _result_if_finished(job, experiment, saved, changed):
        return result
    training.check_launch(job)
    if changed.phrase:
        say(f"Changed {changed.phrase}.")
    if saved is not None:
        run_folder.note_checkpoint(job.out)

    def find_start(state: RunState) -> StartPoint:
        start = run_supervisor.rewind(saved, job, experiment, state)
        state.writer.add_to_history("resume", changed=changed.phrase, new_task=changed.is_new_task)
        with run_folder.writing(job.out):
            if changed.is_new_task and (name := state.policy_writer.set_best_aside()):
                say(f"The task has changed, so best/ starts again. The best policy so far is now in {name}/.")
        return start

    return training.Opened("Resuming", prepared, find_start)
