"""Finds what in stored or received data would run code, and marks the code that is the user's own.

It holds HMACs under a secret that never leaves the user's configuration folder. One covers the fields of
`run.json` that say what to import. Each other one covers those fields and one more thing that the folder
names, such as a wrapper. So the mark survives a move, a copy and an edit of an ordinary setting, and is
worthless in a folder that names other code.
"""

import contextlib
import hmac
import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from repertory.core.errors import UsageError
from repertory.envs import adapters
from repertory.runtime import file_io, files
from repertory.runtime.console import inert
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings

# Some environments import or open whatever an argument names. Text of this form holds no path, no dotted
# name and no expression.
_HARMLESS_TEXT = re.compile(r"[\w -]*")
_ID = re.compile(r"[\w./-]+")
_KWARGS = ("env_kwargs", "eval_env_kwargs")
# These let other hosts into a run, or hand the run to them.
_NETWORK = ("port", "replay_host", "ray_address")


class Named(NamedTuple):
    """One thing that may run code: the setting or the field that names it, and its value as plain data."""

    where: str
    value: Any

    def __str__(self) -> str:
        return f"{inert(self.where)}: {inert(self.value)}"


def in_arguments(where: str, value: Any) -> Iterator[Named]:
    """Each text within nested arguments that could name a file or code."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from in_arguments(where, key)
            yield from in_arguments(f"{where}.{key}", part)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from in_arguments(where, part)
    elif isinstance(value, str) and not _HARMLESS_TEXT.fullmatch(value):
        yield Named(where, value)


def is_harmless(arguments: Any) -> bool:
    """Whether an environment's arguments have no text that could name a file or code."""
    return not any(in_arguments("", arguments))


def is_plain_id(name: str) -> bool:
    """Whether an environment's name is an id alone, with no module or file to import."""
    return bool(_ID.fullmatch(name))


def is_known_id(name: str) -> bool:
    """Whether an id is registered already, or belongs to a library that Repertory itself imports."""
    namespace = name.rpartition("/")[0]
    return is_plain_id(name) and (name in gymnasium.registry or namespace in ("ALE", *adapters.libraries()))


def in_run(run: RunSettings) -> list[Named]:
    """The code that a run's settings name."""
    found = [Named("wrapper", each) for each in run.wrapper]
    if run.eval_env is not None and not is_plain_id(str(run.eval_env)):
        found.append(Named("eval_env", run.eval_env))
    found += [each for name in _KWARGS for each in in_arguments(name, getattr(run, name))]
    return found + [Named(name, getattr(run, name)) for name in _NETWORK if getattr(run, name) is not None]


def in_settings(stored: Mapping[str, Any], where: str = "") -> list[Named]:
    """The same for a settings file. Its values are read as a run reads them, however they are spelled."""
    relevant = {"wrapper", "eval_env", *_KWARGS, *_NETWORK}
    values = {key: value for key, value in stored.items() if key.replace("-", "_") in relevant}
    return in_run(fields.override(RunSettings(), values, where=where))


FILE_NAME = "trusted-code.json"
SECRET_NAME = "run-folder-secret"
# Stands for the fields of `run.json` alone.
DESCRIPTION = Named("run.json", None)
_FORMAT = 1
_SECRET_BYTES = 32


def _secret() -> bytes | None:
    """None if there is no secret yet. One that has been cut short could be guessed, so it does not count."""
    with contextlib.suppress(OSError):
        if len(secret := files.secret_path(SECRET_NAME).read_bytes()) >= _SECRET_BYTES:
            return secret
    return None


def _digest(secret: bytes, description: Mapping[str, Any], named: Named) -> str:
    imports = [description.get(field) for field in ("agent", "env", "env_spec", "import_path")]
    return hmac.new(secret, json.dumps([*imports, *named]).encode(), "sha256").hexdigest()


def _stored(out: Path) -> list[str]:
    """A file that is missing or damaged vouches for nothing."""
    with contextlib.suppress(UsageError, LookupError, TypeError):
        return [str(each) for each in file_io.read_json(out / FILE_NAME, _FORMAT)["hmacs"]]
    return []


def trusted(out: Path, description: Mapping[str, Any], code: Iterable[Named]) -> list[Named]:
    """Those of `code` that this user has marked, in a folder whose `run.json` is `description`."""
    secret, stored = _secret(), set(_stored(out))
    return [each for each in code if secret and _digest(secret, description, each) in stored]


def mark_trusted(out: Path, description: Mapping[str, Any], code: Iterable[Named]) -> bool:
    """Marks code as this user's, and says whether it could. Earlier marks stay, other users' included."""
    try:
        files.get_or_create_secret(SECRET_NAME, lambda: secrets.token_bytes(_SECRET_BYTES))
        if (secret := _secret()) is None:
            return False
        stored = set(_stored(out))
        if new := {_digest(secret, description, each) for each in code} - stored:
            file_io.write_json(out / FILE_NAME, {"format": _FORMAT, "hmacs": sorted(stored | new)})
    except OSError:
        return False
    return True
