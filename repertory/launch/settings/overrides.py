"""Applies one layer of overrides, such as a preset, a settings file or the flags, to a run's settings."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from repertory.core.errors import UsageError, suggest
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings
from repertory.settings.settings_file import read_file


def apply(
    run: RunSettings, config: Any, layer: Mapping[str, Any], where: str = ""
) -> tuple[RunSettings, Any]:
    """Returns the run's settings and the agent's config with the values in `layer` applied.

    The agent's values are in a table under the key `agent`, or have keys of the form `agent.FIELD`.
    `where` starts each error message, and names the layer's file if it has one.
    """
    table = layer.get("agent", {})
    if not isinstance(table, Mapping):
        raise UsageError(f"{where}'agent' should be a table of the agent's settings, not {table!r}.")
    dotted = {key.removeprefix("agent."): value for key, value in layer.items() if key.startswith("agent.")}
    run_values = {key: value for key, value in layer.items() if key.partition(".")[0] != "agent"}
    run_names, agent_names = fields.hints(run), fields.hints(config)
    for key in run_values:
        if (name := key.replace("-", "_")) not in run_names:
            near = f"agent.{name}" if name in agent_names else name
            hint = suggest(near, [*run_names, *(f"agent.{each}" for each in agent_names)])
            raise UsageError(f"{where}Unknown setting {key!r}. {hint}")
    for key in table:
        if (name := key.replace("-", "_")) in run_names and name not in agent_names:
            raise UsageError(f"{where}{key!r} is a setting of the run, so it goes above [agent].")
    if isinstance(run_values.get("dataset"), os.PathLike):
        run_values["dataset"] = os.fspath(run_values["dataset"])
    changed = fields.override(run, run_values, "", where)
    # Both steps and epochs set the run's length, so either one replaces what an earlier layer gave.
    given = [
        name for name in ("steps", "epochs") if name in run_values and getattr(changed, name) is not None
    ]
    if len(given) == 2:
        raise UsageError(f"{where}Give steps or epochs, not both.")
    if given == ["steps"]:
        changed = dataclasses.replace(changed, epochs=None)
    return changed, fields.override(config, {**table, **dotted}, "agent.", where)


def as_layer(config: Any) -> tuple[Mapping[str, Any], str]:
    """Reads `config`, which is a file, a dict or None. Returns its values and the `where` for `apply`."""
    if isinstance(config, str | os.PathLike):
        return read_file(config), f"{config}: "
    if not (config is None or isinstance(config, Mapping)):
        raise UsageError(f"config should be a settings file or a dict, not {type(config).__name__}.")
    return config or {}, ""
