"""Decides whether a command may run the code that a run folder names. `trust_mark.py` keeps the answer."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from repertory.core.errors import UsageError
from repertory.launch.base import user_secrets
from repertory.launch.base.console import say
from repertory.launch.base.user_errors import as_usage_error
from repertory.launch.lookup import catalogue, named_code
from repertory.launch.lookup.named_code import Named
from repertory.launch.records import curriculum, run_folder, trust_mark

# The files that a run appends to or opens in place. Through a link, the folder's text could be written into
# a script elsewhere.
_WRITTEN_IN_PLACE = ("*.jsonl", "logs/*", ".*", "*/.*")


def in_agent(description: Mapping[str, Any]) -> list[Named]:
    """The code that is needed to make the agent that a `run.json` names."""
    name = description["agent"]
    return [] if name is None or catalogue.is_built_in(name) else [Named("agent", name)]


def in_env(description: Mapping[str, Any]) -> list[Named]:
    """The code that is needed to make the environment that a `run.json` names."""
    name = description["env"]
    if name is None or named_code.is_known_id(name):
        return []
    return [] if named_code.is_plain_id(name) and not description["env_spec"] else [Named("env", name)]


def in_other_files(out: Path) -> list[Named]:
    """What a run that goes on in the folder would run or follow, whatever its settings are."""
    links = {path for pattern in _WRITTEN_IN_PLACE for path in out.glob(pattern) if path.is_symlink()}
    return [
        *curriculum.named_in(curriculum.read(out)),
        *(Named(f"the link {path.relative_to(out)}", os.readlink(path)) for path in sorted(links)),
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
    found = [*in_agent(description), *in_env(description)]
    with contextlib.suppress(UsageError):
        found += named_code.in_settings(run_folder.settings(out))
    with contextlib.suppress(UsageError):
        found += in_other_files(out)
    return found


def _unmarked(out: Path, description: Mapping[str, Any], code: Sequence[Named]) -> list[Named]:
    marked = trust_mark.covered(out, description, [trust_mark.DESCRIPTION, *code])
    if trust_mark.DESCRIPTION in marked:
        marked += [*in_agent(description), *in_env(description)]
    return [each for each in dict.fromkeys(code) if each not in marked]


def _listed(code: Iterable[Named]) -> str:
    return "".join(f"\n  {each}" for each in code)


def _refusal(out: Path, description: Mapping[str, Any], refused: Sequence[Named]) -> UsageError:
    """It shows all that `--trust` would mark, including what this command has no use for."""
    is_marked = trust_mark.covered(out, description, [trust_mark.DESCRIPTION])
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
    elif not trust_mark.add(
        out, description, [trust_mark.DESCRIPTION, *needed, *_in_folder(out, description)]
    ):
        secret = user_secrets.path_of(trust_mark.SECRET_NAME)
        say(f"--trust holds for this command only, since {out} or {secret} cannot be written.")


def _expose(description: Mapping[str, Any]) -> None:
    sys.path += [folder for folder in description["import_path"] if folder not in sys.path]
    if description["env_spec"]:
        with as_usage_error("Cannot read the env_spec in run.json"):
            spec = EnvSpec.from_json(description["env_spec"])
        gymnasium.registry.setdefault(spec.id, spec)


def admit(out: Path, description: Mapping[str, Any], needed: Sequence[Named], trust: bool) -> None:
    """Raises UsageError unless the user has marked all of `needed`, or marks it now with `trust`.

    `needed` is the code that a command takes from the folder, and not from the user. A trusted folder's
    import path and Gymnasium registration are then restored. Those of any other folder are ignored.
    """
    _check(out, description, needed, trust)
    if trust or trust_mark.covered(out, description, [trust_mark.DESCRIPTION]):
        _expose(description)


def admit_sweep(out: str | os.PathLike[str] | None, trust: bool) -> None:
    """The same for the runs of a sweep or a study, which takes its code and its settings from the user."""
    for folder in sorted(Path(out).expanduser().glob("*")) if out is not None else ():
        has_begun = any(os.path.exists(folder / name) for name in ("run.json", "logs"))
        if has_begun and (needed := in_other_files(folder)):
            _check(folder, run_folder.describe(folder), needed, trust)
