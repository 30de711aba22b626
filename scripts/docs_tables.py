"""Rewrites the parts of the manual that come from the code: `python scripts/docs_tables.py`.

Such a part lies between `<!-- generated: NAME -->` and `<!-- end generated -->`. A test fails when one is
out of date.
"""

import importlib
import pkgutil
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

import repertory.core
from repertory.core import Task
from repertory.core.errors import SpaceError, UsageError
from repertory.core.spaces import GOAL_KEYS
from repertory.envs import goals
from repertory.job import agent_lookup
from repertory.settings import flags
from repertory.settings.run_settings import RunSettings

ROOT = Path(__file__).parents[1]
GENERATED = re.compile(r"(?s)(<!-- generated: (\w+) -->\n).*?(<!-- end generated -->)")
ACTION_SPACES = {
    "Discrete": spaces.Discrete(3),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(2),
    "bounded Box": spaces.Box(-1, 1, (2,)),
    "unbounded Box": spaces.Box(-np.inf, np.inf, (2,)),
}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _settings_table(described: Iterable[flags.Flag]) -> str:
    rows = [
        (f"`{each.flag}`", each.value_name.replace("|", " \\| "), each.default, each.help)
        for each in described
    ]
    return _table(["flag", "value", "default", "meaning"], rows)


def _module(name: str) -> Any:
    return importlib.import_module(agent_lookup.module_of(name))


def _builds(name: str, actions: Any, has_dataset: bool, refusal: type[Exception]) -> bool:
    parts = dict.fromkeys(GOAL_KEYS, spaces.Box(-1, 1, (3,)))
    observations = spaces.Dict(parts | {"observation": spaces.Box(0, 255, (8, 8, 3), "uint8")})
    task = Task(
        observation_space=observations,
        action_space=actions,
        has_dataset=has_dataset,
        goal_functions=goals.FUNCTIONS,
    )
    factory = agent_lookup.find_agent(name)
    try:
        factory(task, agent_lookup.default_config(factory))
    except refusal:
        return False
    return True


def run_settings() -> str:
    described = flags.describe(RunSettings())
    return "\n\n".join(
        f"### {group}\n\n{_settings_table(each for each in described if each.group == group)}"
        for group in dict.fromkeys(each.group for each in described)
    )


def agent_settings() -> str:
    titles = {name: name for name in agent_lookup.AGENTS} | {
        name: f"+{name}" for name in agent_lookup.ADD_ONS
    }
    return "\n\n".join(
        f"## {title}\n\n{_settings_table(flags.describe(_module(name).Config(), 'agent.'))}"
        for name, title in titles.items()
    )


def agent_spaces() -> str:
    """Builds every agent for each kind of action space, and records which it accepts."""
    rows = []
    for name in agent_lookup.AGENTS:
        served = {kind: _builds(name, space, False, SpaceError) for kind, space in ACTION_SPACES.items()}
        space = next(ACTION_SPACES[kind] for kind in served if served[kind])
        add_ons = [
            f"`+{each}`"
            for each in agent_lookup.ADD_ONS
            if any(_builds(f"{name}+{each}", space, dataset, UsageError) for dataset in (False, True))
        ]
        marks = [
            "yes" if yes else "" for yes in [*served.values(), hasattr(_module(name).Config(), "memory")]
        ]
        rows.append([f"`{name}`", *marks, ", ".join(add_ons)])
    return _table(["agent", *ACTION_SPACES, "memory", "add-ons"], rows)


def _public_modules() -> list[Any]:
    names = [each.name for each in pkgutil.iter_modules(repertory.core.__path__) if not each.ispkg]
    modules = [importlib.import_module(f"repertory.core.{name}") for name in names]
    return [module for module in modules if getattr(module, "__all__", None)]


def _names(module: Any) -> str:
    return ", ".join(f"`{name}`" for name in sorted(module.__all__))


def _reference(modules: Iterable[Any]) -> str:
    """The list of names is for readers of the Markdown. On the site, mkdocstrings expands the `:::` line."""
    sections = []
    for module in modules:
        path = f"{module.__name__.replace('.', '/')}.py"
        source = f"Source: [{path}](../../{path}). Public names: {_names(module)}."
        sections.append(f"## {module.__name__}\n\n{source}\n\n::: {module.__name__}")
    return "\n\n".join(sections)


def kit_reference() -> str:
    return f"`repertory.core` exports {_names(repertory.core)}.\n\n{_reference(_public_modules())}"


def agents_reference() -> str:
    return _reference(map(_module, [*agent_lookup.AGENTS, *agent_lookup.ADD_ONS]))


PARTS = {
    part.__name__: part
    for part in (run_settings, agent_settings, agent_spaces, kit_reference, agents_reference)
}


def refreshed(text: str) -> str:
    """A page's text, with its generated parts written afresh."""
    return GENERATED.sub(lambda found: f"{found[1]}\n{PARTS[found[2]]()}\n\n{found[3]}", text)


if __name__ == "__main__":
    for page in sorted(ROOT.glob("docs/**/*.md")):
        if (text := refreshed(page.read_text())) != page.read_text():
            page.write_text(text)
            print(f"Rewrote {page.relative_to(ROOT)}")
