"""Absurd sizes are refused in seconds, and with little memory."""

import dataclasses
import os
from unittest import mock

import agents
import harness
import jax_envs
import pytest

import repertory
from repertory.core import Queue
from repertory.launch import compiled
from repertory.runtime import machine
from repertory.runtime.devices import Devices
from repertory.workflows import preflight

CASES = [
    ("ppo", "agent.rollouts", 1e9, "less than or equal to 100000"),
    ("ppo", "agent.length", 1e9, "less than or equal to 1000000"),
    ("ppo", "agent.epochs", 1e9, "less than or equal to 10000"),
    ("bc", "epochs", 1e308, "less than or equal to 1000000000"),
    ("ppo", "actors", 1e9, "less than or equal to 10000"),
    ("dqn", "envs_per_actor", 1e9, "less than or equal to 100000"),
    ("dqn", "agent.hidden", [1e9], "less than or equal to 1000000"),
    ("dqn", "agent.hidden", [1e6, 1e6], "networks and their optimisers would take .* Lower agent.hidden"),
    ("dqn", "agent.hidden", [2] * 10_000, "at most 256 items"),
    ("bootstrapped-dqn", "agent.members", 1e6, "less than or equal to 1000"),
]


@pytest.mark.timeout(30)
@pytest.mark.parametrize(("agent", "name", "value", "message"), CASES, ids=lambda each: str(each)[:16])
def test_an_absurd_setting_is_refused(agent, name, value, message):
    with pytest.raises(ValueError, match=message):
        harness.prepare(agent, "CartPole-v1", **{name: value})


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actors": 1000, "envs_per_actor": 1000}, "make 1,000,000, and the limit on one machine is 100,000"),
        ({"agent.rollouts": 99_991, "agent.length": 10**5}, "One batch would take .* Lower agent.batch"),
        ({"agent.rollouts": 4096, "agent.hidden": [10**5]}, "One layer's output for a batch"),
        ({"actors": 500, "launcher": "processes"}, "processes of 500 actors"),
    ],
)
def test_settings_that_are_too_large_together_are_refused(settings, message, monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 16e9)
    with pytest.raises(ValueError, match=message):
        harness.prepare("ppo", "CartPole-v1", steps=1e12, **settings)


@pytest.mark.parametrize("launcher", ["inline", "compiled"])
def test_runs_that_fit_alone_are_refused_if_a_sweep_would_have_too_many_at_once(launcher, monkeypatch):
    sizes = {"steps": 10**7, "agent.capacity": 10**7, "launcher": launcher, **harness.SMALL}
    prepared = harness.prepare("dqn", jax_envs.Delayed, **sizes)
    replay = prepared.experiment.table.size * prepared.experiment.items.item_bytes
    if launcher == "inline":
        monkeypatch.setattr(machine, "memory_bytes", lambda: 3.5 * (replay + 150e6))
    else:
        monkeypatch.setattr(Devices, "memory_bytes", 3.5 * replay)

    def check(jobs):
        if launcher == "inline":
            return preflight.check_together([prepared] * 8, jobs)
        job = dataclasses.replace(prepared.job, runs_at_once=jobs)
        compiled._check_fit(mock.Mock(job=job, experiment=prepared.experiment), 1, Devices(1, {}))

    check(3)
    with pytest.raises(ValueError, match=r"4 (runs at a time|jobs).* Lower --jobs"):
        check(4)
    if launcher == "compiled":  # Then the device's limit is one job's share already.
        monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.25")
        check(4)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["inline", "compiled"])
def test_a_huge_number_that_only_sets_a_limit_means_no_limit(launcher, tmp_path):
    names = ["eval_max_steps", "eval_every", "keep_checkpoints", "max_restarts", "seed"]
    huge = dict.fromkeys(names, "1e18") | dict.fromkeys(["stall_timeout", "checkpoint_every"], "1e300")
    options = {"steps": 80, "agent.source": "rounds", "env_kwargs": {"max_episode_steps": 7}, **huge}
    result = repertory.train(harness.TICKER, jax_envs.Endless, out=tmp_path, launcher=launcher, **options)
    assert result.eval_return == 7 and harness.last(tmp_path, "eval_capped") == 0


def test_a_users_own_source_has_limits_too():
    with pytest.raises(ValueError, match=r"Queue\.batch is 1,000,000,000, and the limit is 1,000,000"):
        harness.prepare(agents.recording_agent(Queue(batch=10**9), 1), "CartPole-v1")


@pytest.mark.slow
def test_a_refusal_needs_little_memory(tmp_path):
    code = (
        "from repertory import cli\n"
        "status = cli.main('train dqn CartPole-v1 --agent.hidden 1e6,1e6'.split())\n"
        "print(status, open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    if not os.path.exists("/proc/self/status"):
        pytest.skip("needs Linux")
    status, kilobytes = map(int, harness.python("-c", code, cwd=tmp_path).stdout.split())
    assert status == 2 and kilobytes < 700_000
