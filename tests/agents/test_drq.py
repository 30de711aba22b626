"""Random shifts, the encoder that an actor shares with its critic, and the presets for images."""

import dataclasses
import functools

import gymnasium
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import repertory
from repertory import cli
from repertory.agents import dqn, drq, sac
from repertory.core import Chunk, Context, Report, Task
from repertory.job import agent_lookup
from repertory.settings import settings_file
from repertory.workflows import probes

KEY = jax.random.PRNGKey(0)


def chunk_of(obs, action=0.0, carry=()):
    batch, length = jax.tree.leaves(obs)[0].shape[:2]
    ones, flags = np.ones((batch, length - 1), np.float32), np.zeros((batch, length), bool)
    return Chunk(obs, flags, action * ones[..., None], ones, flags[:, 1:], (), ones, carry)


def test_a_shift_moves_the_image_and_repeats_its_edge():
    moved = drq.shifted(jnp.arange(9).reshape(1, 3, 3), (1, 2), jnp.array([1, -1]), 2)
    assert moved[0].tolist() == [[1, 2, 2], [1, 2, 2], [4, 5, 5]]


@pytest.mark.parametrize("shape", [(42, 42), (42, 42, 3), (3, 42, 42), (2, 42, 42, 3)])
@pytest.mark.parametrize("carry", [(), np.zeros(200)], ids=["no memory", "memory"])
def test_all_of_an_images_frames_move_together_and_vectors_stay(shape, carry):
    space = spaces.Dict(image=spaces.Box(0, 255, shape, np.uint8), speed=spaces.Box(0, 1, (9,)))
    task = Task(observation_space=space, action_space=spaces.Discrete(2))
    spy = dataclasses.replace(dqn.make_agent(task), update=lambda state, batches, *_: (batches, Report()))
    images, speeds = np.zeros((200, 2, *shape), np.uint8), np.tile(np.arange(9.0), (200, 2, 1))
    images[(..., *(20 if side == 42 else slice(None) for side in shape))] = 1
    batches = {"experience": chunk_of({"image": images, "speed": speeds}, carry=carry)}
    seen = jax.jit(drq.add_on(spy, task).update)(None, batches, Context(), KEY)[0]["experience"].obs
    others = tuple(2 + axis for axis, side in enumerate(shape) if side != 42)
    *_, rows, columns = np.nonzero(np.min(seen["image"], others))
    places = np.stack([rows, columns], 1).reshape(200, 2, 2) - 20
    assert len(np.unique(places.reshape(-1, 2), axis=0)) == 25 and abs(places).max() == 2
    assert np.array_equal(places[:, 0], places[:, 1]) == bool(len(carry))
    assert np.array_equal(seen["speed"], speeds)


@pytest.mark.parametrize(
    ("agent", "message"), [("ppo+drq", "learns from replay"), ("dqn+drq", "needs an image")]
)
def test_what_it_cannot_serve_is_refused(agent, message):
    with pytest.raises(ValueError, match=message):
        harness.prepare(agent, "CartPole-v1")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "td3"])
def test_only_the_critic_trains_the_one_encoder(name):
    image = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    task = Task(observation_space=image, action_space=spaces.Box(-1, 1, (1,)))
    factory = agent_lookup.find_agent(f"{name}+drq")
    agent = factory(task, dataclasses.replace(agent_lookup.default_config(factory), hidden=(8,)))
    state = agent.init(KEY)
    assert [net for net in state.nets if "conv" in str(list(state.nets[net].params))] == ["encoder"]
    assert [each for each, nets in state.optimisers.items() if "encoder" in nets] == ["critic"]
    batch = chunk_of(np.random.default_rng(0).integers(256, size=(4, 2, 8, 8, 3), dtype=np.uint8))
    after, _ = jax.jit(agent.update)(state, {"experience": batch}, Context(), KEY)
    kernels = (agent.publish(each)["encoder"].params["conv2_d"]["w"] for each in (state, after))
    assert not np.allclose(*kernels)
    assert "encoder" not in sac.make_agent(task).init(KEY).nets


