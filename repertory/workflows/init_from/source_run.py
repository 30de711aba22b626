"""The run that a new one starts from: its arrays, and the settings to take over from it."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from repertory.core import config as common
from repertory.core import critic_keys
from repertory.core.errors import UsageError
from repertory.core.task import Task
from repertory.core.trainer import TrainerState, parts_of
from repertory.envs import raw_observations
from repertory.job import agent_lookup, resolve
from repertory.runtime import seeds, trees, user_code
from repertory.runtime.console import Say, say
from repertory.settings import fields
from repertory.store import checkpoint, policy_files
from repertory.store.saved_policy import SavedPolicy

# The stored name of a network's array has the network's name, and then the array's path in its Variables.
_IN_POLICY = re.compile(r".*?\['([^']+)'\](\.(?:params|state)\b.*)")
_IN_CHECKPOINT = re.compile(r".*?\.nets\['([^']+)'\](\.(?:params|state)\b.*)")
# These change what a network computes, and may leave its shapes as they are.
CHANGE_MEANING = ("activation", "prior_scale", "reward_scale", "rescale")
# A new run takes these settings from its source, whether or not they change any shape.
_ALWAYS = {*CHANGE_MEANING, "normalise_observations", "normalise_pixels", "normalise_returns"}
_ALWAYS |= {
    field.name for kind in (common.NetworkConfig, common.MemoryConfig) for field in dataclasses.fields(kind)
}

Arrays = dict[str, np.ndarray]


def _by_network(arrays: Mapping[str, np.ndarray], pattern: re.Pattern[str]) -> dict[str, Arrays]:
    networks: dict[str, Arrays] = {}
    for name, array in arrays.items():
        if parts := pattern.fullmatch(name):
            networks.setdefault(parts[1], {})[parts[2]] = array
    return networks


def _by_normaliser(arrays: Mapping[str, np.ndarray]) -> list[Arrays]:
    normalisers: dict[str, Arrays] = {}
    for name, array in arrays.items():
        owner, found, path = name.partition(".statistics")
        if found:
            normalisers.setdefault(owner, {})[path] = array
    return list(normalisers.values())


class SourceRun:
    """A run's policy, and the rest of what it had learned at its last checkpoint.

    Attributes:
        greedy: its policy.
        published: that policy's arrays, by their stored names.
    """

    def __init__(self, path: str, factory: Any) -> None:
        """`factory` is the new run's. It rebuilds a source that was saved without an export."""
        self.path = Path(path).expanduser()
        try:
            description = policy_files.read_description(policy_files.find_folder(self.path))
            self._factory = factory if description.export_error else None
            self.greedy = SavedPolicy(self.path, False, 0, self._factory)
        except UsageError as error:
            raise UsageError(f"Cannot start from {path}. {error}") from error
        self.published = dict(zip(self.greedy.description.params, self.greedy.params, strict=True))

    def sampling(self, seed: int) -> SavedPolicy:
        """Its policy, as it explores."""
        return SavedPolicy(self.path, True, seed, self._factory)

    @functools.cached_property
    def state(self) -> Arrays:
        """The learner's arrays, by their stored names. It is empty if the run has no whole checkpoint."""
        arrays = checkpoint.read_arrays(folder) if (folder := self._checkpoint()) else {}
        return {name: each for name, each in arrays.items() if not name.startswith(trees.TRUST_REGION)}

    @property
    def networks(self) -> dict[str, Arrays]:
        """The policy's own networks come from the policy, which may be from before the checkpoint."""
        return {**_by_network(self.state, _IN_CHECKPOINT), **self.policy_networks}

    @property
    def policy_networks(self) -> dict[str, Arrays]:
        return _by_network(self.published, _IN_POLICY)

    @property
    def observation_statistics(self) -> Arrays:
        """Empty if the run did not standardise observations. No other statistics are ever published."""
        return next(iter(_by_normaliser(self.published)), {})

    @property
    def all_statistics(self) -> list[Arrays]:
        return _by_normaliser(self.state)

    def _checkpoint(self) -> Path | None:
        """The newest whole one. It serves `best` too, since its critics are fitted to the policy again."""
        folder, damaged = self.greedy.folder, list[Path]()
        if folder.name not in ("policy", "best"):
            return None

        def name_it(each: Path, damage: checkpoint.Damaged) -> None:
            say(f"The checkpoint {each} is damaged: {damage}.")
            damaged.append(each)

        found = checkpoint.newest_whole(folder.parent / "checkpoints", name_it, with_replay=False)
        whole = found.folder if found else None
        if damaged:
            others = f"come from the earlier checkpoint {whole.name}" if whole else "start with new weights"
            say(
                f"The policy is unaffected, since it is read from {folder}. Other networks, such as critics, "
                f"{others}, and go on to learn that policy's values."
            )
        return whole


