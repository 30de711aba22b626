"""Decides whether a command may run the code that a run folder names. `trust_mark.py` keeps the answer."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration

from repertory.core.errors import UsageError
from repertory.job import agent_lookup
from repertory.runtime import files
from repertory.runtime.console import say
from repertory.runtime.user_code import as_usage_error
from repertory.settings import settings_file
from repertory.store import callback, named_code, run_folder
from repertory.store.named_code import Named

# The files that a run appends to or opens in place. Through a link, the folder's text could be written into
# a script elsewhere.
_WRITTEN_IN_PLACE = ("*.jsonl", "logs/*", ".*", "*/.*")
# The folders in which a run writes and deletes. Users link their own runs' to a larger disk.
_SUBFOLDERS = ("checkpoints", "policy", "best", "logs", "tensorboard", "profile")
_OWN_IF_THE_FOLDER_IS = ("the linked folder ", "in the current folder")


def code_in_agent(description: Mapping[str, Any]) -> list[Named]:
    """The code that is needed to make the agent that a `run.json` names."""
    name = description["agent"]
    return [] if name is None or agent_lookup.is_built_in(name) else [Named("agent", name)]


def code_in_env(description: Mapping[str, Any]) -> list[Named]:
    """The code that is needed to make the environment that a `run.json` names."""
    name = description["env"]
    if name is None or named_code.is_known_id(name):
        return []
    return [] if named_code.is_plain_id(name) and not description["env_spec"] else [Named("env", name)]


def code_in_settings(stored: Mapping[str, Any], asked: Mapping[str, Any], file: Path) -> list[Named]:
    """The code in those of a file's settings that the user has not replaced with `asked`."""
    replaced = {name.replace("-", "_") for name in asked}
    kept = {name: value for name, value in stored.items() if name.replace("-", "_") not in replaced}
    return named_code.in_settings(kept, f"{file}: ")


def code_in_other_files(out: Path) -> list[Named]:
    """What a run that goes on in the folder would run or follow, whatever its settings are."""
    links = {path for pattern in _WRITTEN_IN_PLACE for path in out.glob(pattern) if path.is_symlink()}
    # Ray's workers import from the current folder before any other.
    is_inside = Path.cwd().is_relative_to(out.resolve())
    modules = [*Path().glob("*.py"), *Path().glob("*/__init__.py"), *Path().glob("*.so")] if is_inside else []
    return [
        *callback.named_in_curriculum(callback.read_curriculum(out)),
        *(Named(f"the link {path.relative_to(out)}", os.readlink(path)) for path in sorted(links)),
        *(
            Named(f"the linked folder {name}", os.readlink(out / name))
            for name in _SUBFOLDERS
            if (out / name).is_symlink()
        ),
        *(Named("in the current folder", str(path)) for path in sorted(modules)),
    ]


def _in_registration(description: Mapping[str, Any]) -> list[Named]:
    """What `_expose` would add. These are shown, and are marked as parts of `run.json`."""
    found = [Named("import_path", folder) for folder in description["import_path"]]
    try:
        spec = json.loads(description["env_spec"] or "{}")
        if spec and not named_code.is_known_id(spec["id"]):
            parts = ("entry_point", "vector_entry_point", "additional_wrappers", "kwargs")
            found += [Named(f"env_spec.{part}", spec[part]) for part in parts if spec.get(part)]
    except (ValueError, LookupError, TypeError):
        found.append(Named("env_spec", description["env_spec"]))
    return found


def _in_folder(out: Path, description: Mapping[str, Any]) -> list[Named]:
    """All that the folder names, for any command. A file that this command does not need may be damaged."""
    found = [*code_in_agent(description), *code_in_env(description)]
    with contextlib.suppress(UsageError):
        found += named_code.in_settings(run_folder.settings(out))
    with contextlib.suppress(UsageError):
        found += code_in_other_files(out)
    return found


def _unmarked(out: Path, description: Mapping[str, Any], code: Sequence[Named]) -> list[Named]:
    marked = named_code.trusted(out, description, [named_code.DESCRIPTION, *code])
    if named_code.DESCRIPTION in marked:
        marked += [*code_in_agent(description), *code_in_env(description)]
        marked += [each for each in code if each.where.startswith(_OWN_IF_THE_FOLDER_IS)]
    return [each for each in dict.fromkeys(code) if each not in marked]


def _listed(code: Iterable[Named]) -> str:
    return "".join(f"\n  {each}" for each in code)


def _refusal(out: Path, description: Mapping[str, Any], refused: Sequence[Named]) -> UsageError:
    """It shows all that `--trust` would mark, including what this command has no use for."""
    is_marked = named_code.trusted(out, description, [named_code.DESCRIPTION])
    others = [
        each for each in _unmarked(out, description, _in_folder(out, description)) if each not in refused
    ]
    return UsageError(
        f"{out} names code that is not marked as yours, so nothing was run. This command would have used:"
        + _listed([*refused, *([] if is_marked else _in_registration(description))])
        + f"\nThe folder also names:{_listed(others)}" * bool(others)
        + "\nIf you trust all of that, add --trust once, or trust=True in Python."
    )


def _check(out: Path, description: Mapping[str, Any], needed: Sequence[Named], trust: bool) -> None:
    if not trust:
        if refused := _unmarked(out, description, needed):
            raise _refusal(out, description, refused)
    elif not named_code.mark_trusted(
        out, description, [named_code.DESCRIPTION, *needed, *_in_folder(out, description)]
    ):
        secret = files.secret_path(named_code.SECRET_NAME)
        say(f"--trust holds for this command only, since {out} or {secret} cannot be written.")


def _expose(description: Mapping[str, Any]) -> None:
    sys.path += [folder for folder in description["import_path"] if folder not in sys.path]
    if description["env_spec"]:
        with as_usage_error("Cannot read the env_spec in run.json"):
            spec = Registration.from_json(description["env_spec"])
        gymnasium.registry.setdefault(spec.id, spec)


def admit(out: Path, description: Mapping[str, Any], needed: Sequence[Named], trust: bool) -> None:
    """Raises UsageError unless the user has marked all of `needed`, or marks it now with `trust`.

    `needed` is the code that a command takes from the folder, and not from the user. A trusted folder's
    import path and Gymnasium registration are then restored. Those of any other folder are ignored.
    """
    _check(out, description, needed, trust)
    if trust or named_code.trusted(out, description, [named_code.DESCRIPTION]):
        _expose(description)


def admit_settings_file(config: Any, flags: Mapping[str, Any], trust: bool) -> None:
    """The same for a run's own `config.toml`, where it is given as the settings of another command."""
    file = Path(config).expanduser() if isinstance(config, str | os.PathLike) else Path()
    is_a_runs = file.name == "config.toml" and file.is_file() and (file.parent / "run.json").exists()
    if is_a_runs and (needed := code_in_settings(settings_file.read_file(file), flags, file)):
        _check(file.parent, run_folder.describe(file.parent), needed, trust)


def admit_sweep(out: str | os.PathLike[str] | None, trust: bool) -> None:
    """The same for the runs of a sweep or a study, which takes its code and its settings from the user."""
    for folder in sorted(Path(out).expanduser().glob("*")) if out is not None else ():
        has_begun = any(os.path.exists(folder / name) for name in ("run.json", "logs"))
        if has_begun and (needed := code_in_other_files(folder)):
            _check(folder, run_folder.describe(folder), needed, trust)
