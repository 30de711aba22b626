"""Layers of settings, such as a preset, a TOML file or the flags: reading, writing and applying them."""

import dataclasses
import fnmatch
import functools
import json
import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import tomlkit

from repertory.core.errors import UsageError, suggest
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings

SELF_PLAY, PIXELS, ATARI = "--self-play", "pixels", "atari"


@functools.cache
def _presets() -> Mapping[str, Any]:
    return tomlkit.parse(resources.files("repertory.agents").joinpath("presets.toml").read_text()).unwrap()


def preset(agent: str, *tasks: str) -> Mapping[str, Any]:
    """A built-in agent's tuned settings for an environment's id, for SELF_PLAY, PIXELS or ATARI.

    A table is for the ids or patterns in its name, and for those of any family that it names. Of several that
    match, the later ones win.
    """
    families, found = _presets()["families"], dict[str, Any]()
    for names, table in _presets().get(agent, {}).items():
        patterns = (pattern for name in names.split() for pattern in families.get(name, [name]))
        if any(fnmatch.fnmatchcase(task, pattern) for pattern in patterns for task in tasks):
            found = {**found, **table, "agent": {**found.get("agent", {}), **table.get("agent", {})}}
    return found


def read_file(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    """Reads a TOML file. It also accepts the UTF-16 and the byte order marks that Windows tools write."""
    try:
        data = Path(path).read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomlkit.parse(text).unwrap()
    except OSError as error:
        raise UsageError(f"Cannot read the settings file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomlkit.exceptions.TOMLKitError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error


def _none_as_text(value: Any) -> Any:
    return "none" if value is None else value


def _survives_toml(value: Any) -> bool:
    try:
        return tomlkit.parse(tomlkit.dumps({"value": value})).unwrap()["value"] == value
    except (TypeError, ValueError):
        return False


def to_toml(run: RunSettings, config: Any) -> str:
    """All settings as TOML. Reading the text back and applying it gives the same settings.

    `key` is left out. It names a file of this host, and says nothing about the experiment.
    """
    values = {name: _none_as_text(getattr(run, name)) for name in fields.hints(run) if name != "key"}
    for name in (each for each in ("env_kwargs", "eval_env_kwargs") if not _survives_toml(values[each])):
        try:
            values[name] = json.dumps(values[name])
        except TypeError as error:
            raise UsageError(
                f"{name} must be plain data ({error}). Pass other objects in an environment factory."
            ) from error
    agent = {name: _none_as_text(getattr(config, name)) for name in fields.hints(config)}
    for name, value in agent.items():
        try:
            tomlkit.item(value)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"agent.{name} holds {type(value).__name__}, which a settings file cannot store. "
                "Make it an argument of the agent's factory."
            ) from error
    return tomlkit.dumps({**values, "agent": agent})


def apply_layer(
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
    # Likewise, the number of environments may be given in all or for each actor.
    named = {key.replace("-", "_") for key in run_values}
    for name, other in (("envs", "envs_per_actor"), ("envs_per_actor", "envs")):
        if name in named and other not in named and getattr(changed, name) is not None:
            changed = dataclasses.replace(changed, **{other: None})  # type: ignore[arg-type]
    return changed, fields.override(config, {**table, **dotted}, "agent.", where)


def as_layer(config: Any) -> tuple[Mapping[str, Any], str]:
    """Reads `config`, which is a file, a dict or None. Returns `apply_layer`'s `layer` and `where`."""
    if isinstance(config, str | os.PathLike):
        return read_file(config), f"{config}: "
    if not (config is None or isinstance(config, Mapping)):
        raise UsageError(f"config should be a settings file or a dict, not {type(config).__name__}.")
    return config or {}, ""
