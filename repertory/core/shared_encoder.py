"""One image encoder for an actor and its critic, which only the critic trains, as in DrQ.

Losses still call `net.actor(obs)` and `net.critic(obs, action)`. Both first pass `obs` through `net.encoder`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk
import jax.numpy as jnp
from gymnasium import spaces

from repertory.core import critic_keys, encoders
from repertory.core.chunk import Tree
from repertory.core.nets import Network
from repertory.core.spaces import as_space, leaves, nest, pick
from repertory.core.task import Task
from repertory.core.trainer import Objective, Target, Trainer, TrainerState

__all__ = ["SharedEncoder"]

_FEATURES = 50


class SharedEncoder:
    """It does nothing unless the setting `shared_encoder` is on, and the policy sees an image.

    Args:
        task: the environment's spaces.
        config: the settings.
        has_default_networks: whether both are the agent's own. A user's network expects the image itself.

    Attributes:
        space: the observations as the two networks get them, with a vector in the place of each image.
        config: the settings to build those networks with.
    """

    def __init__(self, task: Task, config: Any, has_default_networks: bool) -> None:
        self._task, self._own_config = task, config
        self.space, self.config = task.observation_space, config
        hidden = critic_keys.paths(self.space)
        self._images = [
            path
            for path, leaf in leaves(self.space)
            if has_default_networks and getattr(config, "shared_encoder", False)
            if encoders.image_axes(leaf, config.encoder) and not critic_keys.is_within(path, hidden)
        ]
        if self._images:
            vector = spaces.Box(-1, 1, (_FEATURES,))
            parts = (vector if path in self._images else leaf for path, leaf in leaves(self.space))
            self.space = critic_keys.mark(as_space(nest(self.space, parts)), [path[-1] for path in hidden])
            self.config = dataclasses.replace(config, encoder="auto")

    def trainer(
        self,
        actor: Callable[..., Any],
        critic: Callable[..., Any],
        objectives: Mapping[str, Objective],
        targets: Mapping[str, Target],
        **others: Network,
    ) -> Trainer:
        """The encoder shares the critic's objectives, optimiser and kind of target network."""
        task, name = self._task, "encoder" if self._images else None
        nets = {
            **({name: Network(self._encode, task.observation)} if name else {}),
            "actor": Network(actor, task.observation, encoder=name),
            "critic": Network(critic, task.observation, task.action, encoder=name),
        }

        def with_encoder(by_network: Mapping[str, Any]) -> Mapping[str, Any]:
            return (
                {**by_network, name: by_network["critic"]} if name and "critic" in by_network else by_network
            )

        objectives = {
            key: dataclasses.replace(each, trains=with_encoder(each.trains))
            for key, each in objectives.items()
        }
        return Trainer(nets | others, objectives, with_encoder(targets), self._own_config)

    @staticmethod
    def publish(state: TrainerState) -> Tree:
        """The networks that the policy needs."""
        return {name: state.nets[name] for name in ("actor", "encoder") if name in state.nets}

    def _encode(self, obs: Tree) -> Tree:
        def one(path: Any, space: Any) -> Any:
            if path not in self._images:
                return pick(obs, path)
            x = hk.Linear(_FEATURES)(encoders.features(space, pick(obs, path), self._own_config.encoder))
            return jnp.tanh(hk.LayerNorm(-1, create_scale=True, create_offset=True)(x))

        whole = self._task.observation_space
        return nest(whole, [one(*each) for each in leaves(whole)])
