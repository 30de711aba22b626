"""The tables of "Pixels" and "Speed on images" in docs/benchmarks.md.

    python benchmarks/pixels.py minatar|control|pong|rates [--seeds 0 1 2] [--out DIR]

With --out, runs that have finished there are not repeated. Run `rates` on an idle machine.
"""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import speed
from gymnasium.spaces import Box
from measuring import FIRST, measure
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


COURIER = f"{__file__}:CourierFromPixels"
# The agent, the environment and the steps of each timed run. Learning starts after 1,000 steps.
TIMED = [
    *((agent, "ALE/Pong-v5", 10_240) for agent in ("ppo", "impala")),
    ("pqn", "ALE/Pong-v5", 16_384),
    *((agent, "ALE/Pong-v5", 4_000) for agent in ("dqn", "dqn+drq")),
    ("btr", "ALE/Pong-v5", 1_400),
    ("btr", "gymnax/Breakout-MinAtar", 30_000),
    *((agent, COURIER, 2_000) for agent in ("sac", "sac+drq")),
]


def minatar(root: Path, seeds: Sequence[int]) -> None:
    print_row("game", "agent", "each seed's return")
    for game in "Breakout", "Asterix":
        for agent in "btr", "dqn":
            env = f"gymnax/{game}-MinAtar"
            scores = (evaluation(root / f"{game}-{agent}-{seed}", agent, env, 10**6, seed) for seed in seeds)
            print_row(game, agent, ", ".join(f"{each['mean_return']:.1f}" for each in scores))


def control(root: Path, seeds: Sequence[int]) -> None:
    """Random play returns about -11, and the best policy about -1."""
    print_row("batch", "agent", "steps to a return of -4, for each seed")
    flags = "--agent.discount", 0.8, "--eval-episodes", 64, "--eval-every", 500, "--stop-at-return", -4
    for batch, steps in (128, 20_000), (32, 30_000):
        for agent in "sac+drq", "sac":
            runs = {seed: root / f"{agent}-{batch}-{seed}" for seed in seeds}
            for seed, out in runs.items():
                train(out, agent, COURIER, steps, seed, "--agent.batch", batch, *flags)
            print_row(batch, agent, "; ".join(steps_to_reach(out, -4) for out in runs.values()))


def pong(root: Path, seeds: Sequence[int]) -> None:
    """The preset, with its own budget. A run stops at 17, and is then scored on other episodes."""
    print_row(
        "seed", "steps to a return of 15", "steps in all", "minutes", "final return", "its standard error"
    )
    flags = "--eval-episodes", 5, "--eval-every", 100_000, "--stop-at-return", 17
    for seed in seeds:
        end = evaluation(out := root / f"pong-{seed}", "ppo", "ALE/Pong-v5", 10**7, seed, *flags, episodes=30)
        totals = f"{end['env_steps']:,}", round(end["seconds"] / 60)
        error = end["std_return"] / (end["episodes"] - 1) ** 0.5
        print_row(seed, steps_to_reach(out, 15), *totals, f"{end['mean_return']:.1f}", f"{error:.1f}")


def rates(root: Path, seeds: Sequence[int]) -> None:
    """Each agent's preset, with a short warm-up and an empty compilation cache."""
    figures = {
        "steps_per_second": ",.0f",
        "updates_per_second": ".3g",
        FIRST: ".0f",
        "shared_gigabytes": ".1f",
    }
    print_row("agent", "environment", "steps/s", "updates/s", "seconds to the first update", "GB")
    for agent, env, steps in TIMED:
        warm_up = () if agent in ("ppo", "impala", "pqn") else ("--agent.warmup", 1_000)
        runs = []
        for seed in seeds:
            with tempfile.TemporaryDirectory() as cache:
                command = speed.train(agent, env, seed, "--steps", steps, "--eval-episodes", 0, *warm_up)
                runs.append(measure(command, Path(cache)))
        medians = (
            format(statistics.median(run[name] for run in runs), form) for name, form in figures.items()
        )
        print_row(agent, env.rpartition(":")[2], *medians)


if __name__ == "__main__":
    run_table(__doc__, minatar, control, pong, rates)
