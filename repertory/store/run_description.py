"""`run.json`, which marks a folder as a run, and says how to make its agent and its environment again."""

import contextlib
import dataclasses
import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gymnasium.envs.registration import EnvSpec as Registration

from repertory.core.errors import UsageError
from repertory.envs import wrappers
from repertory.envs.spec import EnvSpec
from repertory.job import agent_lookup, checksums, origins
from repertory.job.checksums import Checksum
from repertory.runtime import file_io
from repertory.store import policy_files

if TYPE_CHECKING:
    from repertory.job.job import Job


class RunDescription(file_io.StoredModel):
    """Its version is that of the whole run folder. Format 2 adds `fingerprints` and the file `has-saved`.

    Format 3 adds `checksums` and `shortened`. A run that has neither is still written in format 2.

    Attributes:
        agent: the agent's name, if it has an importable one.
        env: likewise, the environment's.
        fingerprints: a digest of the code of each of those two that has no name.
        title: a description for people.
        has_env: whether the run has an environment, and not only a dataset.
        env_spec: the environment's Gymnasium registration, as JSON.
        import_path: the folders from which the user's own modules were imported.
        versions: of Python and the main packages. A package whose metadata is broken has None.
        checksums: the digests of the user's own code and data at the run's last start, by `Checksum.name`.
        shortened: as in the Job.
        marks_checkpoints: whether the run writes `has-saved` with its first checkpoint.
        has_old_ppo_defaults: whether the run began before PPO's `length` and `learning_rate` changed.
    """

    FILE = "run.json"
    LATEST = 3

    agent: str | None
    env: str | None
    fingerprints: dict[str, str]
    title: str
    has_env: bool
    env_spec: str | None = None
    import_path: list[str]
    versions: dict[str, str | None]
    checksums: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    shortened: dict[str, tuple[int, int]] = {}  # noqa: RUF012
    marks_checkpoints: bool = True
    has_old_ppo_defaults: bool = False

    @classmethod
    def migrate(cls, stored: dict[str, Any], version: int) -> dict[str, Any]:
        absent = {"fingerprints": {}, "has_env": True, "import_path": [], "versions": {}}
        title = stored.get("title") or f"{stored['agent']} on {stored['env']}"
        implied = {"marks_checkpoints": version > 1, "has_old_ppo_defaults": version == 1}
        return {**absent, **stored, "title": title, **implied}

    @property
    def version(self) -> int:
        return 3 if self.checksums or self.shortened else 2

    @property
    def identity(self) -> dict[str, Any]:
        """The fields that say which agent and which environment the run has."""
        return self.model_dump(include={"agent", "env", "fingerprints"})


def exists(out: Path) -> bool:
    """Whether the folder holds a run."""
    return (out / RunDescription.FILE).exists()


def runs_in(folder: Path) -> list[Path]:
    """The run folders directly in another one, such as a sweep's."""
    return sorted(each.parent for each in folder.glob(f"*/{RunDescription.FILE}"))


def read(out: Path) -> RunDescription:
    if not (out / RunDescription.FILE).is_file():
        raise UsageError(f"{out} is not a run folder: it has no {RunDescription.FILE}.")
    return RunDescription.read(out)


def of_job(job: "Job") -> RunDescription:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in ("repertory", "jax", "gymnasium"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return RunDescription(
        **identity(job),
        **_code_locations(job),
        title=job.title,
        has_env=job.env.make_env is not None,
        versions=versions,
        checksums={each.name: each.sha256 for each in job.checksums},
        shortened=dict(job.shortened),
    )


def identity(job: "Job") -> dict[str, Any]:
    """The `identity` that the job's description has."""
    unnamed: dict[str, Any] = {"agent": None if job.agent_name else job.factory}
    if job.env.make_env and not job.env_name:
        unnamed["env"] = job.env.make_env.source
    fingerprints = {part: origins.fingerprint(each) for part, each in unnamed.items() if each is not None}
    return {"agent": job.agent_name, "env": job.env_name, "fingerprints": fingerprints}


def _code_locations(job: "Job") -> dict[str, Any]:
    """What is needed to make the agent and the environment without the training script, from any folder."""
    make_env, found = job.env.make_env, {}
    spec: Any = make_env and (
        make_env.source if isinstance(make_env.source, Registration) else make_env.registered
    )
    modules = [
        name.rpartition(":")[0]
        for name in (job.env_name or "", *agent_lookup.split_name(job.agent_name or ""))
    ]
    modules += [wrappers.module_of(str(each)) for each in job.run.wrapper]
    modules += [str(each).rpartition(":")[0] for each in (job.run.eval_env, job.run.randomise)]
    if spec is not None:
        entry: Any = spec.entry_point
        if callable(entry):
            entry = origins.name_of(entry) and f"{entry.__module__}:{entry.__name__}"
        if entry:
            modules.append(entry.partition(":")[0])
            with contextlib.suppress(TypeError, ValueError):
                found["env_spec"] = dataclasses.replace(spec, entry_point=entry).to_json()
    folders = {origins.import_folder(name) for name in modules if not name.startswith("repertory.")}
    return {**found, "import_path": sorted(filter(None, folders))}


def _checksums_of_env(env: EnvSpec, name: Any, job: "Job") -> Iterator[Checksum]:
    if (make_env := env.make_env) is None:
        return
    specs = [each for each in (make_env.source, make_env.registered) if isinstance(each, Registration)]
    entries: list[Any] = [spec.entry_point for spec in specs]
    entries += [each.entry_point for spec in specs for each in spec.additional_wrappers]
    modules = [
        str(each).rpartition(":")[0] for each in (name, job.run.randomise, *entries) if isinstance(each, str)
    ]
    modules += [wrappers.module_of(str(each)) for each in job.run.wrapper]
    yield from checksums.of_code(modules, filter(callable, [make_env.source, *entries]))
    arguments = [[each.args, each.kwargs] for each in make_env.wrapped_in]
    yield from checksums.of_arguments([make_env.kwargs, *(spec.kwargs for spec in specs), *arguments])


def checksums_of(job: "Job", curriculum: Any, has_arrays: bool, is_resume: bool) -> tuple[Checksum, ...]:
    """Those of all the user's code and data that the job reads.

    `curriculum` is the callback, if it changes the environments. A dataset that was given as arrays is in no
    file yet, and a resume does not read `init_from`.
    """
    evaluated = _checksums_of_env(job.eval_env or job.env, job.run.eval_env or job.env_name, job)
    found = [each._replace(affects_scores=True) for each in evaluated]
    found += _checksums_of_env(job.env, job.env_name, job) if job.eval_env else ()
    modules = [name.rpartition(":")[0] for name in agent_lookup.split_name(job.agent_name or "")]
    found += checksums.of_code(modules, [job.factory, curriculum])
    if job.run.dataset and not has_arrays:
        found += checksums.of_data(Path(job.run.dataset))
    for other_run in filter(None, [job.run.teacher, None if is_resume else job.run.init_from]):
        with contextlib.suppress(UsageError):  # Reading that run gives a better message.
            found += checksums.of_data(policy_files.find_folder(Path(other_run)) / policy_files.PARAMS)
    return checksums.merged(found)
