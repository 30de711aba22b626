"""`dqn+rnd`: one factory, with one flat set of settings, from an agent's and its add-on's."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

from repertory.launch.fields import hints

NAMES = ("rnd",)


@dataclasses.dataclass(frozen=True)
class Extended:
    """A factory with an add-on. `config` is a dataclass with the fields of both."""

    inner: Callable[..., Any]
    inner_config: Any
    name: str

    def default_config(self) -> Any:
        # Copied rather than inherited, since a user's dataclass need not be frozen as ours is.
        fields = [
            (name, hint, dataclasses.field(default_factory=functools.partial(getattr, defaults, name)))
            for defaults in (self.inner_config, self._module().Config())
            for name, hint in hints(defaults).items()
        ]
        return dataclasses.make_dataclass("Config", fields, frozen=True)()

    def __call__(self, task: Any, config: Any) -> Any:
        def part(defaults: Any) -> Any:
            return dataclasses.replace(defaults, **{name: getattr(config, name) for name in hints(defaults)})

        module = self._module()
        agent = (
            self.inner(task, config=part(self.inner_config)) if hints(self.inner_config) else self.inner(task)
        )
        return module.add_on(agent, task, part(module.Config()))

    def _module(self) -> Any:
        return importlib.import_module(f"repertory.agents.{self.name}")
