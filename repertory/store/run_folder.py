"""A run's folder: choosing and claiming it, its settings, its nodes, and its latest checkpoint."""

import contextlib
import re
import shlex
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import tomlkit

from repertory.core.errors import UsageError
from repertory.envs.roster import GameSettings
from repertory.envs.spec import EnvRules
from repertory.job import origins
from repertory.runtime import file_io, files
from repertory.runtime.console import say
from repertory.settings import settings_file
from repertory.store import checkpoint, metrics_file, run_description
from repertory.store.result import read_result
from repertory.store.run_description import RunDescription

if TYPE_CHECKING:
    from repertory.job.job import Job

_HAS_SAVED = "has-saved"
# A new run would overwrite these.
_RUN_FILES = ["config.toml", "result.json", "metrics.jsonl", "nodes.json", "policy", "best", "checkpoints"]
_RUN_FILES += [_HAS_SAVED, "history.jsonl", "report.html", "env-changes.json"]
# The settings that a `config.toml` from an earlier release lacks, with the values that its run had in effect.
_ADDED_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(EnvRules._fields, False),
    **dict.fromkeys(["action_unit", "init_from", "add_normaliser", "eval_env", "eval_env_kwargs"], "none"),
    **GameSettings()._asdict(),
    "wrapper": [],
    "critic_keys": [],
    "keep_info": [],
    "randomise": False,
    "clip_rewards": False,
    "teacher": "none",
    "inference": "actors",
    "envs": "none",
    "replay_on": "none",
    "deterministic": False,
}


def choose(out: Any, agent: Any, env: Any) -> Path:
    """The folder that was asked for, or a new name under `runs`."""
    if out is None:
        words = (origins.name_of(each) or "custom" for each in (agent, env) if each is not None)
        names = (re.sub(r"[^\w.-]+", "-", origins.short_name(word)) for word in words)
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9 // 1000:06d}"
        return Path("runs", "-".join([*names, stamp])).absolute()
    return Path(out).expanduser().absolute()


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


def holds(out: Path, agent: str, env: str) -> bool:
    """Whether the folder has a run of that agent on that environment."""
    if not run_description.exists(out):
        return False
    found = run_description.read(out)
    return (found.agent, found.env) == (origins.name_of(agent), origins.name_of(env))


def has_run_to_keep(out: Path) -> bool:
    """Whether the folder has a run that made an update or saved a step. Any doubt, such as damage, counts."""
    if not run_description.exists(out):
        return False
    try:
        run_description.read(out)
        source = settings(out).get("init_from", "none")
        manifests = [checkpoint.Manifest.read(each) for each in checkpoint.folders(out / "checkpoints")]
    except (OSError, ValueError):
        return True
    has_saved_steps = any(each.updates or each.env_steps for each in manifests)
    result = read_result(out)
    has_learned = (result and result.updates) or any(row["updates"] for row in metrics_file.rows(out))
    has_saved = any((out / name).exists() for name in ("policy", "best", _HAS_SAVED))
    is_only_copy = manifests and source != "none" and not Path(str(source)).exists()
    has_links = any(each.is_symlink() for pattern in ("*", "logs/*") for each in out.glob(pattern))
    return bool(has_saved_steps or has_learned or (has_saved and not manifests) or is_only_copy or has_links)


def check_free(out: Path, dataset: str | None = None) -> None:
    """Refuses a folder in which a new run would overwrite anything worth keeping.

    `dataset` is the name of the file in which the run would store its dataset, if it would.
    """
    if not run_description.exists(out):
        for name in filter(None, [*_RUN_FILES, dataset]):
            if (out / name).exists():
                raise UsageError(
                    f"{out} has a {name} of its own, which a run would overwrite. Choose another --out."
                )
    elif has_run_to_keep(out) or (
        dataset and (out / dataset).exists() and Path(str(settings(out).get("dataset"))).name != dataset
    ):
        command = f"repertory resume {shlex.quote(str(out))}"
        raise UsageError(f"{out} already holds a run. Choose another --out, or go on with `{command}`.")


