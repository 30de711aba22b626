import envs
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import repertory
from repertory.agents import ppo
from repertory.core import Agent, Context, Policy, Replay, Report, optimisers
from repertory.core.config import OptimiserConfig


def steps(gradients, contexts=None, start=1.0, **config):
    """The parameter after each gradient."""
    optimiser = optimisers.from_config(OptimiserConfig(**{"learning_rate": 0.1, **config}))
    update, params = jax.jit(optimiser.update), jnp.full(jnp.shape(gradients[0]), start)
    state, found = optimiser.init(params), []
    for gradient, context in zip(gradients, contexts or [Context()] * len(gradients), strict=True):
        change, state = update(jnp.float32(gradient), state, params, context=context)
        found.append(np.asarray(params := optax.apply_updates(params, change)))
    return np.array(found)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"optimiser": "adam"}, [0.9, 0.8]),
        ({"optimiser": "adamw", "weight_decay": 0.5}, [0.85, 0.85 - 0.1 - 0.0425]),
        ({"optimiser": "sgd", "momentum": 0.5}, [0.8, 0.5]),
        ({"optimiser": "sgd", "momentum": 0.0, "max_grad_norm": 0.5}, [0.95, 0.9]),
        ({"optimiser": "rmsprop"}, [0.0, -0.1 / 0.0199**0.5]),
    ],
)
def test_each_optimisers_first_steps(config, expected):
    assert steps([2.0, 2.0], **config) == pytest.approx(expected, abs=1e-4)


def test_adafactor_factors_a_large_matrix_and_steps_in_proportion_to_its_weights():
    gradient = np.outer(np.linspace(1, 2, 128), np.linspace(-3, -1, 128))  # Rank one, so factoring is exact.
    np.testing.assert_allclose(steps([gradient], start=2.0, optimiser="adafactor"), 2.2, rtol=1e-4)


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
def test_k_micro_batches_equal_one_batch(optimiser):
    small = steps([1.0, 5.0, -2.0, 0.0], optimiser=optimiser, accumulate=2, max_grad_norm=4.0)
    whole = steps([3.0, -1.0], optimiser=optimiser, max_grad_norm=4.0)
    assert small == pytest.approx([1.0, whole[0], whole[0], whole[1]])


@pytest.mark.parametrize(("schedule", "step"), [("constant", 0.1), ("linear", 0.075), ("cosine", 0.0853553)])
def test_the_step_size_follows_the_runs_progress(schedule, step):
    assert steps([1.0], [Context(progress=0.25)], schedule=schedule) == pytest.approx([1 - step], rel=1e-5)


def test_the_adaptive_rate_follows_the_kl_within_its_bounds():
    settings = {"schedule": "adaptive", "learning_rate": 6e-3, "optimiser": "sgd", "momentum": 0.0}
    optimiser = optimisers.from_config(ppo.Config(**settings, target_kl=0.1, max_grad_norm=None))
    state, rates = optimiser.init(jnp.float32(0)), []
    for kl in 0.1, 0.21, 0.0, 0.04, 0.04, 0.04, 0.19:
        change, state = optimiser.update(jnp.float32(-1), state, context=Context(metrics={"kl": kl}))
        rates.append(change)
    assert rates == pytest.approx([6e-3, 4e-3, 4e-3, 6e-3, 9e-3, 1e-2, 1e-2], rel=1e-5)
    with pytest.raises(ValueError, match="an agent with the setting target_kl"):
        steps([1.0], schedule="adaptive")


def test_a_plateau_halves_the_step_for_negative_returns_too_and_counts_each_evaluation_once():
    heard = [(0, 0), (1, -200), (2, -100), (3, -100.5), (3, -100.5), (4, -99.5), (5, -50), (6, -60), (7, -60)]
    contexts = [Context(evaluations=count, score=float(score)) for count, score in heard]
    found = steps([-10.0] * 9, contexts, 0.0, optimiser="sgd", momentum=0.0, schedule="plateau", patience=2)
    assert np.diff(found, prepend=0) == pytest.approx([1, 1, 1, 1, 1, 0.5, 0.5, 0.5, 0.25])


@pytest.mark.slow
def test_evaluations_reach_the_learner(tmp_path):
    agent = Agent(
        sources={"replay": Replay(batch=1, warmup=0)},
        policy=Policy(lambda params, carry, obs, *rest: (jnp.zeros(len(obs), int), carry, ())),
        init=lambda key: jnp.zeros(()),
        update=lambda state, batches, context, key: (state, Report({"heard": context.score})),
        publish=lambda state: state,
    )
    options = {"steps": 2000, "eval_every": 500, "env_kwargs": {"length": 3}, "actors": 1}
    repertory.train(lambda task: agent, envs.Constant, launcher="inline", out=tmp_path, **options)
    assert harness.last(tmp_path, "heard") == 3


@pytest.mark.parametrize(("progress", "share"), [(0.0, 1), (0.5, 0.75), (1.0, 0.5)])
def test_a_schedule_can_end_above_zero(progress, share):
    config = OptimiserConfig(optimiser="sgd", learning_rate=1.0, momentum=0, schedule="cosine")
    optimiser, one = optimisers.from_config(config, final_share=0.5), jnp.ones(1)
    update, _ = optimiser.update(one, optimiser.init(one), one, context=Context(progress=progress))
    assert update[0] == pytest.approx(-share)
