"""From the name that a user types to an agent's factory, with its add-ons and their joint settings.

A new agent is a file in `repertory/agents`, and a line here.
"""

import dataclasses
import functools
import importlib
import inspect
import os
from typing import TYPE_CHECKING, Any

from repertory.core.errors import UsageError, suggest
from repertory.runtime.user_code import Factory, find_function, import_code
from repertory.settings.fields import hints

if TYPE_CHECKING:
    from repertory.core.agent import Agent


AGENTS = {
    "a2c": "advantage actor-critic; any actions",
    "awr": "advantage-weighted regression, online or offline; any actions",
    "bc": "behaviour cloning from a dataset; any actions",
    "bootstrapped-dqn": "a DQN ensemble that explores deeply; Discrete actions",
    "btr": "Beyond the Rainbow: noisy implicit quantiles with a Munchausen target; Discrete actions",
    "dagger": "distillation of a --teacher's policy, by DAgger; any actions",
    "ddpg": "deep deterministic policy gradient; bounded Box actions",
    "dqn": "deep Q-learning; Discrete actions",
    "flash-sac": "soft actor-critic with batch norm and categorical critics; bounded Box actions",
    "impala": "asynchronous actor-critic with V-trace; any actions",
    "iql": "implicit Q-learning from a dataset with rewards; any actions",
    "mappo": "multi-agent PPO, whose critic sees the whole game; any actions",
    "mpo": "maximum a posteriori policy optimisation; bounded Box actions",
    "ppo": "proximal policy optimisation; any actions",
    "pqn": "Q-learning on many environments at once, with no replay; Discrete actions",
    "r2d2": "recurrent DQN; Discrete actions",
    "reinforce": "Monte Carlo policy gradient; any actions",
    "sac": "soft actor-critic; bounded Box actions",
    "td3": "twin delayed DDPG; bounded Box actions",
    "td3-bc": "TD3 with behaviour cloning, from a dataset with rewards; bounded Box actions",
}
ADD_ONS = {
    "airl": "adversarial inverse RL from a dataset of demonstrations",
    "drq": "random shifts of replayed images, for sample-efficient learning from pixels",
    "gail": "adversarial imitation of a dataset of demonstrations",
    "her": "hindsight experience replay, for environments with goals",
    "rlpd": "half of each batch from a dataset of prior experience",
    "rnd": "an exploration bonus by random network distillation",
}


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


class WithAddOn:
    """A factory like any other. Its `config` has the fields of both parts, and a field in both is shared."""

    def __init__(self, inner: Factory, add_on: Factory, name: str) -> None:
        self.inner, self.add_on, self._name = inner, add_on, name
        self._inner_config, self._own_config = default_config(inner), default_config(add_on)
        wanted, names = dict(getattr(self._own_config, "agent_defaults", ())), hints(self._inner_config)
        self._inner_config = dataclasses.replace(
            self._inner_config, **{name: value for name, value in wanted.items() if name in names}
        )
        keywords = {} if isinstance(self._own_config, NoSettings) else {"config": None}
        try:
            inspect.signature(add_on).bind("agent", "task", **keywords)
        except TypeError as error:
            raise UsageError(
                f"{name} is not an add-on, which takes (agent, task) or (agent, task, config=Config())."
            ) from error

    @property
    def __signature__(self) -> inspect.Signature:
        """Declares the joint settings where `default_config` looks for any factory's."""
        # The fields are copied and not inherited, since a user's dataclass need not be frozen as ours is.
        fields: dict[str, Any] = {}
        for defaults in (self._inner_config, self._own_config):  # The agent's default wins.
            for name, hint in hints(defaults).items():
                field = dataclasses.field(default_factory=functools.partial(getattr, defaults, name))
                fields.setdefault(name, (name, hint, field))
        joint = dataclasses.make_dataclass("Config", fields.values(), frozen=True)()
        return inspect.signature(lambda task, config=joint: None)

    def __call__(self, task: Any, config: Any) -> Any:
        from repertory.core.agent import datasets

        def own_part(defaults: Any) -> Any:
            return dataclasses.replace(defaults, **{name: getattr(config, name) for name in hints(defaults)})

        # If the add-on reads the run's dataset, as +gail does, an agent that could learn offline from it
        # must gather its own experience instead. So that agent is built as if there were no dataset.
        in_config, has_dataset = getattr(self._own_config, "reads_dataset", None), task.has_dataset
        reads_dataset = getattr(self.add_on, "reads_dataset", in_config)
        task.has_dataset = has_dataset and not reads_dataset
        inner = build_agent(self.inner, task, config=own_part(self._inner_config))
        task.has_dataset, requests, whose = has_dataset, set(task.requests), f"The add-on {self._name}"
        agent = build_agent(self.add_on, inner, task, config=own_part(self._own_config), whose=whose)
        if task.requests != requests:
            raise UsageError(f"{whose} asks for other spaces than the agent was built for. Ask in the agent.")
        if reads_dataset is None and datasets(inner) and datasets(agent).keys() - datasets(inner).keys():
            raise UsageError(
                f"{whose} and the agent both read the dataset. Give the add-on the attribute "
                "`reads_dataset = True` if the agent is to gather its own experience, and otherwise False."
            )
        return agent


def module_of(name: str) -> str:
    """The module of a built-in agent or add-on."""
    return f"repertory.agents.{name.replace('-', '_')}"


def is_built_in(name: Any) -> bool:
    """Whether a name, with any add-ons, leads only to Repertory's own code."""
    agent, *add_ons = str(name).split("+")
    return agent in AGENTS and set(add_ons) <= set(ADD_ONS)


def split_name(name: str) -> list[str]:
    """`sac+file.py:factory` as the agent and its add-ons. A plus inside a file's path stays there."""
    pieces, parts = name.split("+"), []
    while pieces:
        count = next((i + 1 for i, piece in enumerate(pieces) if ".py:" in piece), 1)
        path = os.path.expanduser("+".join(pieces[:count]).rpartition(":")[0])
        is_a_name = pieces[0] in AGENTS or pieces[0] in ADD_ONS or ":" in pieces[0]
        if is_a_name and not os.path.isfile(path):
            count = 1
        parts.append("+".join(pieces[:count]))
        del pieces[:count]
    return parts


def _find(name: str, kind: str, built_in: dict[str, str], function: str) -> Factory:
    """One agent or add-on. `function` is what a built-in one's module calls its factory."""
    if name in built_in:
        return getattr(importlib.import_module(module_of(name)), function)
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
    first, *add_ons = split_name(agent)
    factory = _find(first, "agent", AGENTS, "make_agent")
    for name in add_ons:
        factory = WithAddOn(factory, _find(name, "add-on", ADD_ONS, "add_on"), name)
    return factory


def preset_owner(factory: Factory) -> tuple[str, set[str]] | None:
    """The built-in agent whose presets apply to a factory, because its settings are or extend that agent's.

    With it come the settings that the factory has chosen for itself, which no preset changes.
    """
    if isinstance(factory, WithAddOn):
        return preset_owner(factory.inner)
    config, redeclared = default_config(factory), set[str]()
    owners = {module_of(name): name for name in AGENTS}
    for kind in type(config).__mro__:
        if kind.__module__ in owners:
            changed = {name for name, value in vars(kind()).items() if getattr(config, name) != value}
            return owners[kind.__module__], changed | redeclared
        redeclared |= set(inspect.get_annotations(kind))
    return None
