"""Behaviour cloning: fits a policy to a dataset's actions by maximum likelihood.

Pomerleau 1991.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

from repertory.core import config as common
from repertory.core import networks, normalise, optimisers
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.nets import Network, with_mode
from repertory.core.returns import first_obs
from repertory.core.sources import Dataset
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Trainer

__all__ = ["Config", "cloning_loss", "make_agent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.OptimiserConfig, common.NetworkConfig):
    """Behaviour cloning's settings."""

    batch: common.Batch = 128
    hidden: common.Hidden = (128, 128)
    schedule: common.Schedule = "cosine"
    learning_rate: common.LearningRate = 2e-3
    max_grad_norm: common.MaxGradNorm = 10.0
    normalise_observations: common.NormaliseObservations = True


def cloning_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """-log pi(a|s), the negative log-likelihood of the dataset's action."""
    policy = net.actor(first_obs(batch))
    return -policy.log_prob(batch.action[:, 0]), Report({"entropy": policy.entropy()})


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = cloning_loss,
    network: Callable[[Tree], Any] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """Behaviour cloning for every action space.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `cloning_loss`. It may call `net.actor`.
        network: a haiku function from N observations to a distrax distribution over N actions.
        optimiser: replaces the one that the config describes.
    """
    network = networks.for_policy(task.observation_space, network)

    def default(obs: Tree) -> Any:
        return networks.action_distribution(
            task.action_space, networks.body(config, task.observation_space, obs)
        )

    def actor(obs: Tree, training: bool) -> Any:
        return networks.within_mask(task, obs, with_mode(network or default, training)(obs))

    trainer = Trainer(
        nets={"actor": Network(actor, task.observation)},
        objectives={"actor": Objective(loss, trains={"actor": optimiser or optimisers.from_config(config)})},
        config=config,
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, key = jax.random.split(key)
        policy = trainer.bind(params, net_key).actor(obs)
        return policy.mode() if context.greedy else policy.sample(seed=key), carry, ()

    agent = Agent(
        sources={"dataset": Dataset(batch=config.batch)},
        policy=Policy(act, inspect=trainer.declare(distribution=lambda net, obs, carry: net.actor(obs))),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["dataset"], context, key),
        publish=lambda state: state.nets,
    )
    return normalise.normalise_observations(agent, task) if config.normalise_observations else agent
