"""Choosing, claiming and describing a run's folder."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import re
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import pydantic
from gymnasium.envs.registration import EnvSpec as Registration

from repertory.core.errors import UsageError
from repertory.envs import wrappers
from repertory.job import agent_lookup, origins
from repertory.job.origins import fingerprint
from repertory.runtime import file_io, files
from repertory.settings import settings_file
from repertory.store import callback, checkpoint, metrics_file, named_code
from repertory.store.run_files import read_result, write_result  # noqa: F401

if TYPE_CHECKING:
    from repertory.job.job import Job

FORMAT = 2
_HAS_SAVED = "has-saved"
_RUN_FILES = (
    "config.toml",
    "result.json",
    "metrics.jsonl",
    "nodes.json",
    "policy",
    "best",
    "checkpoints",
    _HAS_SAVED,
    "history.jsonl",
    "report.html",
    callback.FILE_NAME,
)


class _Description(pydantic.BaseModel):
    """The fields of `run.json` that are read."""

    format: int
    agent: str | None
    env: str | None
    title: str | None = None
    has_env: bool = True
    env_spec: str | None = None
    import_path: list[str] = []
    fingerprints: dict[str, str] = {}


def check_free(out: Path, also: str | None = None) -> None:
    """Refuses a folder with any of a run's files, or the one named by `also`, unless none would be lost."""
    if has_nothing_to_lose(out) and not (
        also and (out / also).exists() and not _is_dataset_of_run(out, also)
    ):
        return
    if (out / "run.json").exists():
        command = f"repertory resume {shlex.quote(str(out))}"
        raise UsageError(f"{out} already holds a run. Choose another --out, or go on with `{command}`.")
    for name in filter(None, [*_RUN_FILES, also]):
        if (out / name).exists():
            raise UsageError(
                f"{out} has a {name} of its own, which a run would overwrite. Choose another --out."
            )


def _is_dataset_of_run(out: Path, name: str) -> bool:
    return Path(str(settings(out).get("dataset"))).name == name


def holds(out: Path, agent: str, env: str) -> bool:
    """Whether the folder has a run of that agent on that environment."""
    found = describe(out) if (out / "run.json").exists() else {}
    return (found.get("agent"), found.get("env")) == (origins.name_of(agent), origins.name_of(env))


def has_nothing_to_lose(out: Path) -> bool:
    """Whether the folder has a run that made no update and saved no step, and so has nothing to lose.

    Any doubt, such as a damaged file, counts against that.
    """
    try:
        describe(out)
        source = settings(out).get("init_from", "none")
        manifests = [checkpoint.Manifest.read(each) for each in checkpoint.folders(out / "checkpoints")]
    except (OSError, UsageError):
        return False
    has_saved_steps = any(each.updates or each.env_steps for each in manifests)
    result = read_result(out)
    has_learned = (result and result.updates) or any(row["updates"] for row in metrics_file.rows(out))
    lacks_checkpoints = not manifests and any(
        (out / name).exists() for name in ("policy", "best", _HAS_SAVED)
    )
    is_only_copy = manifests and source != "none" and not Path(source).exists()
    has_links = any(each.is_symlink() for pattern in ("*", "logs/*") for each in out.glob(pattern))
    return not (has_saved_steps or has_learned or lacks_checkpoints or is_only_copy or has_links)


def discard(out: Path, also: str | None) -> None:
    """Removes a run's files, and the one named by `also`. Call it only where they hold nothing to lose."""
    for events in out.glob("tensorboard/events.out.*"):
        events.unlink()
    for name in filter(None, [*_RUN_FILES, also, named_code.FILE_NAME, "run.json"]):
        if (out / name).is_dir():
            shutil.rmtree(out / name, ignore_errors=True)
        else:
            (out / name).unlink(missing_ok=True)


def choose(out: Any, agent: Any, env: Any) -> Path:
    """The folder that was asked for, or a new name under `runs`."""
    if out is None:
        words = (origins.name_of(each) or "custom" for each in (agent, env) if each is not None)
        names = (re.sub(r"[^\w.-]+", "-", origins.short_name(word)) for word in words)
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9 // 1000:06d}"
        return Path("runs", "-".join([*names, stamp])).absolute()
    return Path(out).expanduser().absolute()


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
    modules.append(str(job.run.eval_env).rpartition(":")[0])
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


