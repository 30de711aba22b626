"""A dataset of a policy that acts uniformly at random."""

import gymnasium
import numpy as np


def random_play(env_id: str, episodes: int) -> dict[str, np.ndarray]:
    env, rows = gymnasium.make(env_id), []
    env.action_space.seed(0)
    for episode in range(episodes):
        (obs, _), over = env.reset(seed=episode), False
        while not over:
            following, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
            rows.append((obs, action, reward, terminated, truncated, following))
            obs, over = following, terminated or truncated
    names = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
