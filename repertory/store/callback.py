"""The metrics callback of whoever started a run, and the curriculum that it may set and the run keeps.

The file is in the run folder. The learner reads it and publishes its text with the parameters, so that the
changes reach every actor, on any host and at whatever time it starts.
"""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repertory.core.errors import UsageError, one_line, suggest

if TYPE_CHECKING:
    from repertory.envs.curriculum import Change
    from repertory.envs.jax_env import JaxEnv
    from repertory.job.job import Job
    from repertory.store.named_code import Named

FILE_NAME = "env-changes.json"
_FORMAT = 1
_MOST_BYTES = 1_000_000


def read_curriculum(out: Path) -> str:
    """A run's changes so far, as `changes.encode` gives them. It is empty if there are none."""
    from repertory.envs import curriculum
    from repertory.runtime import file_io

    if not (out / FILE_NAME).exists():
        return ""
    stored = file_io.read_json(out / FILE_NAME, _FORMAT)
    try:
        return curriculum.encode(curriculum.decode(json.dumps(stored["changes"])))
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{out / FILE_NAME} is damaged. {one_line(error)}") from error


def named_in_curriculum(text: str) -> list["Named"]:
    """What in some changes may run code: each method that is called, and text that could name code."""
    from repertory.envs import curriculum
    from repertory.store import named_code

    found = []
    for each in curriculum.decode(text):
        if each.args is not None:
            found.append(named_code.Named(f"{FILE_NAME} calls", each.name))
        found += named_code.in_arguments(
            f"{FILE_NAME} gives {each.name}", [each.value, each.args, each.kwargs]
        )
    return found


class Reader:
    """Gives the text of `read`, and is cheap enough to call in the learner's loop."""

    def __init__(self, job: "Job") -> None:
        self._job, self._file, self._text = job, job.out / FILE_NAME, ""
        self._version: Any = None

    def __call__(self) -> str:
        if self._job.has_curriculum and self._file.exists():
            status = self._file.stat()
            if (version := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._version:
                self._version, self._text = version, read_curriculum(self._job.out)
        return self._text


class ActorEnvs:
    """Every environment of every actor. A callback that takes a second argument receives this as it.

    An actor makes a change before its next rollout. The run keeps all changes, and an actor that starts later
    makes them first, in order. The evaluator's environments do not change. Values must be plain data, or
    NumPy's numbers and arrays.
    """

    def __init__(self, job: "Job") -> None:
        self._job = job

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of the outermost wrapper that has it, or one of a JAX environment's params."""
        self._check(name, is_call=False)
        if self._job.env.has_params and name in self._jax_env.params:
            self._jax_env.as_param(name, value)
        self._add(name, value=value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method of the outermost wrapper that has it. Its results are dropped."""
        self._check(name, is_call=True)
        self._add(name, args=list(args), kwargs=kwargs)

    @functools.cached_property
    def _jax_env(self) -> "JaxEnv":
        assert self._job.env.make_env is not None
        return self._job.env.make_env.jax_env(self._job.run.seed)

    def _check(self, name: str, is_call: bool) -> None:
        env, run = self._job.env, self._job.run
        if not (run.actors or run.port):
            raise UsageError("The callback changes the actors' environments, and an offline run has none.")
        if run.launcher == "compiled" or (env.has_params and not run.wrapper):
            if is_call:
                raise UsageError(
                    f"Cannot call {name!r}: a JAX environment, as under the compiled launcher, has no "
                    "methods that change it. Use set_attr on its params."
                )
            if name not in (known := self._jax_env.params):
                raise UsageError(
                    f"The environment has no param {name!r} that can change. {suggest(name, known)}"
                )
        elif name.startswith("_") or (env.attributes is not None and name not in env.attributes):
            kind = "method" if is_call else "attribute"
            hint = suggest(name, env.attributes) if env.attributes else ""
            raise UsageError(f"The environment has no public {kind} {name!r}. {hint}".strip())

    def _add(self, name: str, **fields: Any) -> None:
        from repertory.envs import curriculum
        from repertory.runtime import file_io
        from repertory.store import named_code

        earlier = curriculum.decode(read_curriculum(self._job.out))
        new = curriculum.Change(earlier[-1].number + 1 if earlier else 0, name, **fields)
        try:
            text = curriculum.encode([*_still_needed(earlier, new), new])
        except TypeError as error:
            raise UsageError(f"Cannot send the change to {name!r} to the actors: {error}.") from error
        if len(text) > _MOST_BYTES:
            raise UsageError(
                f"The run's changes to its environments have passed {_MOST_BYTES:,} bytes, and every new "
                "actor must repeat them. Call a method only when something changes, or use set_attr."
            )
        if code := named_in_curriculum(curriculum.encode([new])):
            named_code.mark_trusted(
                self._job.out, json.loads((self._job.out / "run.json").read_bytes()), code
            )
        file_io.write(self._job.out / FILE_NAME, f'{{"format": {_FORMAT}, "changes": {text}}}\n'.encode())


def _still_needed(earlier: list["Change"], new: "Change") -> list["Change"]:
    """A new value replaces an attribute's earlier one, unless a method has been called in between."""
    last_call = max((each.number for each in earlier if each.args is not None), default=-1)
    return [
        each for each in earlier if new.args is not None or each.name != new.name or each.number <= last_call
    ]


if TYPE_CHECKING:
    from repertory.job.job import Job

Callback = Callable[..., object] | str | None


def _find(callback: Any) -> Callable[..., object] | None:
    if callback is None or callable(callback):
        return callback
    if not (isinstance(callback, str) and ":" in callback):
        raise UsageError(f"callback should be a function, or file.py:function, not {callback!r}.")
    from repertory.runtime.user_code import find_function, import_code

    where, _, name = callback.rpartition(":")
    return find_function(import_code(where), where, name)


def _needs_two_arguments(callback: Callable[..., object]) -> bool:
    """A second argument with a default is the callback's own, as in `lambda row, trial=trial: ...`."""
    try:
        inspect.signature(callback).bind("row")
    except (TypeError, ValueError) as error:  # A ValueError means a built-in function with no signature.
        return isinstance(error, TypeError)
    return False


class Caller:
    """The code that called `train` or `resume`.

    Attributes:
        started: the time of that call, by `time.monotonic`.
        has_curriculum: whether its callback takes the actors' environments as a second argument.
        wants_to_stop: whether its callback has returned True, or has raised.
        error: the exception that its callback raised, if any.
    """

    def __init__(self, started: float, callback: Callback) -> None:
        self.started, self._callback, self.wants_to_stop = started, _find(callback), False
        self.has_curriculum = self._callback is not None and _needs_two_arguments(self._callback)
        self.error: BaseException | None = None
        self._more_arguments: list[ActorEnvs] = []

    def follow(self, job: "Job") -> "Caller":
        """Says which run the rows will come from."""
        self._more_arguments = [ActorEnvs(job)] * self.has_curriculum
        return self

    def hear(self, row: Mapping[str, Any]) -> None:
        """Passes a row of metrics to the callback."""
        if self._callback is None or self.error is not None:
            return
        try:
            answer = self._callback(dict(row), *self._more_arguments)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            answer, self.error = True, error
        # Only a bool stops the run, since a callback such as `file.write` returns a count.
        self.wants_to_stop |= answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))
