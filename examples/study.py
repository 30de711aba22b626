"""A whole study: an environment, a changed loss, a tuned setting, five seeds, a figure and an ONNX file.

It needs the extras tune and onnx. Stop it at any time, and run it again to go on.
"""

import functools

import gymnasium
import jax.numpy as jnp
import numpy as np

import repertory
from repertory.agents import dqn
from repertory.core import Report, n_step


class Grid(gymnasium.Env):
    """Walk to a goal on a grid of 7 by 7, within 20 steps. Only arriving is rewarded."""

    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.places, self.steps = self.np_random.integers(-3, 4, (2, 2)), 0
        return np.float32(self.places.ravel() / 3), {}

    def step(self, action):
        self.places[0] = np.clip(self.places[0] + [(1, 0), (-1, 0), (0, 1), (0, -1)][action], -3, 3)
        self.steps, arrived = self.steps + 1, bool((self.places[0] == self.places[1]).all())
        info = {"is_success": arrived}
        return np.float32(self.places.ravel() / 3), float(arrived), arrived, self.steps == 20, info


def advantage_loss(config, net, target, batch, key):
    """Advantage learning (Bellemare et al. 2016): an action that is not greedy gets a lower target."""
    step, rows = n_step(batch, config.discount), jnp.arange(len(batch.reward))
    q_target = target.q(step.obs)
    gap = q_target.max(1) - q_target[rows, step.action]
    goal = step.reward + step.discount * target.q(step.next_obs).max(1) - 0.5 * gap
    error = goal - net.q(step.obs)[rows, step.action]
    return error**2 / 2, Report(error=error)


AGENTS = {"DQN": dqn.make_agent, "Advantage learning": functools.partial(dqn.make_agent, loss=advantage_loss)}
SETTINGS = {"steps": 6000, "eval_episodes": 100, "launcher": "inline", "agent.discount": 0.9, "jobs": 2}

if __name__ == "__main__":
    for name, agent in AGENTS.items():  # Both get the same search, on a seed that the comparison leaves out.
        search, out = {"agent.learning_rate": "1e-4:1e-2:log"}, f"runs/tuning/{name}"
        best = repertory.tune(agent, Grid, trials=6, search=search, seed=100, out=out, **SETTINGS)
        runs = repertory.sweep(agent, Grid, seeds=5, config=best, out=f"runs/{name}", **SETTINGS)
    repertory.report(
        [f"runs/{name}" for name in AGENTS], "success.pdf", metric="eval_success", label=[*AGENTS]
    )
    repertory.export(max(runs, key=lambda run: run.eval_return).out, "policy.onnx", agent=agent)
