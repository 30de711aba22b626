"""A run's settings: their defaults, their layers and their TOML form."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from repertory.core.errors import UsageError, suggest
from repertory.launch.settings import fields
from repertory.launch.settings.run_settings import RunSettings
from repertory.launch.settings.settings_file import read_file


def apply(
    run: RunSettings, config: Any, layer: Mapping[str, Any], where: str = ""
) -> tuple[RunSettings, Any]:
    """Lays settings over a run's and an agent's. The agent's stand under `agent`, or as `agent.FIELD`."""
    table = layer.get("agent", {})
    if not isinstance(table, Mapping):
        raise UsageError(f"{where}'agent' should be a table of the agent's settings, not {table!r}.")
    dotted = {key.removeprefix("agent."): value for key, value in layer.items() if key.startswith("agent.")}
    own = {key: value for key, value in layer.items() if key.partition(".")[0] != "agent"}
    run_names, agent_names = fields.hints(run), fields.hints(config)
    for key in own:
        if (name := key.replace("-", "_")) not in run_names:
            near = f"agent.{name}" if name in agent_names else name
            hint = suggest(near, [*run_names, *(f"agent.{each}" for each in agent_names)])
            raise UsageError(f"{where}Unknown setting {key!r}. {hint}")
    for key in table:
        if (name := key.replace("-", "_")) in run_names and name not in agent_names:
            raise UsageError(f"{where}{key!r} is a setting of the run, so it goes above [agent].")
    if isinstance(own.get("dataset"), os.PathLike):
        own["dataset"] = os.fspath(own["dataset"])
    changed = fields.override(run, own, "", where)
    # They say the same thing in two ways, so a later layer's one replaces an earlier layer's other.
    given = [name for name in ("steps", "epochs") if name in own and getattr(changed, name) is not None]
    if len(given) == 2:
        raise UsageError(f"{where}Give steps or epochs, not both.")
    if given == ["steps"]:
        changed = dataclasses.replace(changed, epochs=None)
    return changed, fields.override(config, {**table, **dotted}, "agent.", where)


def as_layer(config: Any) -> tuple[Mapping[str, Any], str]:
    """`--config`, and how a message should name it."""
    if isinstance(config, str | os.PathLike):
        return read_file(config), f"{config}: "
    if not (config is None or isinstance(config, Mapping)):
        raise UsageError(f"config should be a settings file or a dict, not {type(config).__name__}.")
    return config or {}, ""
