"""Random network distillation: an add-on that rewards any agent for reaching novel observations.

Burda et al. 2019 (arXiv 1810.12894).
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from repertory.core import networks
from repertory.core.agent import Agent, Context, Report, datasets, main_source
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import Hidden, LearningRate, about
from repertory.core.errors import UsageError
from repertory.core.nets import Network
from repertory.core.normalise import Moments
from repertory.core.returns import real_mean
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Trainer

__all__ = ["Config", "add_on", "prediction_loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """RND's settings. They are listed beside the wrapped agent's own."""

    rnd_weight: Annotated[
        float, about("scale of the bonus, after the prediction error is divided by its running RMS", ge=0)
    ] = 0.1
    rnd_hidden: Hidden = (64, 64)
    rnd_learning_rate: LearningRate = 1e-4


class _State(NamedTuple):
    inner: Tree
    predictor: Tree
    inputs: Moments
    errors: Moments


def prediction_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """The squared gap between the predictor and the fixed network, at each step's next observation.

    Here `batch.obs` is flat and standardised. The Report's error becomes the bonus.
    """
    gap = networks.over_time(lambda x: net.predictor(x) - net.fixed(x), batch.obs[:, 1:])
    error = jnp.mean(gap**2, axis=2)
    return error, Report(error=error)


def add_on(
    agent: Agent,
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = prediction_loss,
    network: Callable[[Array], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """Adds a novelty bonus to every reward. The learner computes it, so replayed steps get a fresh one.

    Args:
        agent: any agent that explores. It acts and is evaluated as before.
        task: the environment's spaces.
        config: the settings.
        loss: replaces `prediction_loss`.
        network: a haiku function from [N, F] inputs to [N, any] outputs, for both of the networks.
        optimiser: replaces the predictor's Adam.
    """
    name, _ = main_source(agent)
    if datasets(agent):
        raise UsageError(
            "+rnd cannot wrap an agent that reads a dataset. With +gail, +airl or +rlpd, put +rnd first."
        )

    def flatten(obs: Tree) -> Array:
        return networks.features(task.observation_space, obs, "flat")

    def default(x: Array) -> Array:
        return networks.head(networks.mlp(x, config.rnd_hidden), 32)

    size = jax.eval_shape(flatten, task.observation).shape[1]
    both = Network(network or default, np.zeros((1, size), np.float32))
    if network:
        both.require_random_weights("RND's predictor must differ from its fixed network, or no bonus arises.")
    trainer = Trainer(
        nets=dict.fromkeys(["predictor", "fixed"], both),
        objectives={"rnd": Objective(loss, {"predictor": optimiser or optax.adam(config.rnd_learning_rate)})},
        config=config,
    )

    def init(key: Array) -> _State:
        inner_key, key = jax.random.split(key)
        return _State(agent.init(inner_key), trainer.init(key), Moments.start((size,)), Moments.start())

    def update(
        state: _State, batches: Mapping[str, Chunk], context: Context, key: Array
    ) -> tuple[_State, Report]:
        chunk, (inner_key, key) = batches[name], jax.random.split(key)
        x, real = networks.over_time(flatten, chunk.obs), chunk.weight > 0
        inputs = state.inputs.add(x[:, 1:], real)
        standardised = chunk._replace(obs=jnp.clip(inputs.scale(x - inputs.mean), -5, 5))
        predictor, own = trainer.step(state.predictor, standardised, context, key)
        assert own.error is not None, "RND's loss must report its error, which becomes the bonus."
        errors = state.errors.add(own.error, real)
        bonus = config.rnd_weight * own.error / jnp.sqrt(errors.variance + errors.mean**2 + 1e-12)
        with_bonus = {**batches, name: chunk._replace(reward=chunk.reward + bonus)}
        inner, report = agent.update(state.inner, with_bonus, context, inner_key)
        metrics = {**report.metrics, **own.metrics, "rnd/bonus": real_mean(bonus, chunk.weight)}
        return _State(inner, predictor, inputs, errors), Report(metrics, report.error)

    return dataclasses.replace(
        agent, init=init, update=update, publish=lambda state: agent.publish(state.inner)
    )
