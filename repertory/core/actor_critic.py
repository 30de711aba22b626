"""What the policy-gradient agents share: a policy and value network, with or without memory."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from gymnasium import spaces

from repertory.core import config as common
from repertory.core import critic_keys, encoders, memory, networks, normalise
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.nets import Network, with_mode
from repertory.core.returns import real_mean
from repertory.core.sources import Source
from repertory.core.spaces import leaves, nest, pick
from repertory.core.task import Task
from repertory.core.trainer import Objective, Trainer

__all__ = ["ActorCritic", "ActorCriticConfig", "FeedForward", "Outputs"]

FeedForward = Callable[[Tree], tuple[Any, Array]]
"""A replacement network: a haiku function from N observations to a distrax distribution and [N] values."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(common.MemoryConfig, common.OptimiserConfig, common.NetworkConfig):
    """The settings of an agent with a policy and a state-value function."""

    hidden: common.Hidden = (64, 64)
    activation: common.Activation = "tanh"
    schedule: common.Schedule = "linear"
    max_grad_norm: common.MaxGradNorm = 0.5
    discount: common.Discount = 0.99
    shared: Annotated[bool, about("share the hidden layers between the policy and the value")] = False
    log_std: Annotated[float, about("initial log standard deviation of Box actions")] = -0.5
    full_covariance: Annotated[bool, about("learn a full covariance matrix for Box actions")] = False
    normalise_observations: common.NormaliseObservations = True
    normalise_pixels: Annotated[bool, about("with normalise_observations: each pixel of an image too")] = (
        False
    )
    normalise_returns: Annotated[bool, about("divide rewards by the return's standard deviation")] = True


class Outputs(NamedTuple):
    """What the actor-critic network returns for [B, T] observations.

    Attributes:
        policy: a distrax distribution whose batch is all B x T steps, flattened.
        values: [B, T] state values.
        carry: the network's memory after the last step.
    """

    policy: Any
    values: Array
    carry: Tree

    def log_prob(self, action: Array) -> Array:
        """The log-probabilities of [B, T] actions, or of [B, T-1] actions such as a Chunk's."""
        (batch, length), given = self.values.shape, action.shape[1]
        padded = jnp.concatenate([action, action[:, : length - given]], axis=1)
        flat = self.policy.log_prob(padded.reshape(batch * length, *action.shape[2:]))
        return flat.reshape(batch, length)[:, :given]

    def entropy(self) -> Array:
        """The [B, T] entropies of the policy."""
        return jnp.broadcast_to(self.policy.entropy(), self.values.size).reshape(self.values.shape)

    def loss(
        self,
        chunk: Chunk,
        advantage: Array,
        targets: Array,
        value_weight: float,
        entropy_weight: float | None,
    ) -> tuple[Array, Report]:
        """-advantage log pi(a|s) + value_weight (V - targets)^2 - entropy_weight H, for each step."""
        values, entropy = self.values[:, :-1], self.entropy()[:, :-1]
        chex.assert_equal_shape([values, advantage, targets])
        error, bonus = targets - values, (entropy_weight or 0) * entropy
        loss = value_weight * error**2 - advantage * self.log_prob(chunk.action) - bonus
        metrics = {"value": values, "value_loss": error**2, "entropy": entropy}
        return loss, Report({name: real_mean(each, chunk.weight) for name, each in metrics.items()}, error)


