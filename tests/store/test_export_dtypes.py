"""An export acts as `load_policy` does for every value of the spaces, in either of JAX's modes."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import json

import envs
import harness
import jax
import numpy as np
import pytest
from gymnasium import spaces

import repertory
from repertory import cli
from repertory.agents import ppo
from repertory.runtime import x64
from repertory.store import checkpoint, deployed_policy, run_folder

RUN = {"steps": 64, "launcher": "inline", "eval_episodes": 0, "agent.length": 16, "agent.rollouts": 2}
RUN |= harness.SMALL
HAS_ONNX = bool(importlib.util.find_spec("jax2onnx"))


def onnx_session(out, file, **options):
    import onnxruntime

    return onnxruntime.InferenceSession(repertory.export(out, file, **options))


@pytest.mark.slow
def test_integers_beyond_32_bits_give_the_policys_actions(tmp_path):
    space = spaces.Dict(id=spaces.Box(0, 2**40, (1,), np.int64), kind=spaces.Discrete(3, start=2**40 - 1))
    actions = spaces.Box(-0.1, 0.1, (2,), np.float64)

    def agent(task, config=ppo.Config()):
        """It reads the id on a scale at which the actions run from near zero to their bounds."""
        inner = ppo.make_agent(task, config)

        def act(params, carry, obs, context, key):
            _, carry, extras = inner.policy.act(params, carry, obs, context, key)
            return jax.numpy.hstack([obs["id"] / 2.0**39, obs["kind"][:, None] - 1.0]), carry, extras

        return dataclasses.replace(inner, policy=dataclasses.replace(inner.policy, act=act))

    out = repertory.train(
        agent, functools.partial(envs.Random, space, actions), out=tmp_path / "run", **RUN
    ).out
    obs = {"id": np.int64([[5], [2**33], [10**12]]), "kind": 2**40 + np.int64([-1, 0, 1])}
    wanted = np.float64([[0, -0.1], [0.1 / 64, 0], [0.1, 0.1]])
    file = repertory.export(out, tmp_path / "p.jax")
    plain = jax.export.deserialize(bytearray(file.read_bytes()))
    found = [repertory.load_policy(out)(obs), repertory.load_export(file).call(obs)]
    found.append(plain.call({**obs, "id": obs["id"].astype(np.float32)}))
    if HAS_ONNX:
        found += onnx_session(out, tmp_path / "p.onnx", agent=agent).run(None, obs)
    for each in found:
        np.testing.assert_allclose(each, wanted, atol=1e-7)
        assert all(row in actions for row in np.asarray(each, np.float64))
    with pytest.raises(ValueError, match="expected float32"):
        plain.call(obs)
    assert repertory.load_agent(out, agent=agent).values(obs).shape == (3,)


@pytest.mark.parametrize(
    ("space", "fits"),
    [
        (spaces.Discrete(3, start=2**31 - 3), True),
        (spaces.Discrete(3, start=2**31 - 2), False),
        (spaces.MultiDiscrete([2, 2], start=[0, -(2**40)]), False),
        (spaces.MultiBinary((2, 2)), True),
        (spaces.Box(0, 10**9, (1,), np.int64), True),
        (spaces.Box(0, 2**40, (1,), np.int64), False),
        (spaces.Box(10**9, 10**9 + 10, (1,), np.int32), False),
        (spaces.Box(1e9, 1e9 + 1, (1,), np.float64), False),
        (spaces.Box(1e6, 1e6 + 1, (1,), np.float32), True),
        (
            spaces.Box(np.float64([-np.inf, 0.1, -1e300]), np.float64([np.inf, 0.1, 0]), dtype=np.float64),
            True,
        ),
    ],
)
def test_actions_that_need_more_than_32_bits_are_refused(space, fits):
    with contextlib.nullcontext() if fits else pytest.raises(ValueError, match="32 bits, which are too few"):
        deployed_policy.check_actions(spaces.Tuple([spaces.Discrete(2), space]))


def test_a_checkpoint_is_read_in_either_mode_and_no_other_dtype_is_converted():
    folder = harness.checkpoints(harness.FIXTURES / "launchpad-dqn-1")[-1]
    saved = checkpoint.read_arrays(folder)
    others = tuple(name for name in saved if name != ".count")
    State = collections.namedtuple("State", "count")
    count = checkpoint.read_state(folder, State(np.int64(0)), ignored=others).count
    assert count.dtype == np.int64 and count == saved[".count"] > 0
    with pytest.raises(ValueError, match=r"needs \.count as float64"):
        checkpoint.read_state(folder, State(np.float64(0)), ignored=others)


def test_a_run_whose_only_64_bit_arrays_are_in_replay_counts_as_having_them():
    saved = run_folder.latest_checkpoint(harness.FIXTURES / "launchpad-dqn-1")
    layout = saved.manifest.item_layout.replace("'leaf2', '<i4'", "'leaf2', '<i8'")
    wide = saved._replace(manifest=saved.manifest.model_copy(update={"item_layout": layout}))
    assert wide.has_64_bits() and not saved.has_64_bits()


def plain_env():
    return envs.Random(spaces.Box(-3, 3, (2,), np.float64), spaces.Box(-1, 1, (1,)))


def env_that_turns_on_64_bits():
    jax.config.update("jax_enable_x64", True)
    return plain_env()


def own_ppo(task, config=ppo.Config()):
    """Its policy cannot be rebuilt behind the test's back, since it is not a built-in agent."""
    return ppo.make_agent(task, config)


@pytest.mark.slow
def test_a_run_with_64_bits_is_used_in_a_process_with_or_without_them(tmp_path, capsys, request):
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))
    out, obs = tmp_path / "run", np.float64([[1, -2], [0.5, 3]])
    with x64.turned_on():
        repertory.train(own_ppo, plain_env, out=out, **RUN, **{"agent.memory": "lstm"})
        policy = repertory.load_policy(out)
        wanted = [policy(obs), policy(obs)]
    assert not np.allclose(*wanted, atol=1e-6), "the memory must matter"
    file = repertory.export(out, tmp_path / "p.jax")
    for mode in (contextlib.nullcontext, x64.turned_on):
        with mode():
            program = repertory.load_export(file)
            first, state = program.call(obs, np.zeros((2, program.in_avals[-1].shape[1]), np.uint32))
            np.testing.assert_allclose([first, program.call(obs, state)[0]], wanted, atol=1e-6)
    policy = repertory.load_policy(out)
    np.testing.assert_array_equal([policy(obs), policy(obs)], wanted)
    assert np.isfinite(repertory.load_agent(out, agent=own_ppo).values(obs)).all()
    if HAS_ONNX:
        session = onnx_session(out, tmp_path / "p.onnx", agent=own_ppo)
        memory = np.zeros((2, session.get_inputs()[-1].shape[1]), np.float32)
        np.testing.assert_allclose(
            session.run(None, {"observation": obs, "memory": memory})[0], wanted[0], atol=1e-6
        )
    dtypes = {name: each.dtype for name, each in harness.final_state(out).items()}
    assert repertory.resume(out, steps=128).env_steps >= 128 and not jax.config.jax_enable_x64
    assert {name: each.dtype for name, each in harness.final_state(out).items()} == dtypes
    assert np.float64 in dtypes.values()
    flags = ["--env", f"{__file__}:env_that_turns_on_64_bits", "--episodes", "2", "--json"]
    assert cli.main(["eval", str(out), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [5, 5]
