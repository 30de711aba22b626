"""Distillation by DAgger: the student acts, and learns the actions that a teacher would have taken.

Ross et al. 2011 (arXiv 1011.0686). As in rsl_rl, each batch of rollouts is learned from and then dropped. The
teacher is the run's `--teacher`, and may read critic keys, which the student does not see.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import jax
import optax

from repertory.core import config as common
from repertory.core import memory, networks, normalise, optimisers
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.nets import Network, with_mode
from repertory.core.returns import real_mean
from repertory.core.sources import Queue
from repertory.core.task import TEACHER_ACTION, Task
from repertory.core.trainer import Loss, Objective, Trainer

__all__ = ["Config", "imitation_loss", "make_agent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.MemoryConfig, common.OptimiserConfig, common.NetworkConfig):
    """DAgger's settings."""

    rollouts: common.Rollouts = 32
    length: common.Length = 32
    minibatch: Annotated[int, about("environment steps in each minibatch, in whole rollouts", ge=1)] = 256
    epochs: Annotated[int, about("passes over each batch of rollouts", ge=1, le=10_000)] = 4
    log_std: Annotated[float, about("initial log standard deviation of Box actions")] = -1.0
    hidden: common.Hidden = (128, 128)
    activation: common.Activation = "elu"
    learning_rate: common.LearningRate = 2e-3
    schedule: common.Schedule = "cosine"
    max_grad_norm: common.MaxGradNorm = 1.0
    normalise_observations: common.NormaliseObservations = True


def imitation_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """-log pi(a*|s), where a* is the teacher's action. A Gaussian's scale shrinks to the student's error."""
    obs, first = jax.tree.map(lambda leaf: leaf[:, :-1], (batch.obs, batch.first))
    policy, _ = net.actor(obs, first, batch.carry)
    loss = -policy.log_prob(networks.flat(batch.info[TEACHER_ACTION])).reshape(first.shape)
    return loss, Report({"entropy": real_mean(policy.entropy(), batch.weight.ravel())})


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = imitation_loss,
    network: Callable[[Tree], Any] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """DAgger for every action space.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `imitation_loss`. It may call `net.actor(obs, first, carry)` on [B, T] observations,
            which gives a distribution over all B x T actions, and the new carry.
        network: a haiku function from N observations to a distrax distribution over N actions.
        optimiser: replaces the one that the config describes.
    """
    task.require_info(TEACHER_ACTION)
    if network and config.memory:
        raise UsageError("A replacement network has no memory, so agent.memory must be none.")
    space, core = task.observation_space, memory.from_config(config)
    network = networks.for_policy(space, network)

    def actor(obs: Tree, first: Array, carry: Tree, training: bool) -> tuple[Any, Tree]:
        obs = networks.flat(obs)
        if network:
            policy = with_mode(network, training)(obs)
        else:
            x, carry = core.unroll(networks.body(config, space, obs).reshape(*first.shape, -1), first, carry)
            policy = networks.action_distribution(
                task.action_space, networks.flat(x), config.log_std, scale=task.action_scale
            )
        return networks.within_mask(task, obs, policy), carry

    trainer = Trainer(
        nets={"actor": Network(actor, *memory.example(task, core.start))},
        objectives={"actor": Objective(loss, trains={"actor": optimiser or optimisers.from_config(config)})},
        config=config,
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, key = jax.random.split(key)
        policy, carry = trainer.bind(params, net_key).actor(*memory.one_step(obs), carry)
        return policy.mode() if context.greedy else policy.sample(seed=key), carry, ()

    def update(state: Any, batches: Mapping[str, Chunk], context: Context, key: Array) -> tuple[Any, Report]:
        rollouts = max(1, config.minibatch // config.length)
        return trainer.epochs(
            state, batches["experience"], context, key, epochs=config.epochs, minibatch=rollouts
        )

    inspect = trainer.declare(distribution=lambda net, obs, carry: net.actor(*memory.one_step(obs), carry)[0])
    agent = Agent(
        sources={"experience": Queue(length=config.length, batch=config.rollouts)},
        policy=Policy(act, lambda count, key: core.start(count), inspect=inspect),
        init=trainer.init,
        update=update,
        publish=lambda state: state.nets,
    )
    return normalise.normalise_observations(agent, task) if config.normalise_observations else agent
