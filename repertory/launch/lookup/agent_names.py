"""From the name that a user types to an agent's factory."""

import importlib
import inspect

from repertory.core.errors import UsageError, suggest
from repertory.job.agent_lookup import WithAddOn
from repertory.launch.lookup import catalogue
from repertory.launch.lookup.factories import Factory, default_config
from repertory.runtime.user_code import find_function, import_code


def _find(name: str, kind: str, built_in: dict[str, str], function: str) -> Factory:
    """One agent or add-on. `function` is what a built-in one's module calls its factory."""
    if name in built_in:
        return getattr(importlib.import_module(catalogue.module_of(name)), function)
    where, _, attribute = name.rpartition(":")
    if not where:
        hint = (
            f"Name its factory too: {name}:{function}." if name.endswith(".py") else suggest(name, built_in)
        )
        raise UsageError(f"Unknown {kind} {name!r}. {hint}")
    return find_function(import_code(where), where, attribute)


def find_agent(agent: str | Factory) -> Factory:
    """Takes a built-in name, `file.py:factory` or `module:factory`, with any add-ons after a plus."""
    if callable(agent):
        return agent
    if not isinstance(agent, str):
        raise UsageError(f"The agent should be a name or a factory, not {type(agent).__name__}.")
    first, *add_ons = catalogue.split_name(agent)
    factory = _find(first, "agent", catalogue.AGENTS, "make_agent")
    for name in add_ons:
        factory = WithAddOn(factory, _find(name, "add-on", catalogue.ADD_ONS, "add_on"), name)
    return factory


def preset_owner(factory: Factory) -> tuple[str, set[str]] | None:
    """The built-in agent whose presets apply to a factory, because its settings are or extend that agent's.

    With it come the settings that the factory has chosen for itself, which no preset changes.
    """
    if isinstance(factory, WithAddOn):
        return preset_owner(factory.inner)
    config, redeclared = default_config(factory), set[str]()
    owners = {catalogue.module_of(name): name for name in catalogue.AGENTS}
    for kind in type(config).__mro__:
        if kind.__module__ in owners:
            changed = {name for name, value in vars(kind()).items() if getattr(config, name) != value}
            return owners[kind.__module__], changed | redeclared
        redeclared |= set(inspect.get_annotations(kind))
    return None
