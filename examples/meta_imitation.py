"""Meta-imitation: learn a representation on which a few demonstrations are enough to copy a new expert.

A task is an expert who answers x with a sine wave of its own. The agent is shown a few of that expert's
answers, adapts its head to them by gradient steps, and must then answer a new x. The outer gradient goes
through those steps (Finn et al. 2017, arXiv 1709.04905, with only the head adapted).

    python examples/meta_imitation.py
"""

import dataclasses
from typing import Annotated

import gymnasium
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box, Dict

import repertory
from repertory.core import Agent, Dataset, Network, Objective, Policy, Report, Trainer, about

SHOWN = 8


class Experts(gymnasium.Env):
    """Each episode is one question from a new expert. The reward is minus the answer's squared error."""

    observation_space = Dict(
        x=Box(-3, 3, (1,)), shown_x=Box(-3, 3, (SHOWN, 1)), shown_action=Box(-1, 1, (SHOWN, 1))
    )
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        x = self.np_random.uniform(-3, 3, (SHOWN + 1, 1))
        actions = self.np_random.uniform(0.2, 1) * np.sin(x + self.np_random.uniform(0, 2 * np.pi))
        self.answer, self.obs = actions[0], {"x": x[0], "shown_x": x[1:], "shown_action": actions[1:]}
        return self.obs, {}

    def step(self, action):
        return self.obs, -float(np.sum((action - self.answer) ** 2)), True, False, {}


def demonstrations(count):
    env = Experts()
    rows = [(env.reset(seed=seed)[0], env.answer) for seed in range(count)]
    obs, actions = jax.tree.map(lambda *parts: np.stack(parts), *rows)
    return {"observations": obs, "actions": actions, "terminals": np.ones(count)}


@dataclasses.dataclass(frozen=True)
class Config:
    inner_steps: Annotated[int, about("gradient steps on the demonstrations", ge=0)] = 5
    inner_rate: Annotated[float, about("learning rate of the inner gradient steps", gt=0)] = 0.1
    meta: Annotated[bool, about("train through the inner loop; false uses it only when acting")] = True


def answer(config, net, obs, steps):
    """[N, 1] actions, each from a head adapted to that row's demonstrations."""

    def one(shown, shown_action, asked):
        head = net.head()
        for _ in range(steps):
            head -= config.inner_rate * jax.grad(lambda w: jnp.mean((shown @ w - shown_action) ** 2))(head)
        return asked @ head

    return jax.vmap(one)(net.features(obs["shown_x"]), obs["shown_action"], net.features(obs["x"]))


def loss(config, net, target, batch, key):
    obs = jax.tree.map(lambda leaf: leaf[:, 0], batch.obs)
    error = answer(config, net, obs, config.inner_steps if config.meta else 0) - batch.action[:, 0]
    return jnp.sum(error**2, axis=1), Report()


def make_agent(task, config=Config()):
    def features(x):
        return jnp.tanh(hk.nets.MLP([64, 64, 8])(x))

    def head():
        return hk.get_parameter("w", (8, 1), init=hk.initializers.RandomNormal(0.1))

    optimiser = optax.adam(2e-3)
    trainer = Trainer(
        nets={"features": Network(features, task.observation["x"]), "head": Network(head)},
        objectives={"imitation": Objective(loss, trains={"features": optimiser, "head": optimiser})},
        config=config,
    )

    def act(params, carry, obs, context, key):
        return answer(config, trainer.bind(params), obs, config.inner_steps), carry, ()

    return Agent(
        sources={"experts": Dataset(batch=64)},
        policy=Policy(act),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["experts"], context, key),
        publish=lambda state: state.nets,
    )


def error(meta, out=None):
    """The mean squared error, after adapting, on 500 experts that training never saw."""
    settings = {"steps": 2000, "eval_every": 2000, "eval_episodes": 500, "launcher": "inline", "out": out}
    config = {"agent": {"meta": meta}}
    return -repertory.train(
        make_agent, Experts, dataset=demonstrations(3000), config=config, **settings
    ).eval_return


if __name__ == "__main__":
    print(f"Trained through the inner loop: {error(True):.4f}. Without it: {error(False):.4f}.")