class ActorCritic:
    """Builds an actor-critic network, its Trainer and its Agent.

    A loss calls the network as `net.actor_critic(obs, first, carry)`, and receives `Outputs`.

    Args:
        task: the environment's spaces.
        config: the settings.
        network: replaces the default network, unless it is None.
        objectives: the losses, by name. They train the network named "actor_critic".

    Attributes:
        trainer: the Trainer of that network, for an agent that writes its own update.
    """

    def __init__(
        self,
        task: Task,
        config: ActorCriticConfig,
        network: FeedForward | None,
        objectives: Mapping[str, Objective],
    ) -> None:
        if network is not None and config.memory is not None:
            raise UsageError("A replacement network has no memory, so agent.memory must be none.")
        if getattr(config, "entropy_weight", 0) is None:
            # Without an entropy bonus, a discrete policy becomes deterministic too early. With one, a
            # Gaussian policy's scale would grow without bound.
            weight: Any = {"entropy_weight": 0.0 if isinstance(task.action_space, spaces.Box) else 0.01}
            config = dataclasses.replace(config, **weight)
        self._task, self._config, self._memory = task, config, memory.from_config(config)

        def function(obs: Tree, first: Array, carry: Tree, training: bool) -> Outputs:
            if network is None:
                policy, values, carry = self._default(obs, first, carry)
            else:
                policy, values = self._replaced(network, networks.flat(obs), training)
            return Outputs(
                networks.within_mask(task, networks.flat(obs), policy), values.reshape(first.shape), carry
            )

        nets = {"actor_critic": Network(function, *memory.example(task, self._start))}
        self.trainer = Trainer(nets, objectives, config=config)

    def agent(self, source: Source, update: Callable[..., Any] | None = None) -> Agent:
        """Returns the Agent that learns from `source`, with the normalisation that the settings ask for.

        Its update is one step of the Trainer, unless you give `update(state, chunk, context, key)`.
        """
        step = update or self.trainer.step
        inspect = self.trainer.declare(
            distribution=lambda net, obs, carry: net.actor_critic(*memory.one_step(obs), carry).policy,
            values=lambda net, obs, carry: net.actor_critic(*memory.one_step(obs), carry).values[:, 0],
        )
        agent = Agent(
            sources={"experience": source},
            policy=Policy(self._act, lambda count, key: self._start(count), self._log_prob, inspect=inspect),
            init=self.trainer.init,
            update=lambda state, batches, context, key: step(state, batches["experience"], context, key),
            publish=lambda state: state.nets,
        )
        if self._config.normalise_returns:
            agent = normalise.normalise_returns(agent, self._config.discount)
        if self._config.normalise_observations:
            agent = normalise.normalise_observations(agent, self._task, self._config.normalise_pixels)
        return agent

    def _start(self, count: int) -> Tree:
        """The initial carry: one memory if the body is shared, or else one for each of the two bodies."""
        return tuple(self._memory.start(count) for _ in range(1 if self._config.shared else 2))

    def _default(self, obs: Tree, first: Array, carry: Tree) -> tuple[Any, Array, Tree]:
        config, space = self._config, self._task.observation_space

        def body(carry: Tree, layers: Callable[..., Array]) -> tuple[Array, Tree]:
            x = layers(config, space, networks.flat(obs))
            x, carry = self._memory.unroll(x.reshape(*first.shape, -1), first, carry)
            return networks.flat(x), carry

        features, carry = zip(*map(body, carry, (networks.body, networks.critic_body)), strict=True)
        if config.shared and critic_keys.paths(space):  # The critic then needs layers of its own too.
            x = encoders.with_critic_keys(features[0], space, networks.flat(obs), config.encoder)
            features = (*features, networks.mlp(x, config.hidden, config.activation, config.layer_norm))
        policy = networks.action_distribution(
            self._task.action_space,
            features[0],
            config.log_std,
            config.full_covariance,
            self._task.action_scale,
        )
        return policy, networks.head(features[-1], 1), carry

    def _replaced(self, network: FeedForward, obs: Tree, training: bool) -> tuple[Any, Array]:
        """With critic keys, the policy is that of a second copy of the network, which gets zeros for them."""
        space = self._task.observation_space
        if not (hidden := critic_keys.paths(space, with_state=False)):
            return with_mode(network, training)(obs)
        seen = (
            jnp.zeros_like(pick(obs, path)) if critic_keys.is_within(path, hidden) else pick(obs, path)
            for path, _ in leaves(space)
        )
        policy, _ = with_mode(network, training)(nest(space, seen))
        return policy, networks.for_critic(space, network)(obs, training=training)[1]

    def _act(self, params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> Any:
        net_key, key = jax.random.split(key)
        policy, _, carry = self.trainer.bind(params, net_key).actor_critic(*memory.one_step(obs), carry)
        action = policy.mode() if context.greedy else policy.sample(seed=key)
        return action, carry, {"log_prob": policy.log_prob(action)}

    def _log_prob(self, params: Tree, chunk: Chunk) -> Array:
        return (
            self.trainer.bind(params).actor_critic(chunk.obs, chunk.first, chunk.carry).log_prob(chunk.action)
        )
