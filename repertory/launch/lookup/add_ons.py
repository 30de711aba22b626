"""`dqn+rnd`: one factory, with one flat set of settings, from an agent's and its add-on's."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

from repertory.launch.settings.fields import hints

NAMES = ("airl", "gail", "rnd")
_IMITATING = ("airl", "gail")


@dataclasses.dataclass(frozen=True)
class Extended:
    """A factory with an add-on. `config` is a dataclass with the fields of both."""

    inner: Callable[..., Any]
    inner_config: Any
    name: str

    def default_config(self) -> Any:
        # Copied rather than inherited, since a user's dataclass need not be frozen as ours is.
        fields: dict[str, Any] = {}
        for defaults in (self.inner_config, self._module().Config()):  # A name in both is the agent's.
            for name, hint in hints(defaults).items():
                field = dataclasses.field(default_factory=functools.partial(getattr, defaults, name))
                fields.setdefault(name, (name, hint, field))
        return dataclasses.make_dataclass("Config", fields.values(), frozen=True)()

    def __call__(self, task: Any, config: Any) -> Any:
        def part(defaults: Any) -> Any:
            return dataclasses.replace(defaults, **{name: getattr(config, name) for name in hints(defaults)})

        module = self._module()
        # The dataset is then the add-on's, so an agent that could learn offline does not.
        seen = dataclasses.replace(task, has_dataset=False) if self.name in _IMITATING else task
        agent = (
            self.inner(seen, config=part(self.inner_config)) if hints(self.inner_config) else self.inner(seen)
        )
        return module.add_on(agent, task, part(module.Config()))

    def _module(self) -> Any:
        return importlib.import_module(f"repertory.agents.{self.name}")
