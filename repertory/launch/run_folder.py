"""Choosing, claiming and describing a run's folder."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gymnasium.envs.registration import EnvSpec

from repertory.core import storage
from repertory.core.errors import UsageError
from repertory.launch import lookup, settings

if TYPE_CHECKING:
    from repertory.launch.job import Job

FORMAT = 1
_OURS = ("config.toml", "result.json", "metrics.jsonl", "nodes.json", "policy", "checkpoints")


def _held(out: Path) -> UsageError:
    return UsageError(
        f"{out} already holds a run. Choose another --out, or go on with `repertory resume {out}`."
    )


def choose(out: Any, agent: str | None, env: str | None) -> Path:
    """The folder that was asked for, if it is free, or a new name under `runs`."""
    if out is None:
        names = (re.sub(r"[^\w.-]+", "-", (name or "custom").rpartition("/")[2]) for name in (agent, env))
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9 // 1000:06d}"
        return Path("runs", "-".join([*names, stamp])).absolute()
    out = Path(out).expanduser().absolute()
    if (out / "run.json").exists():
        raise _held(out)
    for name in _OURS:
        if (out / name).exists():
            raise UsageError(
                f"{out} has a {name} of its own, which a run would overwrite. Choose another --out."
            )
    return out


def _env_whereabouts(job: "Job") -> dict[str, Any]:
    """What `eval` needs in order to make the environment without the training script, from any folder."""
    source, found = job.env.make_env.source, {}
    spec = source if isinstance(source, EnvSpec) else job.env.make_env.registered
    modules = [(job.env_name or "").rpartition(":")[0]]
    if spec is not None:
        entry: Any = spec.entry_point
        if callable(entry):
            entry = lookup.name_of(entry) and f"{entry.__module__}:{entry.__name__}"
        if entry:
            modules.append(entry.partition(":")[0])
            with contextlib.suppress(TypeError, ValueError):
                found["env_spec"] = dataclasses.replace(spec, entry_point=entry).to_json()
    return {
        **found,
        "env_path": sorted({folder for name in modules if (folder := lookup.import_folder(name))}),
    }


def create(job: "Job") -> None:
    """Claims the folder, against another run that starts at the same moment too, and writes the settings."""
    out = job.out
    description: dict[str, Any] = {"format": FORMAT, "agent": job.agent_name, "env": job.env_name}
    config = settings.to_toml(job.run, job.config)
    description.update(_env_whereabouts(job))
    description["versions"] = {"python": platform.python_version()}
    for package in ("repertory", "jax", "gymnasium"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            description["versions"][package] = importlib.metadata.version(package)
    try:
        (out / "logs").mkdir(parents=True, exist_ok=True)
        try:
            (out / "run.json").touch(exist_ok=False)
        except FileExistsError:
            raise _held(out) from None
        storage.write_json(out / "run.json", description)
        storage.write(out / "config.toml", config.encode())
    except OSError as error:
        raise UsageError(f"Cannot write the run folder {out}: {error.strerror}.") from error


def describe(out: Path) -> dict[str, Any]:
    """A run's `run.json`."""
    if not (out / "run.json").is_file():
        raise UsageError(f"{out} is not a run folder: it has no run.json.")
    return storage.read_json(out / "run.json", FORMAT)
