"""Online learning with prior data."""

import envs
import harness
import jax.numpy as jnp
import numpy as np
import pytest

import repertory
from repertory.agents import rlpd
from repertory.core import Agent, Policy, Priority, Replay, Report

PRIOR = {
    "observations": np.ones((50, 1)),
    "actions": np.zeros(50, int),
    "rewards": np.full(50, 5.0),
    "terminals": np.ones(50),
}


def taster(task, config=rlpd.Config()):  # noqa: B008
    """Reports its batch's rewards: 1 from the environment, and 5 from the dataset."""

    def update(state, batches, context, key):
        (chunk,) = batches.values()
        prior = jnp.sum(chunk.reward[:, 0] == 5)
        return state + 1, Report(
            {
                "prior": prior,
                "batch": len(chunk.reward),
                "last": chunk.reward[-1, 0],
                "weight": jnp.mean(chunk.weight, where=chunk.weight > 0),
            },
            chunk.reward[:, 0],
        )

    agent = Agent(
        sources={"replay": Replay(batch=20, warmup=100, ratio=0.5, pack=4, priority=Priority())},
        policy=Policy(lambda params, carry, obs, *_: (jnp.zeros(len(obs), int), carry, ())),
        init=lambda key: jnp.int32(0),
        update=update,
        publish=lambda state: state,
    )
    return rlpd.add_on(agent, task, config)


@pytest.mark.parametrize(
    ("settings", "prior"), [({}, 10), pytest.param({"agent.prior_share": 0.25}, 5, marks=pytest.mark.slow)]
)
def test_its_share_of_every_batch_is_prior_data(settings, prior, tmp_path):
    options = {"steps": 500, "launcher": "inline", "eval_episodes": 0, **settings}
    assert repertory.train(taster, envs.Constant, dataset=PRIOR, out=tmp_path, **options).updates == 200
    seen = [set(harness.series(tmp_path, name)) for name in ("prior", "batch", "last")]
    assert seen == [{prior}, {20}, {5}]
    np.testing.assert_allclose(harness.series(tmp_path, "weight"), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("agent", "data", "settings", "message"),
    [
        ("dqn+rlpd", None, {}, "learns from a dataset. Give one with --dataset"),
        ("dqn+rlpd", {name: PRIOR[name] for name in PRIOR if name != "rewards"}, {}, "rewards"),
        ("ppo+rlpd", PRIOR, {}, "needs an agent that learns from replay alone"),
        ("iql+rlpd", PRIOR, {}, "needs an agent that learns from replay alone"),
        ("bootstrapped-dqn+rlpd", PRIOR, {}, "policy records extras"),
        ("dqn+rlpd+gail", PRIOR, {}, "gathers its own experience"),
        ("dqn+rlpd", PRIOR, {"agent.batch": 1}, "leaves one part empty"),
    ],
)
def test_what_it_cannot_serve_is_refused(agent, data, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        repertory.train(
            agent, envs.Constant, dataset=data, launcher="inline", out=tmp_path / "run", **settings
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_prior_data_shows_a_reward_that_dithering_does_not_find(tmp_path):
    env, rows = envs.Chain(), []
    for _ in range(20):
        (obs, _), over = env.reset(seed=0), False
        while not over:
            following, reward, over, _, _ = env.step(action := obs * obs % 3)
            rows.append((obs, action, reward, over))
            obs = following
    data = dict(zip(PRIOR, map(np.array, zip(*rows, strict=True)), strict=True))
    result = repertory.train(
        "dqn+rlpd", envs.Chain, dataset=data, steps=8000, launcher="inline", out=tmp_path
    )
    assert result.eval_return == 1, "test_every_agent.py has dqn alone, at 0"
