"""The settings that a new run takes over from its source, so that the source's weights keep their meaning."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from repertory.acting.inspection import parts_of
from repertory.core import config as common
from repertory.core.errors import UsageError
from repertory.core.task import Task
from repertory.core.trainer import TrainerState
from repertory.job import resolve
from repertory.launch.lookup import agent_names, factories
from repertory.runtime import seeds
from repertory.runtime.console import Say
from repertory.settings import fields
from repertory.workflows.init_from.source_run import SourceRun

# These change what a network computes, and may leave its shapes as they are.
CHANGE_MEANING = ("activation", "prior_scale", "reward_scale", "rescale")
_ALWAYS = {*CHANGE_MEANING, "normalise_observations", "normalise_returns"}
_ALWAYS |= {
    field.name for kind in (common.NetworkConfig, common.MemoryConfig) for field in dataclasses.fields(kind)
}


def differing(config: Any, source: SourceRun) -> Iterator[tuple[str, Any]]:
    """The source's settings that this agent has too, can accept, and has another value for."""
    for name, value in source.greedy.description["config"].items():
        with contextlib.suppress(UsageError):
            if (theirs := getattr(fields.override(config, {name: value}), name)) != getattr(config, name):
                yield name, theirs


def _network_shapes(factory: factories.Factory, task: Task, config: Any) -> Any:
    """None if the agent cannot be built so, which the run's own checks will report if it matters."""
    with contextlib.suppress(Exception), seeds.global_generators(0):
        state = jax.eval_shape(factories.build_agent(factory, task, config=config).init, seeds.random_key(0))
        return [each.nets for each in parts_of(state, TrainerState)]
    return None


def _task_of(source: SourceRun) -> Task:
    env = source.greedy.env
    return (env.of_group(next(iter(env.roster.groups))) if env.roster else env).task()


def _network_settings(factory: factories.Factory, config: Any, source: SourceRun) -> dict[str, Any]:
    """Beside the common ones, a setting counts if it changes a network's shape, as a user's own may."""
    theirs, task = dict(differing(config, source)), _task_of(source)
    adopted = {name: theirs.pop(name) for name in list(theirs) if name in _ALWAYS}
    config = dataclasses.replace(config, **adopted)
    if theirs and (shapes := _network_shapes(factory, task, config)):
        for name, value in theirs.items():
            if _network_shapes(factory, task, dataclasses.replace(config, **{name: value})) not in (
                None,
                shapes,
            ):
                adopted[name] = value
    return adopted


def with_source_settings(agent: Any, layers: resolve.Layers, say: Say) -> resolve.Layers:
    """The layers of a new run, with its source's settings below them. They still override any preset."""
    factory = agent_names.find_agent(agent)
    run, config = resolve.apply_settings(factory, None, layers)
    if run.init_from is None:
        return layers
    source, defaults = SourceRun(run.init_from, factory), factories.default_config(factory)
    own = _network_settings(factory, defaults, source)
    stored: Mapping[str, Any] = source.greedy.description["config"]
    # A value that equals the agent's default must still replace that of a preset.
    same = {name: getattr(defaults, name) for name in _ALWAYS & stored.keys() & fields.hints(defaults).keys()}
    layer: dict[str, Any] = {**source.greedy.env.rules_in_effect._asdict()}
    if source.observation_statistics and not hasattr(config, "normalise_observations"):
        layer["add_normaliser"] = True
    if hasattr(config, "epsilon_start") and hasattr(config, "epsilon_end"):
        own["epsilon_start"] = config.epsilon_end  # Starting from random actions is a warm-up too.
    layers = [({**layer, "agent": {**same, **own}}, f"{run.init_from}: "), *layers]
    result = resolve.apply_settings(factory, None, layers)[1]
    if changed := [name for name in own if getattr(result, name) != getattr(config, name)]:
        listed = ", ".join(f"agent.{name} = {fields.spell(getattr(result, name))}" for name in changed)
        say(f"To start from {run.init_from}, this run has {listed}.")
    return layers
