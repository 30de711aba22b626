"""What the Q-learning agents share: the output head, noisy layers, and epsilon-greedy exploration."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from repertory.core import modes, nets, networks
from repertory.core.agent import Agent, Context, Policy
from repertory.core.chunk import Array, Tree
from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.sources import Source
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Target, Trainer

__all__ = [
    "Dueling",
    "EpsilonConfig",
    "EpsilonEnd",
    "NoisyLinear",
    "action_values",
    "assemble",
    "epsilon_greedy",
    "mean_values",
    "noisy_head",
    "q_head",
]

Dueling = Annotated[bool, about("use a dueling head: separate state value and advantages")]
"""Whether the Q-network has a dueling head, for `q_head`."""
EpsilonEnd = Annotated[float, about("final probability of a random action", ge=0, le=1)]
"""The epsilon at which its decay ends."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpsilonConfig:
    """The settings that `epsilon_greedy` reads."""

    epsilon_start: Annotated[float, about("initial probability of a random action", ge=0, le=1)] = 1.0
    epsilon_end: EpsilonEnd = 0.05
    epsilon_fraction: Annotated[float, about("fraction of the run over which epsilon decays", gt=0, le=1)] = (
        0.15
    )
    epsilon_per_env: Annotated[
        bool, about("give each env a fixed epsilon, from 0.4 to 0.4^8 as in Ape-X, with no decay")
    ] = False


def q_head(x: Array, actions: int, dueling: bool, copies: int = 1) -> Array:
    """[N, copies, actions] Q-values from [N, F] features. The copies serve as quantiles, for example."""
    q = networks.head(x, copies * actions, 0.5).reshape(len(x), copies, actions)
    return networks.head(x, copies, 0.5)[..., None] + q - q.mean(axis=2, keepdims=True) if dueling else q


class NoisyLinear(hk.Linear):
    """A layer with factorised Gaussian noise on its weights (Fortunato et al. 2018, arXiv 1706.10295).

    Each call draws new noise, which all of its rows share. In a greedy policy there is none.
    """

    def __init__(self, size: int, sigma: float = 0.5, name: str | None = None) -> None:
        super().__init__(size, name=name)
        self._sigma = sigma

    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        shapes, bound = {"w": (x.shape[-1], self.output_size), "b": (self.output_size,)}, x.shape[-1] ** -0.5
        mean, scale = (
            hk.initializers.RandomUniform(-bound, bound),
            hk.initializers.Constant(self._sigma * bound),
        )
        w, b = (hk.get_parameter(name, shape, init=mean) for name, shape in shapes.items())
        w_sigma, b_sigma = (
            hk.get_parameter(f"{name}_sigma", shape, init=scale) for name, shape in shapes.items()
        )
        if modes.GREEDY.get():
            return x @ w + b
        normal = jax.random.normal(hk.next_rng_key(), (sum(w.shape),), w.dtype)
        inputs, outputs = jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [len(w)])
        return x @ (w + w_sigma * jnp.outer(inputs, outputs)) + b + b_sigma * outputs


def noisy_head(x: Array, actions: int, hidden: Sequence[int], copies: int = 1, sigma: float = 0.5) -> Array:
    """Rainbow's head, from [N, F] features to [N, copies, actions]: dueling streams of noisy layers."""

    def stream(x: Array, outputs: int) -> Array:
        for width in hidden:
            x = jax.nn.relu(NoisyLinear(width, sigma)(x))
        return NoisyLinear(copies * outputs, sigma)(x).reshape(len(x), copies, outputs)

    advantages = stream(x, actions)
    return stream(x, 1) + advantages - advantages.mean(axis=2, keepdims=True)


def mean_values(output: Any) -> Array:
    """The [N, actions] values to act by: those themselves, the mean of [N, K, actions], or a field `q`."""
    q = getattr(output, "q", output)
    return jnp.mean(q, axis=1) if q.ndim == 3 else q


def action_values(task: Task, obs: Tree, q: Any, copies: bool = False) -> Any:
    """Checks that a network has given [N, actions] values, and forbids the masked-out actions among them.

    With `copies`, the values may also be [N, K, actions], or a named tuple with the field `q`.
    """
    if copies and hasattr(q, "q"):
        return q._replace(q=action_values(task, obs, q.q))
    if q.ndim not in (2, 2 + copies) or q.shape[-1] != task.action_space.n:
        count = task.action_space.n
        raise UsageError(
            f"The Q-network gives values of shape {q.shape}. For N observations and {count} actions, it must "
            f"give [N, {count}]" + f" or [N, K, {count}]" * copies + "."
        )
    return networks.forbid(task, obs, q)


def epsilon_greedy(config: EpsilonConfig, q: Array, context: Context, key: Array) -> Array:
    """Chooses an epsilon-greedy action for each row of [N, actions] values, and never a masked-out one."""
    if context.greedy:
        return jnp.argmax(q, axis=1)
    fallen = jnp.minimum(context.progress / config.epsilon_fraction, 1.0)
    epsilon = config.epsilon_start + fallen * (config.epsilon_end - config.epsilon_start)
    if config.epsilon_per_env:
        epsilon = 0.4 ** (1 + 7 * context.rank)
    noise = jax.random.uniform(key, (len(q), 1 + q.shape[1]))
    at_random = jnp.argmax(jnp.where(q > networks.FORBIDDEN / 2, noise[:, 1:], -1), axis=1)
    return jnp.where(noise[:, 0] < epsilon, at_random, jnp.argmax(q, axis=1))


def assemble(
    task: Task,
    config: Any,
    network: Callable[..., Any],
    loss: Loss,
    optimiser: optax.GradientTransformation,
    target: Target,
    source: Source,
) -> Agent:
    """An epsilon-greedy agent with one network, `q`, which has a target network and no memory.

    `network` gives anything that `mean_values` takes. `config` is an EpsilonConfig, and goes to the loss.
    """

    def masked(obs: Tree, training: bool) -> Any:
        return action_values(task, obs, nets.with_mode(network, training)(obs), copies=True)

    trainer = Trainer(
        nets={"q": nets.Network(masked, task.observation)},
        objectives={"q": Objective(loss, trains={"q": optimiser})},
        targets={"q": target},
        config=config,
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, key = jax.random.split(key)
        return (
            epsilon_greedy(config, mean_values(trainer.bind(params, net_key).q(obs)), context, key),
            carry,
            (),
        )

    return Agent(
        sources={"experience": source},
        policy=Policy(act, inspect=trainer.declare(q_values=lambda net, obs, carry: mean_values(net.q(obs)))),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["experience"], context, key),
        publish=lambda state: state.nets,
    )
