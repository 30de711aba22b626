"""Decides whether a command may run the code that a run folder names, and marks code as the user's own.

The mark is a set of HMACs under a secret that never leaves the user's configuration folder. One covers the
fields of `run.json` that say what to import. Each other one covers those fields and one more thing that the
folder names, such as a wrapper. So the mark survives a move, a copy and an edit of an ordinary setting, and
is worthless in a folder that names other code.
"""

import contextlib
import hmac
import json
import os
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration

from repertory.core.errors import UsageError
from repertory.runtime import file_io, files
from repertory.runtime.console import say
from repertory.runtime.user_code import as_usage_error
from repertory.settings import settings_file
from repertory.store import curriculum_file, named_code, run_description, run_folder
from repertory.store.named_code import Named
from repertory.store.run_description import RunDescription

if TYPE_CHECKING:
    from repertory.job.job import Job

SECRET_NAME, _SECRET_BYTES = "run-folder-secret", 32
# Stands for the fields of `run.json` alone.
_DESCRIPTION = Named("run.json", None)
_OWN_IF_THE_FOLDER_IS = (f"{named_code.LINKED_FOLDER} ", named_code.IN_CURRENT_FOLDER)


class Mark(file_io.StoredModel):
    """The digests of all that has been marked in a folder, by any user."""

    FILE = "trusted-code.json"

    hmacs: list[str]


def _secret() -> bytes | None:
    """None if there is no secret yet. One that has been cut short could be guessed, so it does not count."""
    with contextlib.suppress(OSError):
        if len(secret := files.secret_path(SECRET_NAME).read_bytes()) >= _SECRET_BYTES:
            return secret
    return None


def _digest(secret: bytes, description: RunDescription, named: Named) -> str:
    imports = description.agent, description.env, description.env_spec, description.import_path
    return hmac.new(secret, json.dumps([*imports, *named]).encode(), "sha256").hexdigest()


def _stored_digests(out: Path) -> set[str]:
    """A file that is missing or damaged vouches for nothing."""
    with contextlib.suppress(UsageError):
        return set(Mark.read(out).hmacs)
    return set()


def marked(out: Path, description: RunDescription, code: Iterable[Named]) -> list[Named]:
    """Those of `code` that this user has marked, in a folder whose `run.json` is `description`."""
    secret, stored = _secret(), _stored_digests(out)
    return [each for each in code if secret and _digest(secret, description, each) in stored]


def mark(out: Path, description: RunDescription, code: Iterable[Named]) -> bool:
    """Marks code as this user's, and says whether it could. Earlier marks stay, other users' included."""
    try:
        files.get_or_create_secret(SECRET_NAME, lambda: secrets.token_bytes(_SECRET_BYTES))
        if (secret := _secret()) is None:
            return False
        stored = _stored_digests(out)
        if new := {_digest(secret, description, each) for each in code} - stored:
            Mark(hmacs=sorted(stored | new)).write(out)
    except OSError:
        return False
    return True


def mark_job(job: "Job", description: RunDescription) -> None:
    """Marks the code of a job that is about to run. A curriculum's changes only keep a mark that they had."""
    code = [_DESCRIPTION, *named_code.in_run(job.run)]
    with contextlib.suppress(UsageError):  # A new run has no `run.json` yet.
        changes = named_code.in_changes(curriculum_file.all_changes(job.out))
        code += marked(job.out, run_description.read(job.out), changes)
    mark(job.out, description, code)


def _in_folder(out: Path, description: RunDescription) -> list[Named]:
    """All that the folder names, for any command. A file that this command does not need may be damaged."""
    found = [*named_code.in_agent(description), *named_code.in_env(description)]
    with contextlib.suppress(UsageError):
        found += named_code.in_settings(run_folder.settings(out))
    with contextlib.suppress(UsageError):
        found += named_code.in_other_files(out)
    return found


def _unmarked(out: Path, description: RunDescription, code: Sequence[Named]) -> list[Named]:
    own = marked(out, description, [_DESCRIPTION, *code])
    if _DESCRIPTION in own:
        own += [*named_code.in_agent(description), *named_code.in_env(description)]
        own += [each for each in code if each.where.startswith(_OWN_IF_THE_FOLDER_IS)]
    return [each for each in dict.fromkeys(code) if each not in own]


def _listed(code: Iterable[Named]) -> str:
    return "".join(f"\n  {each}" for each in code)


def _refusal(out: Path, description: RunDescription, refused: Sequence[Named]) -> UsageError:
    """It shows all that `--trust` would mark, including what this command has no use for."""
    is_marked = marked(out, description, [_DESCRIPTION])
    others = [
        each for each in _unmarked(out, description, _in_folder(out, description)) if each not in refused
    ]
    return UsageError(
        f"{out} names code that is not marked as yours, so nothing was run. This command would have used:"
        + _listed([*refused, *([] if is_marked else named_code.in_registration(description))])
        + f"\nThe folder also names:{_listed(others)}" * bool(others)
        + "\nIf you trust all of that, add --trust once, or trust=True in Python."
    )


def _check(out: Path, description: RunDescription, needed: Sequence[Named], trust: bool) -> None:
    if not trust:
        if refused := _unmarked(out, description, needed):
            raise _refusal(out, description, refused)
    elif not mark(out, description, [_DESCRIPTION, *needed, *_in_folder(out, description)]):
        secret = files.secret_path(SECRET_NAME)
        say(f"--trust holds for this command only, since {out} or {secret} cannot be written.")


def _expose(description: RunDescription) -> None:
    sys.path += [folder for folder in description.import_path if folder not in sys.path]
    if description.env_spec:
        with as_usage_error("Cannot read the env_spec in run.json"):
            spec = Registration.from_json(description.env_spec)
        gymnasium.registry.setdefault(spec.id, spec)


def admit(out: Path, description: RunDescription, needed: Sequence[Named], trust: bool) -> None:
    """Raises UsageError unless the user has marked all of `needed`, or marks it now with `trust`.

    `needed` is the code that a command takes from the folder, and not from the user. A trusted folder's
    import path and Gymnasium registration are then restored. Those of any other folder are ignored.
    """
    _check(out, description, needed, trust)
    if trust or marked(out, description, [_DESCRIPTION]):
        _expose(description)


def admit_settings_file(config: Any, flags: Mapping[str, Any], trust: bool) -> None:
    """The same for a run's own `config.toml`, where it is given as the settings of another command."""
    file = Path(config).expanduser() if isinstance(config, str | os.PathLike) else Path()
    is_a_runs = file.name == "config.toml" and file.is_file() and run_description.exists(file.parent)
    if is_a_runs and (needed := named_code.in_file(settings_file.read_file(file), flags, file)):
        _check(file.parent, run_description.read(file.parent), needed, trust)


def admit_sweep(out: str | os.PathLike[str] | None, trust: bool) -> None:
    """The same for the runs of a sweep or a study, which takes its code and its settings from the user."""
    for folder in sorted(Path(out).expanduser().glob("*")) if out is not None else ():
        has_begun = any(os.path.exists(folder / name) for name in ("run.json", "logs"))
        if has_begun and (needed := named_code.in_other_files(folder)):
            _check(folder, run_description.read(folder), needed, trust)
