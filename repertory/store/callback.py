"""The metrics callback of whoever started a run, and the actors' environments that it may change.

`import repertory` loads this module, so its functions import the rest of the package when they are called.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from repertory.core.errors import UsageError, suggest

if TYPE_CHECKING:
    from repertory.envs.jax_env import JaxEnv
    from repertory.job.job import Job

Callback = Callable[..., object] | str | None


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
