"""The tables of "Pixels" in docs/benchmarks.md.

    python benchmarks/pixels.py minatar|control|pong [--seeds 0 1 2] [--out DIR]

With --out, runs that have finished there are not repeated.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from robots import Courier
from runs import evaluation, print_row, run_table, steps_to_reach, train


class CourierFromPixels(Courier):
    """With no fee. The point is a red disc on a grey ground of 64 x 64 pixels, and its goal a green one."""

    fee_scale = 0.0

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = Box(0, 255, (64, 64, 3), np.uint8)

    def transition(self, state: Any, action: Any, rng: Any, params: Any = None) -> Any:
        moved = super().transition(state, action, rng)
        return {**moved, "position": jnp.clip(moved["position"], -1, 1)}

    def observation(self, state: Any, rng: Any, params: Any = None) -> Any:
        pixels = np.stack(np.meshgrid(*[np.linspace(-1.4, 1.4, 64)] * 2), axis=2)
        discs = [jnp.linalg.norm(pixels - state[name], axis=2) < 0.2 for name in ("position", "goal")]
        return jnp.where(jnp.stack([*discs, discs[0] & False], axis=2), 255, 40).astype(np.uint8)


def minatar(root: Path, seeds: Sequence[int]) -> None:
    print_row("game", "agent", "each seed's return")
    for game in "Breakout", "Asterix":
        for agent in "btr", "dqn":
            env = f"gymnax/{game}-MinAtar"
            scores = (evaluation(root / f"{game}-{agent}-{seed}", agent, env, 10**6, seed) for seed in seeds)
            print_row(game, agent, ", ".join(f"{each['mean_return']:.1f}" for each in scores))


def control(root: Path, seeds: Sequence[int]) -> None:
    """Random play returns about -11, and the best policy about -1."""
    print_row("agent", "steps to a return of -5, for each seed")
    flags = "--agent.batch", 32, "--agent.discount", 0.8
    flags += "--eval-episodes", 64, "--eval-every", 500, "--stop-at-return", -5
    for agent in "sac+drq", "sac":
        for seed in seeds:
            train(root / f"{agent}-{seed}", agent, f"{__file__}:CourierFromPixels", 20_000, seed, *flags)
        print_row(agent, "; ".join(steps_to_reach(root / f"{agent}-{seed}", -5) for seed in seeds))


def pong(root: Path, seeds: Sequence[int]) -> None:
    """The preset, with its own budget. A run stops at 17, and is then scored on other episodes."""
    print_row("seed", "steps to a return of 15", "steps in all", "minutes", "final return")
    flags = "--eval-episodes", 5, "--eval-every", 100_000, "--stop-at-return", 17
    for seed in seeds:
        end = evaluation(out := root / f"pong-{seed}", "ppo", "ALE/Pong-v5", 10**7, seed, *flags, episodes=30)
        totals = f"{end['env_steps']:,}", round(end["seconds"] / 60)
        print_row(seed, steps_to_reach(out, 15), *totals, f"{end['mean_return']:.1f}")


if __name__ == "__main__":
    run_table(__doc__, minatar, control, pong)
