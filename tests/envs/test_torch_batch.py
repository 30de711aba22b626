"""Simulators that step torch tensors. NumPy's DLPack stands in for torch's, unless torch is installed."""

import importlib.util
import sys
import types

import gymnasium
import harness
import numpy as np
import pytest
import robots
from gymnasium import spaces

import repertory
from repertory.envs.maker import EnvMaker


class Tensor(np.ndarray):
    def detach(self):
        return self

    cpu = detach

    def to(self, device):
        return self


@pytest.fixture(autouse=True)
def torch(monkeypatch):
    if not importlib.util.find_spec("torch"):
        module = types.ModuleType("torch")
        module.Tensor, module.from_dlpack = Tensor, lambda array: np.from_dlpack(array).view(Tensor)
        monkeypatch.setitem(sys.modules, "torch", module)
    return importlib.import_module("torch")


class Simulator:
    """Counts steps. Even copies fall at the second, and odd ones time out at the third.

    It has Isaac Lab's interface, and writes over its tensors in each step. The best action is 0.5.
    """

    device, max_episode_length, single_action_space = "cpu", 3, spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, num_envs, final_key=None):
        self.num_envs, self._final_key, self._tensor = num_envs, final_key, sys.modules["torch"].from_dlpack
        self._time, self._reward = np.zeros((num_envs, 1), np.float32), np.zeros(num_envs, np.float32)

    def _observe(self, time):
        return {"policy": self._tensor(time), "critic": self._tensor(-time)}

    def reset(self, seed=None):
        self._time[:] = 0
        return self._observe(self._time), {}

    def step(self, action):
        self._time += 1
        self._reward[:] = -abs(np.from_dlpack(action)[:, 0] - 0.5)
        fell = (self._time[:, 0] == 2) & (np.arange(self.num_envs) % 2 == 0)
        timed_out = self._time[:, 0] == 3
        extras = {"log": {"Reward/pose": 0.25}, "cost": self._tensor(self._time[:, 0].copy())}
        if self._final_key:
            extras[self._final_key] = self._observe(self._time.copy())
        self._time[fell | timed_out] = 0
        return self._observe(self._time), *map(self._tensor, (self._reward, fell, timed_out)), extras


class ForRslRl(Simulator):
    single_action_space, num_actions = None, 1

    def get_observations(self):
        return self._observe(self._time)

    def step(self, action):
        observations, rewards, fell, timed_out, extras = super().step(action)
        return observations, rewards, fell | timed_out, {**extras, "time_outs": timed_out}


class ForRslRl2(ForRslRl):
    def get_observations(self):
        groups = super().get_observations()
        return groups["policy"], {"observations": groups}

    def step(self, action):
        groups, *outcome, extras = super().step(action)
        return groups["policy"], *outcome, {**extras, "observations": {"critic": groups["critic"]}}


def test_a_gymnasium_batch_with_a_device_keeps_its_own_interface():
    def make(num_envs):
        (batch := gymnasium.make_vec("FrozenLake-v1", num_envs, "sync")).device = "cpu"
        return batch

    assert EnvMaker(make, {}).batch(2, 0).single_observation_space == spaces.Discrete(16)


def test_bounds_that_the_factory_gives_serve_an_agent_that_needs_them():
    def bounded(num_envs):
        (env := ForRslRl(num_envs)).single_action_space = spaces.Box(-3, 3, (1,))
        return env

    assert harness.prepare("flash-sac", bounded).job.env.action_space == spaces.Box(-3, 3, (1,))


@pytest.mark.parametrize(
    ("kind", "final_key", "last_times"),
    [
        (Simulator, "final_obs", (2, 3)),
        (Simulator, "final_observation", (2, 3)),
        (Simulator, None, (1, 2)),
        (ForRslRl, None, (1, 2)),
        (ForRslRl2, None, (1, 2)),
    ],
)
def test_falls_and_time_outs_are_told_apart_and_keep_the_last_observation_known(kind, final_key, last_times):
    batch = EnvMaker(kind, {"final_key": final_key}).batch(2, 0)
    batch.reset(seed=0)
    steps = [batch.step(np.full((2, 1), step, np.float32)) for step in range(3)]
    observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
    assert [each["policy"][:, 0].tolist() for each in observations] == [[1, 1], [0, 2], [1, 0]]
    assert np.array(rewards)[:, 0].tolist() == [-0.5, -0.5, -1.5]
    assert (np.argwhere(terminated).tolist(), np.argwhere(truncated).tolist()) == ([[1, 0]], [[2, 1]])
    assert (infos[1]["final_obs"]["policy"][0, 0], infos[2]["final_obs"]["policy"][1, 0]) == last_times


@pytest.mark.slow
def test_it_trains_with_its_critic_group_hidden_and_its_log_kept(tmp_path):
    settings = {"envs": 16, "eval_episodes": 16, "keep_info": "cost", "agent.length": 16, **harness.SMALL}
    result = robots.train("ppo", Simulator, tmp_path, steps=20_000, **settings)
    assert result.eval_return > -0.3 and harness.last(tmp_path, "info/Reward/pose") == 0.25
    assert list(repertory.load_policy(tmp_path).observation_space) == ["policy"]
