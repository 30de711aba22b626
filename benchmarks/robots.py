"""The tables of "Robots" in docs/benchmarks.md.

    python benchmarks/robots.py critics|students|cheetah|go1 [--seeds 0 1 2] [--out DIR]

`cheetah` and `go1` need Python 3.11 or later. With --out, runs that have finished there are not repeated.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.experimental.functional import FuncEnv
from gymnasium.spaces import Box, Dict
from runs import evaluation, print_row, repertory, run_table, steps_to_reach, train

GO1, GO1_STEPS = "Go1JoystickFlatTerrain-v1", 4_000_000


class Courier(FuncEnv):
    """Steers a point to a goal in 10 steps. Each costs the distance left, and pays the episode's hidden fee.

    The fee has a standard deviation of `fee_scale`, and the cost of random play one of about 0.5.
    """

    action_space, fee_scale, shows_fee = Box(-1, 1, (2,)), 3.0, True

    def __init__(self, **options: Any) -> None:
        super().__init__(options)
        keys = {"state": 5, "privileged_state": 1} if self.shows_fee else {"state": 5}
        self.observation_space = Dict({key: Box(-np.inf, np.inf, (size,)) for key, size in keys.items()})

    def initial(self, rng: Any, params: Any = None) -> Any:
        places, fee = jax.random.split(rng)
        position, goal = jax.random.uniform(places, (2, 2), minval=-1)
        return {"position": position, "goal": goal, "time": 0, "fee": jax.random.normal(fee, (1,))}

    def transition(self, state: Any, action: Any, rng: Any, params: Any = None) -> Any:
        return {**state, "position": state["position"] + 0.3 * action, "time": state["time"] + 1}

    def observation(self, state: Any, rng: Any, params: Any = None) -> Any:
        own = jnp.hstack([state["position"], state["goal"], state["time"] / 5 - 1])
        return {"state": own, "privileged_state": state["fee"]} if self.shows_fee else {"state": own}

    def reward(self, state: Any, action: Any, after: Any, rng: Any, params: Any = None) -> Any:
        return self.fee_scale * state["fee"][0] - jnp.linalg.norm(after["goal"] - after["position"])

    def terminal(self, state: Any, rng: Any, params: Any = None) -> Any:
        return state["time"] == 10


def cartpole_with_privileged_velocities() -> gymnasium.Env:
    space = Dict(dict.fromkeys(["state", "privileged_state"], Box(-np.inf, np.inf, (2,))))
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda obs: {"state": obs[::2], "privileged_state": obs[1::2]}, space
    )


class WithoutPrivilegedState(gymnasium.vector.VectorObservationWrapper):
    def __init__(self, env: gymnasium.vector.VectorEnv) -> None:
        super().__init__(env)
        self.single_observation_space = Dict(state=env.single_observation_space["state"])
        self.observation_space = Dict(state=env.observation_space["state"])

    def observations(self, observations: Any) -> Any:
        return {"state": observations["state"]}


def critics(root: Path, seeds: Sequence[int]) -> None:
    """Evaluations are without the fee, whose mean is 0 and which no action changes."""
    print_row("agent", "the critic", "steps to a return of -3, for each seed")
    for agent, steps, flags in (
        ("ppo", 400_000, []),
        ("sac", 40_000, ["--agent.hidden", "64,64", "--agent.batch", 128]),
    ):
        for shows_fee in (True, False):
            kwargs, needed = {"shows_fee": shows_fee}, []
            words = ["--env-kwargs", json.dumps(kwargs), "--eval-episodes", 256, "--eval-every", steps // 200]
            words += ["--eval-env-kwargs", json.dumps({**kwargs, "fee_scale": 0}), "--stop-at-return", -3]
            for seed in seeds:
                out = root / f"{agent}-{shows_fee}-{seed}"
                train(out, agent, f"{__file__}:Courier", steps, seed, *words, *flags)
                needed.append(steps_to_reach(out, -3))
            print_row(agent, "sees the fee" if shows_fee else "does not", "; ".join(needed))


def students(root: Path, seeds: Sequence[int]) -> None:
    env = f"{__file__}:cartpole_with_privileged_velocities"
    print_row("seed", "teacher", "student with an LSTM", "student with no memory")
    for seed in seeds:
        teacher = root / f"teacher-{seed}"
        scores = [evaluation(teacher, "ppo", env, 100_000, seed, "--critic-keys", "none")]
        for memory in ("lstm", "none"):
            flags = "--teacher", teacher, "--agent.memory", memory
            scores.append(evaluation(root / f"{memory}-{seed}", "dagger", env, 200_000, seed, *flags))
        print_row(seed, *(f"{each['mean_return']:.0f}" for each in scores))


def cheetah(root: Path, seeds: Sequence[int]) -> None:
    print_row("seed", "steps to a return of 500")
    for seed in seeds:
        flags = "--eval-episodes", 10, "--eval-every", 100_000, "--stop-at-return", 500
        train(out := root / f"cheetah-{seed}", "flash-sac", "playground/CheetahRun", 2_000_000, seed, *flags)
        print_row(seed, steps_to_reach(out, 500))


def go1(root: Path, seeds: Sequence[int]) -> None:
    """The second half of each run is a resume, with half as many updates."""
    print_row("seed", "privileged_state", "return at half of the steps", "at the end")
    for name, flags in {"kept": [], "removed": ["--wrapper", f"{__file__}:WithoutPrivilegedState"]}.items():
        for seed in seeds:
            out = root / f"go1-{name}-{seed}"
            half = evaluation(out, "flash-sac", f"envpool/{GO1}", GO1_STEPS // 2, seed, *flags, episodes=50)
            repertory("resume", out, "--steps", GO1_STEPS, "--agent.replay-ratio", 0.05)
            whole = json.loads(repertory("eval", out, "--episodes", 50, "--seed", seed, "--json"))
            print_row(seed, name, *(f"{each['mean_return']:.1f}" for each in (half, whole)))


if __name__ == "__main__":
    run_table(__doc__, critics, students, cheetah, go1)
