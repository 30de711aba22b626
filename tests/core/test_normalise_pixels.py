"""Each pixel of an image is standardised, from the learner's update to the exported policy."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from gymnasium import spaces

import repertory
from repertory import cli
from repertory.agents import ppo
from repertory.core import Chunk, Context, Report, Task, networks, normalise_observations
from repertory.workflows import probes

KEY = jax.random.PRNGKey(0)


@pytest.mark.parametrize(
    ("dtype", "row_bounds"), [(np.uint8, [255]), (np.uint8, [9]), (np.uint8, [255, 2]), (np.float32, [255])]
)
@pytest.mark.parametrize("pixels", [True, False])
def test_what_the_default_encoder_sees(dtype, row_bounds, pixels):
    high = np.resize(row_bounds, (8, 8)).T
    space = spaces.Dict(image=spaces.Box(0, high, (8, 8), dtype), lives=spaces.Box(0, 5, (1,), np.uint8))
    task = Task(observation_space=space, action_space=spaces.Discrete(2))

    def spy(state, batches, context, key):
        return state, Report(
            {"seen": networks.features(space, networks.flat(batches["experience"].obs), "flat")}
        )

    plain = ppo.make_agent(task, ppo.Config(normalise_observations=False, normalise_returns=False))
    agent = normalise_observations(dataclasses.replace(plain, init=lambda key: (), update=spy), task, pixels)
    images = np.random.default_rng(0).integers(0, high + 1, (5, 4, 8, 8)).astype(dtype)
    images[..., 0, 0] = high[0, 0] // 3  # The background.
    ones, flags = np.ones((5, 3), np.float32), np.zeros((5, 4), bool)
    obs = {"image": images, "lives": np.full((5, 4, 1), 4, np.uint8)}
    batches = {"experience": Chunk(obs, flags, ones, ones, flags[:, 1:], (), ones, ())}
    state, first = agent.update(agent.init(KEY), batches, Context(), KEY)
    second = agent.update(state, batches, Context(), KEY)[1]

    scaled = (images / high).reshape(20, 64)
    acted_on = (images[:, :3] / high).reshape(15, 64)
    standardised = (scaled - acted_on.mean(0)) / np.sqrt(acted_on.var(0) + 1e-8)
    for report, expected in (first, scaled), (second, standardised if pixels else scaled):
        np.testing.assert_allclose(report.metrics["seen"], np.c_[expected, np.full(20, 4 / 5)], atol=2e-3)


def aim_from_pixels():
    return probes.AsImages(probes.Aim(), 8)


@pytest.mark.slow
def test_ppo_learns_from_them_and_its_export_and_a_fine_tuned_run_keep_the_statistics(tmp_path):
    agent = {"hidden": [32], "length": 32, "epochs": 4, "learning_rate": 3e-3}
    train = functools.partial(repertory.train, "ppo", aim_from_pixels, launcher="inline")
    first = train(out=tmp_path / "a", steps=6000, config={"agent": agent | {"normalise_pixels": True}})
    assert first.eval_return > -0.15
    assert cli.main(["export", str(tmp_path / "a"), "--out", str(tmp_path / "a.jax")]) == 0
    image = aim_from_pixels().reset(seed=0)[0]
    exported, saved = repertory.load_export(tmp_path / "a.jax"), repertory.load_policy(tmp_path / "a")
    assert np.asarray(exported.call(image[None]))[0] == pytest.approx(saved(image), abs=1e-4)
    assert train(out=tmp_path / "b", steps=512, init_from=first, config={"agent": agent}).eval_return > -0.15
    assert "normalise_pixels = true" in (tmp_path / "b" / "config.toml").read_text()
