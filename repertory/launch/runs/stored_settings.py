"""The settings that a run has stored, in its `config.toml` and its checkpoints, as a resume needs them."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from repertory.envs.spec import EnvRules
from repertory.job.job import Job
from repertory.job.resolve import OWN_DATASET
from repertory.launch.lookup import agent_names, factories
from repertory.launch.registry import LAUNCHERS
from repertory.launch.supervision.recovery import VerifiedCheckpoint
from repertory.settings import fields, settings_file
from repertory.store import run_folder


def at_checkpoint(saved: VerifiedCheckpoint) -> dict[str, Any]:
    """The settings that a checkpoint was saved with, including those that its release did not yet have."""
    rules = EnvRules.of_format_1(saved.manifest["spaces"])._asdict()
    return {**rules, **tomlkit.parse(saved.manifest["settings"]).unwrap()}


def config_at_checkpoint(job: Job, saved: VerifiedCheckpoint) -> Any:
    """The agent's config as it was at the checkpoint."""
    known = fields.hints(job.config)
    table = {name: value for name, value in at_checkpoint(saved)["agent"].items() if name in known}
    return fields.override(job.config, table, "agent.")


def _filled(edited: Mapping[str, Any], before: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    missing = set(names) - {name.replace("-", "_") for name in edited}
    return {**{name: value for name, value in before.items() if name in missing}, **edited}


def of_the_run(out: Path, saved: VerifiedCheckpoint | None) -> dict[str, Any]:
    """The run's `config.toml`. A run setting that is missing there stays as the checkpoint has it."""
    stored = run_folder.settings(out)
    if saved is None:
        return stored
    before = at_checkpoint(saved)
    if stored.get("epochs", "none") != "none":  # A budget in epochs replaces the one in steps.
        del before["steps"]
    return _filled(stored, before, before)


def in_folder(out: Path, saved: VerifiedCheckpoint | None, agent: Any) -> dict[str, Any]:
    """The same, with the agent's missing settings too. This imports the agent."""
    stored = of_the_run(out, saved)
    if saved is None:
        return stored
    config = factories.default_config(agent_names.find_agent(agent))
    return {**stored, "agent": _filled(stored["agent"], at_checkpoint(saved)["agent"], fields.hints(config))}


def _as_text(settings: Mapping[str, Any]) -> dict[str, str]:
    flat = {**settings, **{f"agent.{name}": value for name, value in settings["agent"].items()}}
    return {name: json.dumps(value, default=str) for name, value in flat.items() if name != "agent"}


def changes(before: Mapping[str, Any], job: Job) -> str:
    """The job's settings that differ from `before`, as a phrase."""
    old, new = _as_text(before), _as_text(tomlkit.parse(settings_file.to_toml(job.run, job.config)).unwrap())
    changed = [name for name in new if name in old and old[name] != new[name]]
    return ", ".join(f"{name} from {old[name]} to {new[name]}" for name in changed)


def still_valid(out: Path, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings, less those that belong to a launcher or a folder that the run no longer has."""
    # A run stores no key. A folder from someone else must not choose who may join.
    kept = {name: value for name, value in stored.items() if name != "key"}
    stored_launcher = LAUNCHERS.get(kept.get("launcher", ""))
    if (stored_launcher and not stored_launcher.is_installed()) or str(asked.get("debug")).lower() == "true":
        kept.pop("launcher", None)
    if asked.get("inference") == "learner" and not (stored_launcher and stored_launcher.has_inference_server):
        kept.pop("launcher", None)  # That flag implies a launcher of its own.
    for owner, each in LAUNCHERS.items():
        if asked.get("launcher", kept.get("launcher")) != owner:
            kept = {name: value for name, value in kept.items() if name not in each.own_settings}
    launcher = LAUNCHERS.get(str(asked.get("launcher", kept.get("launcher"))))
    if not (launcher and launcher is stored_launcher):
        kept.pop("inference", None)  # Each launcher has its own default.
    if kept.get("actors") == 0 and "port" not in kept:
        del kept["actors"]
    was_in_run_folder = str(kept.get("dataset")).endswith(f"/{OWN_DATASET}")
    if was_in_run_folder and (out / OWN_DATASET).exists() and not Path(kept["dataset"]).exists():
        kept["dataset"] = str(out / OWN_DATASET)  # The run folder has moved.
    return kept
