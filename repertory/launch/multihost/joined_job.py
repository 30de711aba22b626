"""A joining host's Job, from the server's description of its run.

The description comes over the network, so it is treated as data: it never chooses code to import.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from repertory.core.errors import UsageError, one_line
from repertory.envs import names
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.job.resolve import resolve
from repertory.launch.base.user_errors import as_usage_error
from repertory.launch.launchpad import connection
from repertory.launch.launchpad.serving import SHARED_SETTINGS
from repertory.launch.lookup import catalogue, wrapper_names
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings
from repertory.store import named_code

_FROM_SERVER = "The server's "


def _servers_agent(name: Any) -> str:
    if not catalogue.is_built_in(name):
        raise UsageError("The run has a custom agent. Give it here too, with --agent file.py:factory.")
    return str(name)


def _servers_env(name: Any) -> EnvSpec:
    if not (isinstance(name, str) and named_code.is_plain_id(name)):
        raise UsageError("The run has a custom environment. Give it here too, with --env file.py:factory.")
    try:
        return names.registered_spec(name)
    except UsageError as error:
        raise UsageError(f"{error} If the run's environment is your own, give it with --env.") from error


def _check_env_kwargs(sent: Any) -> None:
    kwargs = fields.override(RunSettings(), {"env_kwargs": sent}, where=_FROM_SERVER).env_kwargs
    if not named_code.is_harmless(kwargs):
        raise UsageError(
            f"The run's env_kwargs may name files or code: {json.dumps(kwargs)}. Give them with --env-kwargs."
        )


def build(
    description: Mapping[str, Any], out: Path, agent: str | None, env: str | None, own: Mapping[str, Any]
) -> tuple[Job, Experiment]:
    """`agent`, `env` and the settings in `own` are this host's choices, which replace the server's."""
    try:
        names = agent or _servers_agent(description["agent"]), env or _servers_env(description["env"])
        shared = {name: description["settings"][name] for name in SHARED_SETTINGS}
        digests, wrappers = dict(description["shapes"]), list(description["wrappers"])
        facts: Any = {
            name: bool(description[name]) for name in ("has_dataset", "has_curriculum", "skips_warmup")
        }
    except (LookupError, TypeError) as error:
        raise UsageError(f"The server's description of its run is incomplete. {one_line(error)}") from error
    if "env_kwargs" not in own:
        _check_env_kwargs(shared["env_kwargs"])
    if wrappers != [wrapper_names.short_name(each) for each in own.get("wrapper", ())]:
        raise UsageError(f"The run's wrappers are {wrappers}. Give the same here, each with --wrapper.")
    actors_only = {**own, "eval_episodes": 0, "launcher": "launchpad"}
    job = resolve(*names, out, [(shared, _FROM_SERVER), (actors_only, "")])
    # An actor reads no dataset, but its agent must be built as the learner's is.
    with as_usage_error("Cannot build the agent"):
        job, _ = dataclasses.replace(job, **facts).with_agent()
        experiment = job.experiment()
    if job.env.why_only_one and job.run.envs_per_actor != 1:
        raise UsageError(
            f"A process here can hold one copy of the environment: {job.env.why_only_one}. "
            "Give the server --envs-per-actor 1."
        )
    for part, digest in connection.shape_digests(job, experiment).items():
        if digests.get(part) != digest:
            raise UsageError(
                f"This host and the server disagree on {part}. Give both the same AGENT and ENV."
            )
    return job, experiment
