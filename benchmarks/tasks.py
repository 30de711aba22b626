"""Benchmark tasks that have no Gymnasium id of their own."""

import time
from typing import Any

import gymnasium
import numpy as np


def cartpole_without_velocities() -> gymnasium.Env:
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs[::2], space)


def deep_sea(seed: int, size: int = 14) -> Any:
    """Only going right every time pays, and each such step costs a little. All copies share one map."""
    from bsuite.environments.deep_sea import DeepSea

    return DeepSea(size=size, seed=seed, mapping_seed=42)


def minatar_breakout() -> gymnasium.Env:
    """With all six actions and sticky actions, as in the published scores."""
    from minatar.gym import BaseEnv

    return BaseEnv("breakout")


class BitFlip(gymnasium.Env):
    """The task of the HER paper. Each action flips one bit, and a step costs 1 unless it reaches the goal."""

    def __init__(self, bits: int) -> None:
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gymnasium.spaces.Dict(
            {key: gymnasium.spaces.MultiBinary(bits) for key in keys}
        )
        self.action_space, self._bits = gymnasium.spaces.Discrete(bits), bits

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return np.all(achieved_goal == desired_goal, axis=-1) - 1.0

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return np.all(achieved_goal == desired_goal, axis=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._state, self._goal = self.np_random.integers(2, size=(2, self._bits), dtype=np.int8)
        return self._observe(), {}

    def step(self, action: int) -> Any:
        self._state[action] ^= 1
        is_there = bool(self.compute_terminated(self._state, self._goal, {}))
        return self._observe(), is_there - 1.0, is_there, False, {"is_success": is_there}

    def _observe(self) -> dict[str, np.ndarray]:
        state = self._state.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": self._goal}


def bit_flip(bits: int = 15) -> gymnasium.Env:
    return gymnasium.wrappers.TimeLimit(BitFlip(bits), bits)


def pendulum_reversed() -> gymnasium.Env:
    """Pays for what Pendulum punishes, so that its expert is a deliberately bad teacher."""
    return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: -float(reward))


def paced_cartpole(seconds: float = 0.002) -> gymnasium.Env:
    """CartPole, with a sleep in every step."""
    return gymnasium.wrappers.TransformReward(
        gymnasium.make("CartPole-v1"), lambda r: time.sleep(seconds) or r
    )


def cartpole_batch(num_envs: int) -> gymnasium.vector.VectorEnv:
    """Gymnasium's own vectorised CartPole, which steps all copies in a few NumPy calls."""
    return gymnasium.make_vec("CartPole-v1", num_envs, "vector_entry_point")


class Noise(gymnasium.Env):
    """Atari's frames and actions, with no emulator."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._steps = 0
        return self.observation_space.sample(), {}

    def step(self, action: int) -> Any:
        self._steps += 1
        return self.observation_space.sample(), float(action == 0), False, self._steps == 100, {}


def noise_frames() -> gymnasium.Env:
    return gymnasium.wrappers.FrameStackObservation(Noise(), 4)


def silenced_speaker_listener() -> Any:
    """MPE's speaker and listener, in which the speaker always says the same word, whatever it chooses."""
    from mpe2 import simple_speaker_listener_v4
    from pettingzoo.utils import BaseParallelWrapper

    class Silenced(BaseParallelWrapper):
        def step(self, actions: dict[str, Any]) -> Any:
            return super().step({**actions, "speaker_0": 0})

    return Silenced(simple_speaker_listener_v4.parallel_env())


def _failing_on_illegal_moves(game: Any) -> Any:
    """PettingZoo would only end the game with a loss, and so an illegal move could go unnoticed."""
    from pettingzoo.utils import BaseWrapper

    class Strict(BaseWrapper):
        def step(self, action: Any) -> None:
            if action is not None and not self.observe(self.agent_selection)["action_mask"][action]:
                raise ValueError(f"{action} is an illegal move.")
            super().step(action)

    return Strict(game)


def tic_tac_toe() -> Any:
    from pettingzoo.classic import tictactoe_v3

    return _failing_on_illegal_moves(tictactoe_v3.env())


def connect_four() -> Any:
    from pettingzoo.classic import connect_four_v3

    return _failing_on_illegal_moves(connect_four_v3.env())
