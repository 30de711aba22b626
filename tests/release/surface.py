"""Describes, as plain data, everything in the importable `repertory` that a user's program can depend on."""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from pathlib import Path

import repertory
from repertory.launch import cli

KIT = (
    "actor_critic adversarial agent chunk config deterministic encoders errors gradient_check maths memory "
    "nets networks normalise optimisers q_learning returns sources task trainer"
)


def parameters(function):
    """Each parameter's name and kind, and its default as text if it has one."""

    def default(value):
        is_plain = value is None or isinstance(value, bool | int | float | str | tuple)
        return repr(value) if is_plain else "an object"

    return [
        [each.name, each.kind.name, None if each.default is each.empty else default(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def describe(thing):
    """A function's parameters, or a class's parameters and members. Other values only have to exist."""
    if not getattr(thing, "__module__", "").startswith("repertory"):
        return {}
    if inspect.isfunction(thing):
        return {"parameters": parameters(thing)}
    if not inspect.isclass(thing) or issubclass(thing, BaseException):
        return {}
    names = [name for name in dir(thing) if not name.startswith("_") or name == "__call__"]
    members = {name: describe(getattr(thing, name)) for name in names}
    return {"parameters": parameters(thing), "members": members}


def _defined_in(file):
    for node in ast.parse(Path(file).read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))


def agent_files():
    return sorted(Path(repertory.__file__).with_name("agents").glob("[a-z]*.py"))


def names():
    """By module, its `__all__` and every name without an underscore that it defines."""
    modules = ["repertory", "repertory.core", *(f"repertory.core.{name}" for name in KIT.split())]
    found = {}
    for path in [*modules, *(f"repertory.agents.{file.stem}" for file in agent_files())]:
        module = importlib.import_module(path)
        public = {*getattr(module, "__all__", ()), *_defined_in(module.__file__)}
        found[path] = {name: describe(getattr(module, name)) for name in sorted(public) if name[0] != "_"}
    return found


def settings(module_name):
    """The defaults of an agent's or an add-on's settings."""
    config = importlib.import_module(f"repertory.agents.{module_name}").Config()
    return json.loads(json.dumps(dataclasses.asdict(config)))


def help_text(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        cli.main([*words, "--help"])
    return output.getvalue()


def flags(*words):
    """The flags that `repertory WORDS --help` lists."""
    return sorted(re.findall(r"(?m)^  (?:-\w, )?(--[\w.-]+)", help_text(*words)))