def differing_settings(config: Any, source: SourceRun) -> Iterator[tuple[str, Any]]:
    """The source's settings that this agent has too, can accept, and has another value for."""
    for name, value in source.greedy.description.config.items():
        with contextlib.suppress(UsageError):
            if (theirs := getattr(fields.override(config, {name: value}), name)) != getattr(config, name):
                yield name, theirs


def _network_shapes(factory: user_code.Factory, task: Task, config: Any) -> Any:
    """None if the agent cannot be built so, which the run's own checks will report if it matters."""
    with contextlib.suppress(Exception), seeds.global_generators(0):
        state = jax.eval_shape(
            agent_lookup.build_agent(factory, task, config=config).init, seeds.random_key(0)
        )
        return [each.nets for each in parts_of(state, TrainerState)]
    return None


def _task_of(source: SourceRun) -> Task:
    env = source.greedy.env
    return (env.of_group(next(iter(env.roster.groups))) if env.roster else env).task()


def _network_settings(factory: user_code.Factory, config: Any, source: SourceRun) -> dict[str, Any]:
    """Beside the common ones, a setting counts if it changes a network's shape, as a user's own may."""
    theirs, task = dict(differing_settings(config, source)), _task_of(source)
    adopted = {name: theirs.pop(name) for name in list(theirs) if name in _ALWAYS}
    config = dataclasses.replace(config, **adopted)
    if theirs and (shapes := _network_shapes(factory, task, config)):
        for name, value in theirs.items():
            changed = _network_shapes(factory, task, dataclasses.replace(config, **{name: value}))
            if changed not in (None, shapes):
                adopted[name] = value
    return adopted


def with_source_settings(agent: Any, layers: resolve.Layers, say: Say) -> resolve.Layers:
    """The layers of a new run, with its source's settings below them. They still override any preset."""
    factory = agent_lookup.find_agent(agent)
    run, config = resolve.apply_settings(factory, None, layers)
    if run.init_from is None:
        return layers
    source, defaults = SourceRun(run.init_from, factory), agent_lookup.default_config(factory)
    own = _network_settings(factory, defaults, source)
    stored = source.greedy.description.config
    # A value that equals the agent's default must still replace that of a preset.
    same = {name: getattr(defaults, name) for name in _ALWAYS & stored.keys() & fields.hints(defaults).keys()}
    layer: dict[str, Any] = {**source.greedy.env.rules_in_effect._asdict()}
    if not (layer["raw_observations"] or raw_observations.may_be_normalised(source.greedy.observation_space)):
        del layer["raw_observations"]  # The source had no NormalizeObservation, so this run decides.
    if not (layer["critic_keys"] or any(map(critic_keys.usual, source.greedy.env.unmasked_spaces))):
        del layer["critic_keys"]  # The source had no such keys to show or to hide.
    elif not layer["critic_keys"] and run.critic_keys == "auto":
        if run.teacher:
            raise UsageError(
                f"The policy of {run.init_from} sees every key, so a student that started from it would too. "
                "Leave out --init-from, or if that is what you want, add --critic-keys none."
            )
        say(f"The policy sees every key of the observations, as that of {run.init_from} did.")
    # A source that knew only a dataset says nothing of an environment's bounds.
    if run.explore_near_zero is not None or run.action_unit or source.greedy.description.has_env is False:
        del layer["explore_near_zero"], layer["action_unit"]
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
