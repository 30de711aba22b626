"""The contracts carry more than the built-in agents: here, a memory of a user's own design."""

import envs
import haiku as hk
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import repertory
from repertory.core import (
    Agent,
    Network,
    Objective,
    Policy,
    Queue,
    Report,
    Trainer,
    distrax,
    gae,
)


def recurrent_agent(task):
    def cell(obs, carry):
        output, carry = hk.GRU(8)(obs, carry)
        return hk.Linear(2)(output), hk.Linear(1)(output)[:, 0], carry

    def loss(config, net, target, batch, key):
        def one(carry, step):
            logits, value, carry = net.cell(step[0], jnp.where(step[1][:, None], 0.0, carry))
            return carry, (logits, value)

        logits, values = jax.lax.scan(one, batch.carry, (batch.obs.swapaxes(0, 1), batch.first.T))[1]
        log_prob, values = distrax.Categorical(logits[:-1].swapaxes(0, 1)).log_prob(batch.action), values.T
        advantage = gae(batch, values, 1.0, 1.0)
        error = jax.lax.stop_gradient(advantage + values[:, :-1]) - values[:, :-1]
        return error**2 - log_prob * advantage, Report({"drift": jnp.abs(log_prob - batch.extras).max()})

    trainer = Trainer(
        {"cell": Network(cell, task.observation, np.zeros((1, 8), np.float32))},
        {"a2c": Objective(loss, {"cell": optax.adam(0.02)})},
    )

    def act(params, carry, obs, context, key):
        logits, _, carry = trainer.bind(params).cell(obs, carry)
        policy = distrax.Categorical(logits)
        action = policy.mode() if context.greedy else policy.sample(seed=key)
        return action, carry, policy.log_prob(action)

    return Agent(
        sources={"rollouts": Queue(length=7, batch=8)},
        policy=Policy(act, reset=lambda count, key: jnp.zeros((count, 8))),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["rollouts"], context, key),
        publish=lambda state: state.nets,
    )


@pytest.mark.slow
def test_a_recurrent_agent_remembers_in_training_in_evaluation_and_once_loaded(tmp_path):
    where = {"launcher": "processes", "inference": "learner"}
    result = harness.train_from_a_bad_start(recurrent_agent, envs.Memory, steps=6000, out=tmp_path, **where)
    assert result.eval_return == 1
    assert max(harness.series(tmp_path, "a2c/drift")) < 1e-4
    policy = repertory.load_policy(tmp_path)
    for side in (0, 1, 0):
        policy.reset()
        assert [policy([sign]) for sign in (2 * side - 1, 0, 0)][-1] == side
    with pytest.raises(ValueError, match="reset"):
        policy(np.zeros((2, 1)))
