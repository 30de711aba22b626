"""What `tune` searches: the ranges and choices of `--search`, or the agent's own."""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from importlib import resources
from typing import Any, NamedTuple

import tomlkit
from optuna import distributions

from repertory.core.errors import UsageError
from repertory.launch.lookup import agent_names, factories
from repertory.launch.runs.sweeps import grid
from repertory.settings import fields

_NUMBER = r"\s*([-+]?[\d.]+(?:e[-+]?\d+)?)\s*"
_RANGE = re.compile(rf"{_NUMBER}:{_NUMBER}(?::\s*(.*?)\s*)?", re.IGNORECASE)


class Dimension(NamedTuple):
    """One setting. Optuna knows a choice by its text, and `choices` has the value for each text."""

    distribution: distributions.BaseDistribution
    choices: dict[str, Any]

    def value(self, drawn: Any) -> Any:
        """A number is rounded to four digits, so that a person can read and retype it."""
        if self.choices:
            return self.choices[drawn]
        if isinstance(self.distribution, distributions.FloatDistribution):
            return min(max(float(f"{drawn:.4g}"), self.distribution.low), self.distribution.high)
        return drawn


def agents_own(factory: factories.Factory, fixed: Collection[str]) -> dict[str, Any]:
    """The search space of the built-in agent whose settings a factory has, less those that are `fixed`."""
    owner = agent_names.preset_owner(factory)
    if owner is None:
        raise UsageError("An agent of your own has no search space. Give one with --search KEY=LOW:HIGH.")
    text = resources.files("repertory.agents").joinpath("search_spaces.toml").read_text()
    space = {f"agent.{name}": each for name, each in tomlkit.parse(text).unwrap()[owner[0]].items()}
    if not (left := {name: each for name, each in space.items() if name not in fixed}):
        raise UsageError(f"All of {', '.join(space)} have been given a value. Choose others with --search.")
    return left


def _range(name: str, parts: re.Match[str], convert: Callable[[Any], Any]) -> Dimension:
    low, high, is_log = convert(parts[1]), convert(parts[2]), (parts[3] or "").lower() == "log"
    if parts[3] is not None and not is_log:
        raise UsageError(f"The range of {name} may end in :log, and not in :{parts[3]}.")
    if not all(type(each) in (int, float) for each in (low, high)):
        raise UsageError(f"{name} is not one number, so it has no range. List its choices, as in {name}=A,B.")
    if not low < high:
        raise UsageError(f"The range of {name} should rise, and it goes from {low} to {high}.")
    if is_log and low <= 0:
        raise UsageError(f"A range with :log must be above 0, and that of {name} starts at {low}.")
    kind: Any = (
        distributions.IntDistribution if type(low) is type(high) is int else distributions.FloatDistribution
    )
    return Dimension(kind(low, high, log=is_log), {})


def _dimension(name: str, values: list[Any], convert: Callable[[Any], Any]) -> Dimension:
    if len(values) == 1 and isinstance(values[0], str) and (parts := _RANGE.fullmatch(values[0])):
        return _range(name, parts, convert)
    choices = {fields.spell(convert(each)): each for each in values}
    if len(choices) < len(values):
        raise UsageError(
            f"--search lists a value of {name} twice. A value with commas of its own goes in brackets."
        )
    return Dimension(distributions.CategoricalDistribution(list(choices)), choices)


def parse(search: Any, flags: Collection[str], convert: Callable[[str, Any], Any]) -> Mapping[str, Dimension]:
    """`convert` checks one setting's value, and returns it in its type."""
    axes = grid.axes(search, flags, "search")
    if budget := axes.keys() & {"steps", "epochs", "eval_every", "eval_episodes"}:
        raise UsageError(f"Cannot search {budget.pop()}: trials are compared at the same evaluations.")
    return {name: _dimension(name, values, functools.partial(convert, name)) for name, values in axes.items()}
