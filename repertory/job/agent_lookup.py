"""Joins an agent's factory and an add-on, as in `dqn+rnd`, into one factory with one set of settings."""

import contextlib
import dataclasses
import functools
import inspect
from typing import Any

from repertory.core.errors import UsageError
from repertory.launch.lookup.factories import Factory, NoSettings, build_agent, default_config
from repertory.settings.fields import hints


class WithAddOn:
    """A factory like any other. Its `config` has the fields of both parts, and a field in both is shared."""

    def __init__(self, inner: Factory, add_on: Factory, name: str) -> None:
        self.inner, self.add_on, self._name = inner, add_on, name
        self._inner_config, self._own_config = default_config(inner), default_config(add_on)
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

        def build_inner(inner_task: Any) -> Any:
            return build_agent(self.inner, inner_task, config=own_part(self._inner_config))

        def extend(inner: Any) -> Any:
            whose = f"The add-on {self._name}"
            return build_agent(self.add_on, inner, task, config=own_part(self._own_config), whose=whose)

        # If the add-on reads the run's dataset, as +gail does, an agent that could learn offline from it
        # must gather its own experience instead. So that agent is first built as if there were no dataset.
        if task.has_dataset:
            online = None
            with contextlib.suppress(Exception):  # It may need a dataset. Any other error comes again below.
                online = build_inner(dataclasses.replace(task, has_dataset=False))
            if online is not None and datasets(agent := extend(online)).keys() - datasets(online).keys():
                return agent
        return extend(build_inner(task))