def discard(out: Path, dataset: str | None) -> None:
    """Removes a run's files. Call it only where `check_free` has passed, with the same `dataset`."""
    for events in out.glob("tensorboard/events.out.*"):
        events.unlink()
    for name in filter(None, [*_RUN_FILES, dataset, "trusted-code.json", RunDescription.FILE]):
        if (out / name).is_dir():
            shutil.rmtree(out / name, ignore_errors=True)
        else:
            (out / name).unlink(missing_ok=True)


def write_description(job: "Job", description: RunDescription) -> None:
    """Writes `config.toml` and then `run.json`, whose presence is what marks the folder as a run."""
    with writing(job.out):
        file_io.write(job.out / "config.toml", settings_file.to_toml(job.run, job.config).encode())
        description.write(job.out)


def settings(out: Path) -> dict[str, Any]:
    """A run's `config.toml`. It is written with the table [agent] last, so without that it is not whole."""
    stored = dict(settings_file.read_file(out / "config.toml"))
    if not isinstance(stored.get("agent"), Mapping):
        raise UsageError(
            f"{out / 'config.toml'} is empty or cut short: it has no [agent] table. Restore it. "
            "Each checkpoint's manifest.json has a copy, as `settings`."
        )
    return stored


def settings_in_effect(out: Path) -> dict[str, Any]:
    """`settings`, with those that the run's release did not have yet, so that any two runs can be compared.

    A resume does not use this. It takes a missing setting from the checkpoint.
    """
    return with_added_settings(settings(out))


def with_added_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The same for any stored settings, such as a checkpoint's."""
    return {**stored, **{name: value for name, value in _ADDED_SETTINGS.items() if name not in stored}}


def settings_to_store(job: "Job") -> dict[str, Any]:
    """The job's settings, as `settings` would read them back."""
    return tomlkit.parse(settings_file.to_toml(job.run, job.config)).unwrap()


def flattened(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, with the agent's as `agent.NAME`."""
    run = {name: value for name, value in stored.items() if name != "agent"}
    return run | {f"agent.{name}": value for name, value in stored["agent"].items()}


def write_nodes(out: Path, nodes: Iterable[tuple[str, int, str, int]]) -> None:
    """Writes `nodes.json`, which is for users and their scripts."""
    listed = [{"role": role, "index": index, "host": host, "pid": pid} for role, index, host, pid in nodes]
    file_io.write_json(out / "nodes.json", listed)


def note_checkpoint(out: Path) -> None:
    """Leaves a mark outside `checkpoints`, by which a resume can tell that they have been deleted."""
    with contextlib.suppress(OSError):
        (out / _HAS_SAVED).touch()


def _has_had_a_checkpoint(out: Path) -> bool:
    """Whether the run's records show that a checkpoint was once written."""
    result, history = read_result(out), file_io.read_json_lines(out / metrics_file.HISTORY)
    # A run saves when it finishes or is stopped, and a resume that kept any updates had a checkpoint.
    has_ended = result is not None and result.status != "failed" and result.params_sha256 is not None
    went_on = any(row.get("event") == "resume" and row.get("updates") for row in history)
    if (out / _HAS_SAVED).exists() or has_ended or went_on:
        return True
    if run_description.read(out).marks_checkpoints:
        return False
    # For a run that was killed and leaves no mark, the evidence is that a checkpoint was overdue.
    times = [row["seconds"] for row in metrics_file.rows(out) if row["updates"]]
    interval: Any = settings(out).get("checkpoint_every")
    return bool(times) and metrics_file.is_number(interval) and times[-1] - times[0] > 1.1 * interval + 1


def latest_checkpoint(out: Path) -> checkpoint.Checkpoint | None:
    """A run's newest undamaged checkpoint, or None if it has never had one."""

    def pass_over(folder: Path, damage: checkpoint.Damaged) -> None:
        say(f"The checkpoint {files.live_location(folder)} is damaged ({damage}), so it is passed over.")

    if found := checkpoint.newest_whole(out / "checkpoints", pass_over):
        return found
    folders = checkpoint.folders(out / "checkpoints")
    if folders or _has_had_a_checkpoint(out):
        out = files.live_location(out)
        problem = f"Every checkpoint in {out} is damaged" if folders else f"The checkpoints of {out} are gone"
        raise UsageError(
            f"{problem}, and starting again would overwrite what it has learned. "
            "Restore `checkpoints`, or train into another --out."
        )
    return None
