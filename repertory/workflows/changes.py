"""How a job differs from the run that a folder holds: in its settings, its code and its data."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from repertory.job import checksums
from repertory.job.job import Job
from repertory.launch.registry import LAUNCHERS
from repertory.store import run_description, run_folder
from repertory.store.run_description import RunDescription

# A sweep that goes on may change these settings, as `resume` may. The others say what the experiment is.
MAY_CHANGE_IN_A_SWEEP = {"steps", "eval_every", "stop_at_return", "stall_timeout", "max_restarts"}
MAY_CHANGE_IN_A_SWEEP |= {"checkpoint_every", "checkpoint_replay", "keep_checkpoints", "profile", "debug"}
MAY_CHANGE_IN_A_SWEEP |= {"launcher", "inference", "replay_on", "actors", "envs", "envs_per_actor"}
MAY_CHANGE_IN_A_SWEEP |= {"devices", "deterministic"}
MAY_CHANGE_IN_A_SWEEP |= {name for launcher in LAUNCHERS.values() for name in launcher.own_settings}
ENV_ARGUMENT = "env_kwargs."  # In a sweep, this and a key name one argument of the environment.


def varied_in(out: Path) -> set[str]:
    """The settings that a sweep has varied, as the name of one of its run folders shows them."""
    return {part.partition("=")[0] for part in out.name.split(",")}


def sweep_point(out: Path) -> Path | None:
    """What the folders of all seeds of one point of a sweep have in common, or None for any other folder."""
    named = re.fullmatch(r"((?:.*,)?seed=)\d+", (out := out.absolute()).name)
    return out.with_name(named[1]) if named else None


def _as_text(value: Any) -> str:
    return json.dumps(value, default=str, sort_keys=True)


def in_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each stored setting that both have, with different values."""
    old, new = run_folder.flattened(before), run_folder.flattened(now)
    if old.get("replay_on") == "none" and new.get("replay_on") == "host":
        del old["replay_on"]  # Before that setting, any replay was on the host.
    return {
        name: f"{name} from {_as_text(old[name])} to {_as_text(value)}"
        for name, value in new.items()
        if name in old and _as_text(old[name]) != _as_text(value)
    }


def _in_factories(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for the agent and for the environment, if two identities of runs differ in them."""
    found = {}
    for part in ("agent", "env"):
        old, new = before["fingerprints"].get(part), now["fingerprints"].get(part)
        if before[part] != now[part]:
            names = (_as_text(each[part]) if each[part] else "one with no name" for each in (before, now))
            found[part] = "{} from {} to {}".format(part, *names)
        elif old and old != new:
            found[part] = f"the code of the {part}'s factory"
    return found


def _env_has_only_moved(job: Job, description: RunDescription) -> bool:
    """Whether the job names the same factory as the run, in files with the same contents."""
    old, new = (name and name.rpartition(":")[2] for name in (description.env, job.env_name))
    digests = {each.sha256 for each in job.checksums if each.affects_scores}
    return bool(old and old == new and digests) and digests <= set(description.checksums.values())


def _was_scored_otherwise(job: Job) -> bool:
    """Runs that stored no `raw_observations` scored only a batch's first member, and after any clipping."""
    env = job.eval_env or job.env
    is_affected = env.has_raw_returns or bool(env.make_env and env.make_env.may_mix_tasks)
    return is_affected and "raw_observations" not in run_folder.settings(job.out)


class Changes(NamedTuple):
    """What a resume changes.

    Attributes:
        phrase: all of it, for people. It is empty if nothing changes.
        is_new_task: whether the evaluations to come may be of another task than those so far.
    """

    phrase: str
    is_new_task: bool


def of_resume(job: Job, settings: Mapping[str, Any]) -> Changes:
    """`settings` are those from which the run goes on, which are its checkpoint's if it has one."""
    description, now = run_description.read(job.out), run_folder.settings_to_store(job)
    named = _in_factories(description.identity, run_description.identity(job))
    named |= in_settings(run_folder.with_added_settings(settings), now)
    edited = checksums.differing(job.checksums, description.checksums)
    define_the_task = {"wrapper", "randomise", "eval_env", "eval_env_kwargs", "eval_max_steps"}
    define_the_task |= (
        {"env"} if job.run.eval_env is None and not _env_has_only_moved(job, description) else set()
    )
    define_the_task |= {"env_kwargs"} if job.run.eval_env_kwargs is None else set()
    # The run's last start may have evaluated with other settings, and ended before it saved a checkpoint.
    changed = {*named, *in_settings(run_folder.settings_in_effect(job.out), now)}
    is_new_task = bool(changed & define_the_task) or any(each.affects_scores for each in edited)
    return Changes(
        phrase=", ".join([*named.values(), *(f"the contents of {each}" for each in edited)]),
        is_new_task=is_new_task or _was_scored_otherwise(job),
    )
