"""Gymnasium's NormalizeObservation gives way to the agent's normaliser, whose statistics are saved."""

import contextlib
import importlib.util
import json
import shutil

import gymnasium
import harness
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from normalised_envs import QUESTIONS, FarFromZero, as_in_cleanrl, normalised

import repertory
from repertory import cli
from repertory.core import normalise
from repertory.job import resolve
from repertory.workflows.init_from import source_run

STORED = harness.FIXTURES / "normalise-observation"


def job_of(env, agent="dqn", say=lambda notice: None, **settings):
    return resolve.resolve(agent, env, harness.ROOT, [(settings, "")], say=say)


def first_observation(job):
    with contextlib.closing(job.env.make(0)) as env:
        return env.reset(seed=0)[0]


def is_raw(observations):
    return np.isin(observations, QUESTIONS).all()


def clipped_batch(num_envs):
    batch = wrappers.vector.NormalizeObservation(SyncVectorEnv([FarFromZero] * num_envs))
    return wrappers.vector.TransformObservation(batch, lambda obs: np.clip(obs, -10, 10))


@pytest.mark.parametrize(
    ("env", "wrapper"),
    [
        (FarFromZero, 'gymnasium.wrappers:NormalizeObservation={"epsilon": 0.1}'),
        (as_in_cleanrl, ()),
        (clipped_batch, ()),
        (lambda num_envs: SyncVectorEnv([as_in_cleanrl] * num_envs), ()),
        (
            lambda num_envs: SyncVectorEnv([FarFromZero] * num_envs),
            "gymnasium.wrappers.vector:NormalizeObservation",
        ),
        pytest.param(lambda num_envs: AsyncVectorEnv([normalised] * num_envs), (), marks=pytest.mark.slow),
    ],
)
def test_every_copy_gives_raw_observations_and_the_run_says_so(env, wrapper):
    notices = []
    job = job_of(env, say=notices.append, wrapper=wrapper)
    assert job.run.raw_observations and job.env.observation_space == FarFromZero.observation_space
    assert is_raw(first_observation(job)) and len(notices) == 1 and "switched off" in notices[0]
    if job.env.maker.batched:
        with contextlib.closing(job.env.maker.batch(3, 0)) as batch:
            assert batch.single_observation_space == FarFromZero.observation_space
            assert is_raw(batch.reset(seed=0)[0]) and is_raw(batch.step(np.zeros(3, int))[0])


@pytest.mark.parametrize("agent", ["dqn", "ppo"])
def test_the_agent_gets_one_normaliser_which_also_covers_stacked_integers(agent):
    def stacked():
        env = wrappers.DtypeObservation(FarFromZero(), np.int16)
        return wrappers.FrameStackObservation(wrappers.NormalizeObservation(env), 2)

    job, experiment, _ = harness.prepare(agent, stacked)
    (own,) = normalise.normalisers(experiment.params.shapes)
    assert own.statistics[0].mean.shape == (2, 1) and is_raw(first_observation(job))


class Halved(gymnasium.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        return observation / 2, *rest


class Squashed(wrappers.NormalizeObservation):
    def observation(self, observation):
        return np.tanh(super().observation(observation))


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (lambda: as_in_cleanrl(clip=5), "changes the normalised values.*TransformObservation"),
        (lambda: Halved(normalised()), "changes the normalised values.*Halved"),
        (lambda: Squashed(FarFromZero()), "Squashed changes how NormalizeObservation works"),
        (lambda num_envs: AsyncVectorEnv([as_in_cleanrl] * num_envs), "in an AsyncVectorEnv's members"),
    ],
)
def test_a_change_that_expects_normalised_values_is_refused(env, cause):
    with pytest.raises(ValueError, match=cause):
        job_of(env)


def test_frozen_statistics_are_part_of_the_task():
    def frozen():
        env = normalised()
        env.obs_rms.mean[:], env.update_running_mean = 1000, False
        return env

    job = job_of(frozen)
    assert job.run.raw_observations is False and first_observation(job)[0] in (0, 1, 2)


@pytest.mark.parametrize(
    ("source", "rule"),
    [(STORED / "wrapper-on-2", False), (STORED / "raw-4", True), (harness.FIXTURES / "inline-sac-1", None)],
)
def test_a_new_run_sees_the_wrapper_as_its_source_did_if_that_had_one(source, rule):
    layers = source_run.with_source_settings("dqn", [({"init_from": source}, "")], lambda notice: None)
    assert layers[0][0].get("raw_observations") is rule


@pytest.mark.slow
def test_the_policy_and_all_that_uses_it_take_raw_observations(tmp_path, capsys):
    out, file = tmp_path / "run", tmp_path / "data.npz"
    options = {"agent.warmup": 100, "agent.learning_rate": 0.01, "agent.discount": 0.1, **harness.SMALL}
    repertory.train("dqn", as_in_cleanrl, steps=1200, launcher="inline", out=out, eval_episodes=1, **options)
    assert repertory.resume(out, steps=1500).eval_return == 4
    assert repertory.load_policy(out)(QUESTIONS).tolist() == [0, 1, 2]
    assert repertory.load_export(repertory.export(out, tmp_path / "p.jax")).call(QUESTIONS).tolist() == [
        0,
        1,
        2,
    ]
    if importlib.util.find_spec("jax2onnx"):
        import onnxruntime

        session = onnxruntime.InferenceSession(repertory.export(out, tmp_path / "p.onnx"))
        assert session.run(None, {"observation": QUESTIONS})[0].tolist() == [0, 1, 2]
    for flags in ([], ["--env", "normalised_envs:FarFromZero"]):
        assert cli.main(["eval", str(out), "--episodes", "3", "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["returns"] == [4, 4, 4]
    assert cli.main(["record", str(out), "--episodes", "3", "--out", str(file)]) == 0
    assert is_raw(np.load(file)["observations"])


@pytest.mark.slow
def test_a_run_that_was_stored_with_the_wrapper_on_keeps_it_on(tmp_path, capsys):
    out, file = shutil.copytree(STORED / "wrapper-on-2", tmp_path / "run"), tmp_path / "data.npz"
    with pytest.raises(ValueError, match=r"raw_observations cannot change on a resume\. It was false"):
        repertory.resume(out, steps=200, trust=True, raw_observations=True)
    before = harness.final_state(out)
    assert repertory.resume(out, steps=200).env_steps >= 200 and "own statistics" in capsys.readouterr().err
    assert harness.final_state(out).keys() == before.keys()
    assert repertory.load_policy(out).observation_space == spaces.Box(-np.inf, np.inf, (1,))
    assert cli.main(["record", str(out), "--episodes", "3", "--out", str(file)]) == 0
    assert np.abs(np.load(file)["observations"]).max() < 10
