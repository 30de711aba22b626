"""Reads a `policy` folder. That needs JAX and Gymnasium's spaces, and none of the training libraries."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import export

from repertory.core.chunk import Tree
from repertory.core.compute import seeds
from repertory.core.envs import space_json, spaces
from repertory.core.errors import UsageError, one_line
from repertory.core.storage import file_io

FORMAT = 1


def choose(out: Path, best: bool) -> Path:
    """The path from which to read a run's best policy, or its last."""
    if best and out.is_dir() and not (out / "best").exists():
        raise UsageError(f"{out} has no best policy, since nothing was evaluated.")
    return out / "best" if best else out


class SavedPolicy:
    """A stored policy, which acts on batches of observations in the form that agents see.

    Attributes:
        observations: converts the environment's observations to that form.
        actions: converts the policy's actions to the environment's own.
        takes_mask: whether an action mask is part of each observation.
        memory: the shape and the dtype of each array of the policy's carry.
        program: the exported acting function, which takes `params` first.
        batch_size: how many episodes the carry now holds, or None if they have yet to start.
    """

    def __init__(self, path: Path, sample: bool, seed: int, agent: Any) -> None:
        folder = path if (path / "policy.json").is_file() else path / "policy"
        if not (folder / "policy.json").is_file():
            raise UsageError(f"{path} holds no policy." if path.is_dir() else f"There is no folder {path}.")
        description = file_io.read_json(folder / "policy.json", FORMAT)
        self.observation_space = space_json.from_json(description["observation_space"])
        self.action_space = space_json.from_json(description["action_space"])
        self.observations = spaces.Observations(self.observation_space)
        self.actions = spaces.Actions(self.action_space)
        arrays = file_io.read_arrays(folder / "params.safetensors")
        self.params = jax.device_put([arrays[name] for name in description["params"]])
        self.takes_mask, self.memory = description["takes_mask"], description["carry"]
        self.batch_size: int | None = None
        self._key = seeds.random_key(seed, "policy")
        self._carry: list[Any] = []
        file = folder / f"{'sample' if sample else 'greedy'}.jaxexport"
        try:
            self._use(export.deserialize(bytearray(file.read_bytes())))
        except Exception as error:
            self._use(
                self._rebuild(description, agent, sample, f"JAX cannot read {file} ({one_line(error)})")
            )

    def act(self, obs: Tree, first: np.ndarray) -> np.ndarray:
        """An action for each observation. The memory is reset wherever `first` is true."""
        if self.batch_size != len(first):
            self.batch_size = len(first)
            self._carry = [np.zeros((len(first), *leaf["shape"]), leaf["dtype"]) for leaf in self.memory]
        action, self._carry, self._key = self._step(
            self.params, self._carry, jax.tree.leaves(obs), first, self._key
        )
        return np.asarray(action)

    def _use(self, program: Any) -> None:
        def step(params: Any, carry: Any, obs: Any, first: Any, key: Any) -> Any:
            key, step_key = jax.random.split(key)
            return *program.call(params, carry, obs, first, step_key), key

        self.program, self._step = program, jax.jit(step)
        # An export can load and still fail when it is run, so it is tried once.
        key = self._key
        self.act(self.observations.empty(1), np.ones(1, bool))
        self._key, self.batch_size = key, None

    def _rebuild(self, description: dict[str, Any], agent: Any, sample: bool, why: str) -> Any:
        """Exports the policy again from its factory. Custom code runs only if the caller has named it."""
        from repertory.core.acting.export import export_policy
        from repertory.core.storage.trees import named_leaves
        from repertory.launch.lookup import agent_names, catalogue, factories, inspect_env
        from repertory.launch.settings import fields

        if agent is None and not catalogue.is_built_in(description["agent"]):
            name = description["agent"] or "the factory that it was trained with"
            raise UsageError(f"{why}. To rebuild the policy, pass its agent: {name}.")
        factory = agent_names.find_agent(agent or description["agent"])
        config = fields.override(factories.default_config(factory), description["config"], "agent.")
        task = inspect_env.EnvInfo(None, self.observation_space, self.action_space).task()
        built = factories.build_agent(factory, task, config=config)
        params = jax.eval_shape(lambda key: built.publish(built.init(key)), self._key)
        saved = {name: array.shape for name, array in zip(description["params"], self.params, strict=True)}
        if {name: leaf.shape for name, leaf in named_leaves(params).items()} != saved:
            raise UsageError(f"{why}, and the saved parameters do not fit the agent's networks.")
        carry = jax.eval_shape(lambda key: built.policy.reset(1, key), self._key)
        return export_policy(built.policy, params, carry, task.observation, greedy=not sample)
