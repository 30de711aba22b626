"""A joining host's Job, from the server's description. That is data: it never chooses code to import."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from repertory.core.compute import seeds
from repertory.core.envs.batch import EnvMaker
from repertory.core.errors import UsageError, one_line
from repertory.core.run.experiment import Experiment
from repertory.launch.base.user_errors import blame
from repertory.launch.job.job import Job
from repertory.launch.launchers.launchpad import connection as wire
from repertory.launch.lookup import agent_names as lookup
from repertory.launch.lookup import inspect_env as surveying
from repertory.launch.multihost import serving as announcer
from repertory.launch.settings import overrides as settings

# Text that can name neither a file nor a module's attribute, as some environments' arguments may.
_PLAIN = re.compile(r"[\w -]*")


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not isinstance(value, str) or bool(_PLAIN.fullmatch(value))


def _code(description: Mapping[str, Any], agent: str | None, env: str | None) -> tuple[Any, Any]:
    if agent is None and not lookup.is_built_in(description["agent"]):
        raise UsageError("The run has a custom agent. Give it here too, with --agent file.py:factory.")
    factory, named = lookup.find_agent(agent or description["agent"]), description["env"]
    if env is not None:
        return factory, lookup.find_env(env)
    if not (isinstance(named, str) and re.fullmatch(r"[\w./-]+", named)):
        raise UsageError("The run has a custom environment. Give it here too, with --env file.py:factory.")
    try:
        return factory, lookup.registered(named)
    except UsageError as error:
        raise UsageError(f"{error} If the run's environment is your own, give it with --env.") from error


def build(
    description: Mapping[str, Any], out: Path, agent: str | None, env: str | None, own: Mapping[str, Any]
) -> tuple[Job, Experiment]:
    """`own` are the settings that this host chooses."""
    try:
        factory, source = _code(description, agent, env)
        layer = {name: description["settings"][name] for name in (*announcer.SHARED, "agent")}
        theirs, has_dataset = dict(description["shapes"]), bool(description["has_dataset"])
    except (LookupError, TypeError) as error:
        raise UsageError(f"The server's description of its run is incomplete. {one_line(error)}") from error
    run, config = settings.apply(
        settings.RunSettings(), lookup.default_config(factory), layer, "The server's "
    )
    if "env_kwargs" not in own and not _is_plain(run.env_kwargs):
        shown = json.dumps(run.env_kwargs)
        raise UsageError(
            f"The run's env_kwargs may name files or code: {shown}. Give them with --env-kwargs."
        )
    run, config = settings.apply(run, config, own)
    # An actor reads no dataset, but the agent must be built as the learner's is.
    run = dataclasses.replace(run, dataset="" if has_dataset else None, eval_episodes=0, launcher="launchpad")
    with blame("Cannot make the environment"):
        survey = surveying.survey(EnvMaker(source, run.env_kwargs), seeds.derive(run.seed, "preflight"))
    names = {"agent_name": agent or description["agent"], "env_name": env or description["env"]}
    job = Job(**names, factory=factory, config=config, env=survey, run=run, out=out)
    with blame("Cannot build the agent"):
        experiment = job.experiment()
    for part, digest in wire.shapes(job, experiment).items():
        if theirs.get(part) != digest:
            raise UsageError(
                f"This host and the server disagree on {part}. Give both the same AGENT and ENV."
            )
    return job, experiment
