"""A run's settings: their defaults, their layers and their TOML form."""

import dataclasses
import json
import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import tomlkit

from repertory.core.config import about
from repertory.core.errors import UsageError, suggest
from repertory.launch.settings import fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Each field is a flag, a keyword of `train` and a key of a settings file. None is worked out."""

    steps: Annotated[
        int | None,
        about("environment steps over all actors, or offline, updates; none is 100000, or 10000", ge=1),
    ] = None
    seed: Annotated[int, about("the source of every other seed", ge=0)] = 0
    launcher: Annotated[
        Literal["launchpad", "inline", "ray"] | None,
        about("launchpad, inline or ray; none is launchpad where installed"),
    ] = None
    actors: Annotated[
        int | None, about("actors; none follows the cores, or is 1 inline, or 0 offline", ge=0)
    ] = None
    envs_per_actor: Annotated[
        int | None, about("environments that an actor steps; none is up to 8, or its share of a round", ge=1)
    ] = None
    env_kwargs: Annotated[dict[str, Any], about("arguments for the environment, as JSON")] = (
        dataclasses.field(default_factory=dict)
    )
    stop_at_return: Annotated[float | None, about("finish once an evaluation reaches this")] = None
    eval_episodes: Annotated[int, about("episodes in an evaluation; 0 runs no evaluator", ge=0)] = 10
    eval_every: Annotated[int | None, about("steps between evaluations; none is 1/20 of the run", ge=1)] = (
        None
    )
    eval_max_steps: Annotated[
        int | None, about("cut evaluation episodes here; none is the time limit, or 10000", ge=1)
    ] = None
    dataset: Annotated[str | None, about("a .npz or HDF5 file, or a local Minari dataset")] = None
    epochs: Annotated[float | None, about("offline: passes over the dataset, in place of steps", gt=0)] = None
    validation: Annotated[float, about("offline: the share of the dataset that is held out", ge=0, lt=1)] = (
        0.1
    )
    checkpoint_every: Annotated[float, about("seconds between checkpoints", gt=0)] = 120.0
    checkpoint_replay: Annotated[bool, about("keep replay in each checkpoint")] = True
    keep_checkpoints: Annotated[int, about("checkpoints kept", ge=1)] = 3
    stall_timeout: Annotated[
        float | None, about("seconds that a node may be stuck; none waits for ever", gt=0)
    ] = 300.0
    max_restarts: Annotated[int, about("restarts of one node in a row, before the run fails", ge=0)] = 5
    replay_process: Annotated[bool, about("give replay a process apart from the learner's")] = False
    devices: Annotated[int | None, about("the learner's devices; none is all that it has", ge=1)] = None
    precision: Annotated[
        Literal["float32", "bfloat16"], about("of the learner's wide layers: float32 or bfloat16")
    ] = "float32"
    port: Annotated[int | None, about("replay's port, which actors can then join", ge=1, le=65535)] = None
    replay_host: Annotated[str | None, about("with a port: a host that runs `repertory replay`")] = None
    ray_address: Annotated[
        str | None, about("a Ray cluster's HOST:PORT, or auto; none starts a local Ray")
    ] = None
    profile: Annotated[bool, about("write a JAX profiler trace of ten of the learner's calls")] = False
    debug: Annotated[bool, about("run inline and without jit, for a debugger")] = False


def preset(agent: str, env: str) -> Mapping[str, Any]:
    text = resources.files("repertory.agents").joinpath("presets.toml").read_text()
    return tomlkit.parse(text).unwrap().get(agent, {}).get(env, {})


def read_file(path: str | os.PathLike[str]) -> Mapping[str, Any]:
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


def _plain(value: Any) -> Any:
    return "none" if value is None else value


def _fits_toml(value: Any) -> bool:
    try:
        return tomlkit.parse(tomlkit.dumps({"value": value})).unwrap()["value"] == value
    except (TypeError, ValueError):
        return False


def to_toml(run: RunSettings, config: Any) -> str:
    """Every setting, in a form that `read_file` turns back into the same run."""
    values = {name: _plain(getattr(run, name)) for name in fields.hints(run)}
    if not _fits_toml(run.env_kwargs):
        try:
            values["env_kwargs"] = json.dumps(run.env_kwargs)
        except TypeError as error:
            raise UsageError(
                f"env_kwargs must be plain data ({error}). Put the rest in a factory."
            ) from error
    agent = {name: _plain(getattr(config, name)) for name in fields.hints(config)}
    for name, value in agent.items():
        try:
            tomlkit.item(value)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"agent.{name} holds {type(value).__name__}, which a settings file cannot. "
                "Make it an argument of the agent's factory."
            ) from error
    return tomlkit.dumps({**values, "agent": agent})