def aim_from_pixels():
    probe = probes.AsImages(probes.Aim(), 8)
    parts = spaces.Dict(camera=probe.observation_space, privileged_state=spaces.Box(0, 1, (1,)))
    return gymnasium.wrappers.TransformObservation(
        probe, lambda image: {"camera": image, "privileged_state": np.zeros(1)}, parts
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "td3"])
def test_it_learns_from_pixels_and_is_resumed_exported_and_fine_tuned(name, tmp_path):
    agent = {"hidden": [32], "batch": 32, "warmup": 300, "learning_rate": 3e-3}
    train = functools.partial(repertory.train, f"{name}+drq", aim_from_pixels, launcher="inline")
    assert train(out=tmp_path / "a", steps=2500, config={"agent": agent}).eval_return > -0.15
    assert repertory.resume(tmp_path / "a", env=aim_from_pixels, steps=2600).eval_return > -0.15
    assert cli.main(["export", str(tmp_path / "a"), "--out", str(tmp_path / "a.jax")]) == 0
    assert repertory.load_agent(tmp_path / "a").values(aim_from_pixels().reset()[0]) > -1
    tuned = train(out=tmp_path / "b", steps=400, init_from=tmp_path / "a", config={"agent": agent})
    assert tuned.eval_return > -0.15


@pytest.mark.slow
def test_check_shows_images_to_an_agent_that_needs_them(capsys):
    assert cli.main(["check", "dqn+drq"]) == 0
    assert capsys.readouterr().out.count("ok    ") == 4


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "impala", "pqn", "dqn", "r2d2", "btr"])
def test_each_atari_preset_builds(agent):
    small = {"agent.capacity": 20_000, "agent.warmup": 1000} if agent in ("dqn", "r2d2", "btr") else {}
    job = harness.prepare(agent, "ALE/Breakout-v5", **small).job
    assert job.run.steps >= 10**7 and job.run.clip_rewards == (agent != "r2d2")
    assert 512 in (*job.config.hidden, getattr(job.config, "stream_width", None))


@pytest.mark.parametrize(
    "agent", ["sac", "td3", "ddpg", "mpo", "flash-sac", "dqn", "btr", "bootstrapped-dqn", "r2d2"]
)
def test_images_get_a_smaller_replay_buffer(agent):
    assert settings_file.preset(agent, settings_file.PIXELS)["agent"]["capacity"] == 100_000


def screen(side):
    return lambda: probes.AsImages(probes.Choices(False), side)


@pytest.mark.parametrize(
    ("env", "kwargs", "hidden"),
    [
        ("ALE/Pong-v5", {"obs_type": "ram"}, (64, 64)),
        pytest.param("envpool/Pong-v5", {}, (512,), marks=pytest.mark.slow),
        (screen(32), {}, (256,)),
        (screen(10), {}, (64, 64)),
    ],
)
def test_a_preset_goes_by_what_the_environment_shows(env, kwargs, hidden):
    assert harness.prepare("ppo", env, env_kwargs=kwargs).job.config.hidden == hidden
    assert harness.prepare("ppo", env, env_kwargs=kwargs, **harness.SMALL).job.config.hidden == (16,)


def test_clipped_rewards_reach_the_loss_and_not_the_logged_returns(tmp_path):
    def loss(config, net, target, batch, key):
        return dqn.q_loss(config, net, target, batch, key)[0], Report({"largest": batch.reward.max()})

    def env():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: 10 * reward)

    config = {"agent": {"hidden": [4], "warmup": 200, "prioritised": False}}
    settings = {"launcher": "inline", "clip_rewards": True, "steps": 400, "eval_episodes": 0}
    repertory.train(
        functools.partial(dqn.make_agent, loss=loss), env, out=tmp_path, config=config, **settings
    )
    assert set(harness.series(tmp_path, "q/largest")) == {1}
    returns, lengths = (harness.series(tmp_path, f"episode_{each}") for each in ("return", "length"))
    assert returns == pytest.approx(10 * np.array(lengths))


@pytest.mark.slow
def test_flash_sac_scales_by_the_clipped_rewards(tmp_path):
    def env():
        return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: -1000.0)

    config = {"agent": harness.QUICK_FLASH_SAC | {"discount": 0.9}}
    settings = {"launcher": "inline", "clip_rewards": True, "steps": 550, "eval_episodes": 0}
    repertory.train("flash-sac", env, out=tmp_path, config=config, **settings)
    assert harness.last(tmp_path, "reward_divisor") == pytest.approx(2 * 10 / 5, rel=0.01)
