"""Reading and writing settings as TOML."""

import json
import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import tomlkit

from repertory.core.errors import UsageError
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings

SELF_PLAY = "--self-play"


def preset(agent: str, task: str) -> Mapping[str, Any]:
    """A built-in agent's tuned settings for an environment's id, or for SELF_PLAY. They may be empty."""
    text = resources.files("repertory.agents").joinpath("presets.toml").read_text()
    return tomlkit.parse(text).unwrap().get(agent, {}).get(task, {})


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
