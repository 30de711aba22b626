"""`env-changes.json`: the changes that a callback has made to the actors' environments.

The learner reads the file and publishes its text with the parameters, so that the changes reach every actor,
on any host and at whatever time it starts. Each checkpoint has that text too, so that a return to a
checkpoint is a return to that point of the curriculum.
"""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic

from repertory.core.errors import UsageError
from repertory.envs import curriculum
from repertory.envs.curriculum import Change
from repertory.runtime import file_io
from repertory.store import checkpoint

if TYPE_CHECKING:
    from repertory.job.job import Job

_MOST_BYTES = 1_000_000


class Curriculum(file_io.StoredModel):
    """`changes` are in order, in the plain form that `curriculum.encode` gives them."""

    FILE = "env-changes.json"

    changes: list[dict[str, Any]]

    @pydantic.field_validator("changes")
    @classmethod
    def _in_standard_form(cls, changes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return json.loads(curriculum.encode(curriculum.decode(json.dumps(changes))))

    @property
    def text(self) -> str:
        """What the actors are sent. It is empty if there are no changes."""
        return json.dumps(self.changes) if self.changes else ""

    def decoded(self) -> list[Change]:
        return curriculum.decode(self.text)

    def with_change(self, name: str, **fields: Any) -> "Curriculum":
        """A new value replaces an attribute's earlier one, unless a method has been called in between."""
        earlier = self.decoded()
        new = Change(earlier[-1].number + 1 if earlier else 0, name, **fields)
        if new.args is None:
            last_call = max((each.number for each in earlier if each.args is not None), default=-1)
            earlier = [each for each in earlier if each.name != name or each.number <= last_call]
        try:
            text = curriculum.encode([*earlier, new])
        except TypeError as error:
            raise UsageError(f"Cannot send the change to {name!r} to the actors: {error}.") from error
        if len(text) > _MOST_BYTES:
            raise UsageError(
                f"The run's changes to its environments have passed {_MOST_BYTES:,} bytes, and every new "
                "actor must repeat them. Call a method only when something changes, or use set_attr."
            )
        return self.model_copy(update={"changes": json.loads(text)})

    def as_of(self, text: str) -> "Curriculum":
        """The changes as they were when their `text` was this, less any that the user has since removed."""
        then = Curriculum.from_json({"format": 1, "changes": json.loads(text or "[]")}, "A checkpoint")
        last = max((each["number"] for each in then.changes), default=-1)
        set_later = {each["name"] for each in self.changes if each["number"] > last and each["args"] is None}
        kept = {
            each["number"]: each
            for each in then.changes
            if each["args"] is None and each["name"] in set_later
        }
        kept |= {each["number"]: each for each in self.changes if each["number"] <= last}
        return self.model_copy(update={"changes": [kept[number] for number in sorted(kept)]})

    def write(self, folder: Path) -> None:
        """On one line, since a value may be a large array. A value may be infinite too."""
        file_io.write(folder / self.FILE, f"{json.dumps(self.to_json())}\n".encode())


def exists(out: Path) -> bool:
    return (out / Curriculum.FILE).exists()


def read(out: Path) -> Curriculum:
    """A run's changes so far."""
    return Curriculum.read(out) if exists(out) else Curriculum(changes=[])


def rewind(out: Path, text: str) -> bool:
    """Undoes the changes since a checkpoint whose `env_changes` are `text`. Says whether there were any."""
    now = read(out)
    if (then := now.as_of(text)).text != now.text:
        then.write(out)
    return then.text != now.text


def all_changes(out: Path) -> list[Change]:
    """A run's changes, and those that a return to any of its checkpoints would bring back."""
    found = (now := read(out)).decoded()
    for folder in checkpoint.folders(out / "checkpoints") if found else ():
        with contextlib.suppress(ValueError):  # No run returns to a checkpoint that cannot be read.
            found += now.as_of(checkpoint.Manifest.read(folder).env_changes or "").decoded()
    return found


class Reader:
    """Gives the `text` of a run's changes, and is cheap enough to call in the learner's loop."""

    def __init__(self, job: "Job") -> None:
        self._job, self._file, self._text = job, job.out / Curriculum.FILE, ""
        self._version: Any = None

    def __call__(self) -> str:
        if self._job.has_curriculum and self._file.exists():
            status = self._file.stat()
            if (version := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._version:
                self._version, self._text = version, read(self._job.out).text
        return self._text
