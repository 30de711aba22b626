"""The file by which a user's Repertory recognises the code in a run folder as that user's own.

It holds HMACs under a secret that never leaves the user's configuration folder. One covers the fields of
`run.json` that say what to import. Each other one covers those fields and one more thing that the folder
names, such as a wrapper. So the mark survives a move, a copy and an edit of an ordinary setting, and is
worthless in a folder that names other code.
"""

import contextlib
import hmac
import json
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from repertory.core.errors import UsageError
from repertory.launch.base import user_secrets
from repertory.runtime import file_io
from repertory.store.named_code import Named

FILE_NAME = "trusted-code.json"
SECRET_NAME = "run-folder-secret"
# Stands for the fields of `run.json` alone.
DESCRIPTION = Named("run.json", None)
_FORMAT = 1
_SECRET_BYTES = 32


def _secret() -> bytes | None:
    """None if there is no secret yet. One that has been cut short could be guessed, so it does not count."""
    with contextlib.suppress(OSError):
        if len(secret := user_secrets.path_of(SECRET_NAME).read_bytes()) >= _SECRET_BYTES:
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


def covered(out: Path, description: Mapping[str, Any], code: Iterable[Named]) -> list[Named]:
    """Those of `code` that this user has marked, in a folder whose `run.json` is `description`."""
    secret, stored = _secret(), set(_stored(out))
    return [each for each in code if secret and _digest(secret, description, each) in stored]


def add(out: Path, description: Mapping[str, Any], code: Iterable[Named]) -> bool:
    """Marks code as this user's, and says whether it could. Earlier marks stay, other users' included."""
    try:
        user_secrets.get_or_create(SECRET_NAME, lambda: secrets.token_bytes(_SECRET_BYTES))
        if (secret := _secret()) is None:
            return False
        stored = set(_stored(out))
        if new := {_digest(secret, description, each) for each in code} - stored:
            file_io.write_json(out / FILE_NAME, {"format": _FORMAT, "hmacs": sorted(stored | new)})
    except OSError:
        return False
    return True