@contextlib.contextmanager
def writing(out: Path) -> Iterator[None]:
    """Turns a failure to write the run folder into a UsageError."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write the run folder {out}: {error.strerror}.") from error


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps every other process out of the folder. The lock ends with this process, however that ends."""
    lock = filelock.FileLock(out / ".lock", blocking=False)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"{out} is in use by a run that is still going.") from None
    try:
        yield
    finally:
        lock.release()


def identity(job: "Job") -> dict[str, Any]:
    """The fields of `run.json` that say which agent and which environment a run has."""
    unnamed: dict[str, Any] = {"agent": None if job.agent_name else job.factory}
    if job.env.make_env and not job.env_name:
        unnamed["env"] = job.env.make_env.source
    fingerprints = {part: fingerprint(each) for part, each in unnamed.items() if each is not None}
    return {"agent": job.agent_name, "env": job.env_name, "fingerprints": fingerprints}


def _mark_as_own(job: "Job", description: Mapping[str, Any]) -> None:
    """Marks the code of a job that is about to run. A curriculum's changes only keep a mark that they had."""
    code = [named_code.DESCRIPTION, *named_code.in_run(job.run)]
    with contextlib.suppress(UsageError):  # A new run has no `run.json` yet.
        code += named_code.trusted(
            job.out, describe(job.out), callback.named_in_curriculum(callback.read_curriculum(job.out))
        )
    named_code.mark_trusted(job.out, description, code)


def write_description(job: "Job") -> None:
    """Writes `config.toml` and then `run.json`, whose presence is what marks the folder as a run."""
    description: dict[str, Any] = {"format": FORMAT, **identity(job)}
    description.update(title=job.title, has_env=job.env.make_env is not None, **_code_locations(job))
    description["versions"] = {"python": platform.python_version()}
    for package in ("repertory", "jax", "gymnasium"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            description["versions"][package] = importlib.metadata.version(package)
    _mark_as_own(job, description)
    with writing(job.out):
        file_io.write(job.out / "config.toml", settings_file.to_toml(job.run, job.config).encode())
        file_io.write_json(job.out / "run.json", description)


def describe(out: Path) -> dict[str, Any]:
    """A run's `run.json`."""
    if not (out / "run.json").is_file():
        raise UsageError(f"{out} is not a run folder: it has no run.json.")
    try:
        return _Description.model_validate(file_io.read_json(out / "run.json", FORMAT)).model_dump()
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(
            f"{out / 'run.json'} is damaged, at {problem['loc'][0]!r}: {problem['msg']}."
        ) from error


def settings(out: Path) -> dict[str, Any]:
    """A run's `config.toml`. It is written with the table [agent] last, so without that it is not whole."""
    stored = dict(settings_file.read_file(out / "config.toml"))
    if not isinstance(stored.get("agent"), Mapping):
        raise UsageError(
            f"{out / 'config.toml'} is empty or cut short: it has no [agent] table. Restore it. "
            "Each checkpoint's manifest.json has a copy, as `settings`."
        )
    return stored


def note_checkpoint(out: Path) -> None:
    """Leaves a mark outside `checkpoints`, by which a resume can tell that they have been deleted."""
    with contextlib.suppress(OSError):
        (out / _HAS_SAVED).touch()


def has_had_a_checkpoint(out: Path) -> bool:
    """Whether the run's records show that a checkpoint was once written."""
    result, history = read_result(out), files.read_json_lines(out / "history.jsonl")
    # A run saves when it finishes or is stopped, and a resume that kept any updates had a checkpoint.
    has_ended = result is not None and result.status != "failed" and result.params_sha256 is not None
    went_on = any(row.get("event") == "resume" and row.get("updates") for row in history)
    if (out / _HAS_SAVED).exists() or has_ended or went_on:
        return True
    if describe(out)["format"] > 1:
        return False
    # Format 1 has no mark, so for a run that was killed, the evidence is that a checkpoint was overdue.
    times = [row["seconds"] for row in metrics_file.rows(out) if row["updates"]]
    interval: Any = settings(out).get("checkpoint_every")
    return bool(times) and metrics_file.is_number(interval) and times[-1] - times[0] > 1.1 * interval + 1
