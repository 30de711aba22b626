"""From the text of `--wrapper` to a wrapper: `module:Class` or `file.py:callable`, then `=` and JSON."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from repertory.core.errors import UsageError
from repertory.envs.wrappers import Wrapper
from repertory.launch.lookup import origins
from repertory.runtime.user_code import find_function, import_code

_SPEC = re.compile(r"(?P<where>.+?):(?P<name>[^\W\d]\w*)\s*(?:=(?P<arguments>.*))?", re.DOTALL)


def _parse(spec: str) -> re.Match[str]:
    if not (parts := _SPEC.fullmatch(spec.strip())):
        module, _, name = spec.partition("=")[0].rpartition(".")
        hint = f" Did you mean {module}:{name}?" if module and name != "py" and ":" not in module else ""
        raise UsageError(
            f"A wrapper should be module:Class or file.py:callable, with any JSON arguments after an =, "
            f"not {spec!r}.{hint}"
        )
    return parts


def _spec_of(wrapper: Any) -> str:
    """The text for a class or a function, or for a `functools.partial` of one with keywords."""
    is_partial = isinstance(wrapper, functools.partial) and not wrapper.args
    name = origins.name_of(wrapper.func if is_partial else wrapper) if callable(wrapper) else None
    if name is None:
        raise UsageError(
            f"A run remembers its wrappers by name, and {wrapper!r} has none that can be imported. "
            "Define it in a module other than the running script, or apply it in the environment's factory."
        )
    try:
        return f"{name}={json.dumps(wrapper.keywords)}" if is_partial else name
    except TypeError as error:
        raise UsageError(f"The arguments of the wrapper {name} must be plain data. {error}.") from error


def as_stored(given: Sequence[Any]) -> tuple[str, ...]:
    """Texts that find the same wrappers from another process and another folder."""
    parsed = [_parse(each if isinstance(each, str) else _spec_of(each)) for each in given]
    return tuple(
        f"{origins.name_of(each['where'] + ':' + each['name'])}{each.string[each.end('name') :]}"
        for each in parsed
    )


def module_of(spec: str) -> str:
    return _parse(spec)["where"]


def short_name(spec: str) -> str:
    """The text without any folders, which is the same on every host."""
    parts = _parse(spec)
    return parts["where"].rpartition("/")[2] + parts.string[parts.end("where") :]


def find(spec: str) -> Wrapper:
    """A JSON object gives keyword arguments, a list gives positional ones, and any other value gives one."""
    where, name, text = _parse(spec).groups()
    try:
        arguments = json.loads("[]" if text is None else text)
    except ValueError as error:
        raise UsageError(
            f"The arguments of the wrapper {name} should be JSON, not {text!r}: {error}. "
            f"""In a shell, put the whole in single quotes, as in '{where}:{name}={{"key": "text"}}'."""
        ) from error
    wrap = find_function(import_code(where), where, name)
    if isinstance(arguments, dict):
        return Wrapper(name, wrap, kwargs=arguments)
    return Wrapper(name, wrap, arguments if isinstance(arguments, list) else [arguments])
