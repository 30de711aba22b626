"""An ONNX file acts as `load_policy` does. The runs are short, so their weights are nearly random."""

import functools
import json

import gymnasium
import haiku as hk
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pin
import pytest
from gymnasium import spaces

import repertory
from repertory import cli
from repertory.agents import dqn
from repertory.core import spaces as nested

onnxruntime = pytest.importorskip("onnxruntime", reason="ONNX needs Python 3.11 or later")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
ON_POLICY = {"agent.length": 16, "agent.rollouts": 2, "agent.learning_rate": 0.01}
BOX, IMAGE = spaces.Box(-3, 3, (3,), np.float64), spaces.Box(0, 255, (4, 84, 84), np.uint8)
TORQUES = spaces.Box(np.float32([0, -10]), np.float32([1, 30]))
NESTED = spaces.Dict(
    arm=spaces.Tuple([BOX, spaces.Discrete(3, start=1)]), camera=spaces.Box(0, 255, (9, 9, 3), np.uint8)
)


class Noise(gymnasium.Env):
    def __init__(self, observation_space, action_space, masked=False):
        self.observation_space, self.action_space, self.masked = observation_space, action_space, masked

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {"action_mask": np.ones(4, np.int8)} if self.masked else {}

    def step(self, action):
        return self.observation_space.sample(), np.random.normal(), False, False, {}


def trained(agent, observations, actions, out, masked=False, **settings):
    env = functools.partial(Noise, observations, actions, masked)
    return repertory.train(agent, env, out=out, steps=64, launcher="inline", eval_episodes=0, **settings).out


def assert_acts_as_the_policy(out, observations, actions, inputs, tmp_path):
    session = onnxruntime.InferenceSession(repertory.export(out, tmp_path / "policy.onnx"))
    assert [each.name for each in session.get_inputs()] == inputs
    policy, random = repertory.load_policy(out), np.random.default_rng(0)
    observations.seed(0)
    for count in (1, 3, 50):
        policy.reset()
        memory = (
            [np.zeros((count, session.get_inputs()[-1].shape[1]), np.float32)] if "memory" in inputs else []
        )
        for _ in range(4):
            batch = gymnasium.vector.utils.create_empty_array(observations, count)
            batch = gymnasium.vector.utils.concatenate(
                observations, [observations.sample() for _ in range(count)], batch
            )
            masks = [random.integers(2, size=(count, 4), dtype=np.int8)] * ("action_mask" in inputs)
            fields = [nested.pick(batch, path) for path, _ in nested.leaves(observations)]
            results = session.run(None, dict(zip(inputs, [*fields, *masks, *memory], strict=True)))
            memory, wanted = results[len(results) - len(memory) :], policy(batch, *masks)
            for (path, leaf), found in zip(nested.leaves(actions), results, strict=False):
                span = leaf.high - leaf.low if isinstance(leaf, spaces.Box) else 1
                assert found.dtype == leaf.dtype and np.all(
                    np.abs(found - nested.pick(wanted, path)) <= 1e-5 * span
                )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "observations", "actions", "settings", "inputs"),
    [
        (
            "dqn",
            IMAGE,
            spaces.Discrete(4, start=2),
            {"agent.capacity": 2000, **harness.SMALL},
            ["observation"],
        ),
        (
            "ppo",
            spaces.Discrete(9, start=3),
            spaces.Discrete(4),
            {**ON_POLICY, "agent.memory": "lstm", "masked": True},
            ["observation", "action_mask", "memory"],
        ),
        (
            "ppo",
            NESTED,
            spaces.Dict(a=TORQUES, b=spaces.MultiDiscrete([2, 3])),
            {**ON_POLICY, "agent.encoder": "resnet"},
            ["arm.0", "arm.1", "camera"],
        ),
        ("flash-sac", BOX, TORQUES, {"config": {"agent": harness.QUICK_FLASH_SAC}}, ["observation"]),
    ],
)
def test_it_gives_the_policys_actions_at_any_batch_size(
    agent, observations, actions, settings, inputs, tmp_path
):
    out = trained(agent, observations, actions, tmp_path / "run", **settings)
    assert_acts_as_the_policy(out, observations, actions, inputs, tmp_path)


@pytest.mark.parametrize(
    ("name", "has_memory"),
    [
        ("ppo", False),
        *(slow(name, False) for name in ("mpo", "rnd", "sac", "td3")),
        *(slow(name, True) for name in ("bootstrapped-dqn", "impala", "r2d2")),
    ],
)
def test_so_does_a_released_run_of_each_kind_of_policy(name, has_memory, tmp_path):
    env = gymnasium.make(pin.RUNS[name][1])
    observations, inputs = spaces.Box(-3, 3, env.observation_space.shape), ["observation", "memory"]
    out = harness.FIXTURES / "release-0.1.0/runs" / name
    assert_acts_as_the_policy(out, observations, env.action_space, inputs[: 1 + has_memory], tmp_path)


@pytest.mark.slow
def test_a_released_run_exports_from_the_command_line_and_runs_with_no_jax(tmp_path, monkeypatch):
    import jax2onnx
    import onnx

    file = tmp_path / "policy.onnx"
    # A later jax2onnx may have another default.
    monkeypatch.setattr(jax2onnx, "to_onnx", functools.partial(jax2onnx.to_onnx, opset=24))
    assert cli.main(["export", str(harness.FIXTURES / "launchpad-dqn-1"), "--out", str(file)]) == 0
    assert [each.version for each in onnx.load(file).opset_import if not each.domain] == [23]
    code = f"""
import sys, numpy, onnxruntime
observations = numpy.float32([[0, 0, 0.1, 1], [0, 0, -0.1, -1]])
print(onnxruntime.InferenceSession({str(file)!r}).run(None, {{"observation": observations}})[0].tolist())
assert "jax" not in sys.modules
"""
    done = harness.python("-c", code)
    assert done.returncode == 0 and json.loads(done.stdout) == [1, 0], done.stderr


def with_network(function):
    return functools.partial(dqn.make_agent, network=lambda obs: hk.Linear(4)(function(obs)))


@pytest.mark.slow
def test_a_custom_agent_needs_its_code_and_that_must_be_as_it_was(tmp_path):
    out, file = (
        trained(with_network(jnp.tanh), BOX, spaces.Discrete(4), tmp_path / "run"),
        tmp_path / "p.onnx",
    )
    with pytest.raises(ValueError, match="pass its agent"):
        repertory.export(out, file)
    with pytest.raises(ValueError, match="actions differ"):
        repertory.export(out, file, agent=with_network(jnp.cos))
    assert not file.exists() and repertory.export(out, file, agent=with_network(jnp.tanh)).exists()


@pytest.mark.slow
def test_an_operation_that_cannot_be_converted_is_refused_by_name(tmp_path):
    agent = with_network(lambda obs: jax.lax.mulhi(jnp.int32(1e9 * obs), jnp.int32(99)) * 1.0)
    out = trained(agent, BOX, spaces.Discrete(4), tmp_path / "run")
    with pytest.raises(ValueError, match="`mulhi`"):
        repertory.export(out, tmp_path / "p.onnx", agent=agent)
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


@pytest.mark.slow
def test_a_flax_network_exports(tmp_path):
    agent = f"{harness.ROOT}/examples/flax_network.py:nnx_ppo"
    out = trained(agent, BOX, spaces.Discrete(4), tmp_path / "run", **ON_POLICY)
    assert cli.main(["export", str(out), "--agent", agent, "--out", str(tmp_path / "p.onnx")]) == 0
