"""What Repertory expects of a factory: where its settings are declared, and what it returns."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from repertory.core.errors import UsageError

if TYPE_CHECKING:
    from repertory.core.agent import Agent

Factory = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class NoSettings:
    """The config of a factory that takes none."""


def default_config(factory: Factory) -> Any:
    """A factory's settings, which are the dataclass that is the default of its `config` argument."""
    parameter = inspect.signature(factory).parameters.get("config")
    if parameter is None:
        return NoSettings()
    if not dataclasses.is_dataclass(parameter.default) or isinstance(parameter.default, type):
        raise UsageError("A factory's `config` argument needs a dataclass as its default: `config=Config()`.")
    return parameter.default


def build_agent(
    factory: Factory, *arguments: Any, config: Any, whose: str = "The agent's factory"
) -> "Agent":
    """Calls an agent's factory with a Task, or an add-on with an Agent and a Task."""
    from repertory.core.agent import Agent

    agent = factory(*arguments) if isinstance(config, NoSettings) else factory(*arguments, config=config)
    if not isinstance(agent, Agent):
        raise UsageError(f"{whose} returned {type(agent).__name__}, not an Agent.")
    return agent
