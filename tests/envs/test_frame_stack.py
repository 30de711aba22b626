"""Stacked frames, as Atari has them."""

import importlib.util

import envs
import gymnasium
import harness
import numpy as np
import pytest
from gymnasium import spaces

import repertory
from repertory.loops.actor import Rollout
from repertory.runtime.nodes import Node


@pytest.mark.parametrize("pack", [pytest.param(1, marks=pytest.mark.slow), 5])
def test_stacked_frames_are_stored_once_and_come_back_as_the_env_showed_them(pack):
    stack = lambda: gymnasium.wrappers.FrameStackObservation(envs.Counting(), 4)  # noqa: E731
    config = {"agent.pack": pack, "envs_per_actor": 1, **harness.SMALL}
    experiment = harness.experiment("dqn", stack, **config)
    rollout, layout = Rollout(experiment.actor_setup, Node("actor")), experiment.items
    items = layout.chunk(np.concatenate([rollout.gather(experiment.params.zeros(), 0) for _ in range(8)]))
    assert items.obs.shape == (8, experiment.plan.span + 4, 2)
    env, over, shown = stack(), True, []
    for _ in range(8 * pack + 3):
        obs, *rest = env.reset(seed=0) if over else env.step(0)
        over = len(rest) > 1 and (rest[1] or rest[2])
        shown.append(obs[:, 1])
    for k in range(pack):
        rows = (np.arange(8) * pack + k)[:, None] + np.arange(4)
        np.testing.assert_array_equal(
            layout.window(items, np.full(8, k), np.ones(8)).obs[..., 1], np.array(shown)[rows]
        )


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("ale_py") is None, reason="needs the extra atari")
@pytest.mark.parametrize(
    ("agent", "config"), [("dqn", {"warmup": 100, "batch": 8}), ("impala", {"rollouts": 2})]
)
def test_atari_runs_with_standard_preprocessing(agent, config, tmp_path):
    options = {"steps": 200, "envs_per_actor": 1, "eval_episodes": 0, "config": {"agent": config}}
    assert repertory.train(agent, "ALE/Pong-v5", launcher="inline", out=tmp_path, **options).updates > 0
    assert repertory.load_policy(tmp_path).observation_space == spaces.Box(0, 255, (4, 84, 84), np.uint8)
