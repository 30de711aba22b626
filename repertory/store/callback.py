"""The metrics callback of whoever started a run, and the actors' environments that it may change.

`import repertory` loads this module, so its functions import the rest of the package when they are called.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from repertory.core.errors import UsageError, suggest
from repertory.store.result import RunFailed

if TYPE_CHECKING:
    from repertory.envs.jax_env import JaxEnv
    from repertory.job.job import Job

Callback = Callable[..., object] | str | None


class ActorEnvs:
    """Every environment of every actor. A callback receives this as its argument `envs`.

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
        from repertory.store import curriculum_file, named_code, run_description, trust

        out = self._job.out
        changed = curriculum_file.read(out).with_change(name, **fields)
        if code := named_code.in_changes(changed.decoded()[-1:]):
            trust.mark(out, run_description.read(out), code)
        changed.write(out)


def _find(callback: Any) -> Callable[..., object] | None:
    if callback is None or callable(callback):
        return callback
    if not (isinstance(callback, str) and ":" in callback):
        raise UsageError(f"callback should be a function, or file.py:function, not {callback!r}.")
    from repertory.runtime.user_code import find_function, import_code

    where, _, name = callback.rpartition(":")
    return find_function(import_code(where), where, name)


def _with_envs(callback: Callable[..., object]) -> Callable[[Any, ActorEnvs], object] | None:
    """The callback as a function of a row and the environments, or None if it takes only a row.

    Any other argument with a default is the callback's own, as in `lambda row, trial=trial: ...`.
    """
    try:
        signature = inspect.signature(callback)
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return None
    bound = getattr(callback, "keywords", {})  # Those of a `functools.partial`.
    names = [
        name
        for name, each in list(signature.parameters.items())[1:]
        if (name == "envs" or ActorEnvs.__name__ in str(each.annotation)) and name not in bound
    ]

    def accepts(*arguments: str, **keywords: str) -> bool:
        with contextlib.suppress(TypeError):
            return signature.bind(*arguments, **keywords) is not None
        return False

    if names and accepts("row", **{names[0]: "envs"}):
        return lambda row, envs: callback(row, **{names[0]: envs})
    if accepts("row", "envs") and (names or not accepts("row")):
        return callback
    if not accepts("row"):
        raise UsageError(f"The callback should take (row) or (row, envs), and it takes {signature}.")
    return None


class Refused(RunFailed, ValueError):
    """Repertory has refused something that a callback asked for. Unlike a UsageError, it ends a live run."""


class Caller:
    """The code that called `train` or `resume`.

    Attributes:
        started: the time of that call, by `time.monotonic`.
        curriculum: its callback, if that takes the actors' environments.
        wants_to_stop: whether its callback has returned True, or has raised.
        error: the exception that its callback raised, if any.
    """

    def __init__(self, started: float, callback: Callback) -> None:
        self.started, self._callback, self.wants_to_stop = started, _find(callback), False
        self._with_envs = _with_envs(self._callback) if self._callback is not None else None
        self.curriculum = self._callback if self._with_envs else None
        self.error: BaseException | None = None

    def follow(self, job: "Job") -> "Caller":
        """Says which run the rows will come from."""
        self._envs = ActorEnvs(job)
        return self

    def hear(self, row: Mapping[str, Any]) -> None:
        """Passes a row of metrics to the callback."""
        if self._callback is None or self.error is not None:
            return
        try:
            answer = self._with_envs(dict(row), self._envs) if self._with_envs else self._callback(dict(row))
        except UsageError as error:
            answer, self.error = True, Refused(f"The callback failed, so the run has stopped. {error}")
            self.error.__cause__ = error
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            answer, self.error = True, error
        # Only a bool stops the run, since a callback such as `file.write` returns a count.
        self.wants_to_stop |= answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))
