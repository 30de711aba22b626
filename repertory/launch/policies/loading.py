"""A saved policy, ready to act. It needs JAX and Gymnasium's spaces, and none of the training stack."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import export

from repertory.core.chunk import Tree
from repertory.core.compute import seeds
from repertory.core.envs import masks, space_json, spaces
from repertory.core.errors import UsageError, one_line
from repertory.core.storage import file_io

FORMAT = 1


def choose(out: Path, best: bool) -> Path:
    if best and out.is_dir() and not (out / "best").exists():
        raise UsageError(f"{out} has no best policy, since nothing was evaluated.")
    return out / "best" if best else out


class LoadedPolicy:
    """Call it with an observation as the environment gives it, or with several stacked."""

    def __init__(self, path: Path, sample: bool, seed: int, agent: Any) -> None:
        folder = path if (path / "policy.json").is_file() else path / "policy"
        if not (folder / "policy.json").is_file():
            raise UsageError(f"{path} holds no policy." if path.is_dir() else f"There is no folder {path}.")
        description = file_io.read_json(folder / "policy.json", FORMAT)
        self.observation_space = space_json.from_json(description["observation_space"])
        self.action_space = space_json.from_json(description["action_space"])
        self._observations = spaces.Observations(self.observation_space)
        self._actions = spaces.Actions(self.action_space)
        arrays = file_io.read_arrays(folder / "params.safetensors")
        self._params = jax.device_put([arrays[name] for name in description["params"]])
        self._takes_mask = description["takes_mask"]
        self._memory = description["carry"]
        self._key = seeds.random_key(seed, "policy")
        self._carry: list[Any] = []
        self._count: int | None = None
        file = folder / f"{'sample' if sample else 'greedy'}.jaxexport"
        try:
            self._use(export.deserialize(bytearray(file.read_bytes())))
        except Exception as error:
            self._use(
                self._rebuild(description, agent, sample, f"JAX cannot read {file} ({one_line(error)})")
            )

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """An action of the environment's own space, or a stack of them. `mask` is `info["action_mask"]`."""
        if self._takes_mask != (mask is not None):
            needed = 'needs mask=info["action_mask"]' if self._takes_mask else "was trained with no mask"
            raise ValueError(f"This policy {needed}.")
        if self._takes_mask:
            observation = masks.fold(observation, mask)
        batch = self._observations.batch_shape(observation)
        count = batch[0] if batch else 1
        if self._memory and self._count not in (None, count):
            raise ValueError(f"The policy remembers {self._count} episodes, not {count}. Call reset() first.")
        arrays = self._observations.empty(count)
        self._observations.write(arrays, slice(None), observation)
        actions = self._actions.decode(self._act(arrays, np.full(count, self._count is None)))
        return actions if batch else actions[0]

    def reset(self) -> None:
        """Starts a new episode. A policy with memory needs this; for any other it does no harm."""
        self._count = None

    def _act(self, obs: Tree, first: np.ndarray) -> np.ndarray:
        """Acts as the agent sees things, and resets the memory wherever `first` is true."""
        if self._count != len(first):
            self._count = len(first)
            self._carry = [np.zeros((len(first), *leaf["shape"]), leaf["dtype"]) for leaf in self._memory]
        action, self._carry, self._key = self._step(
            self._params, self._carry, jax.tree.leaves(obs), first, self._key
        )
        return np.asarray(action)

    def _use(self, program: Any) -> None:
        def step(params: Any, carry: Any, obs: Any, first: Any, key: Any) -> Any:
            key, step_key = jax.random.split(key)
            return *program.call(params, carry, obs, first, step_key), key

        self._program, self._step = program, jax.jit(step)
        key = self._key
        # An export may also fail only when it is run.
        self._act(self._observations.empty(1), np.ones(1, bool))
        self._key = key
        self.reset()

    def _rebuild(self, description: dict[str, Any], agent: Any, sample: bool, why: str) -> Any:
        """Exports afresh from the factory. Code that the folder names runs only if the caller names it."""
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
        saved = {name: array.shape for name, array in zip(description["params"], self._params, strict=True)}
        if {name: leaf.shape for name, leaf in named_leaves(params).items()} != saved:
            raise UsageError(f"{why}, and the saved parameters do not fit the agent's networks.")
        carry = jax.eval_shape(lambda key: built.policy.reset(1, key), self._key)
        return export_policy(built.policy, params, carry, task.observation, greedy=not sample)
