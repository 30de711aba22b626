from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from repertory.core import Context, Network, Objective, Report, Target, Trainer

KEY = jax.random.PRNGKey(0)


class Batch(NamedTuple):
    x: np.ndarray
    weight: np.ndarray


ONES = Batch(np.ones(4, np.float32), np.ones(4, np.float32))


def scalar():
    return hk.get_parameter("w", (), init=jnp.zeros)


def push(config, net, target, batch, key):
    """Under SGD at rate 1, each step adds the mean of x to `a`."""
    return -net.a() * batch.x - net.b(), Report({"a": net.a()})


def trainer_of(loss=push, optimiser=None, every=1, targets=None):
    objective = Objective(loss, {"a": optimiser or optax.sgd(1.0)}, every)
    return Trainer({"a": Network(scalar), "b": Network(scalar)}, {"push": objective}, targets)


def value(nets, name="a"):
    return float(nets[name].params["~"]["w"])


def history(trainer, steps, batch=ONES, context=None):
    states = [trainer.init(KEY)]
    for _ in range(steps):
        states.append(jax.jit(trainer.step)(states[-1], batch, context or Context(), KEY)[0])
    return states[1:]


def test_only_the_named_networks_learn():
    (state,) = history(trainer_of(), 1)
    assert (value(state.nets), value(state.nets, "b")) == (1, 0)


def test_weights_scale_the_loss_and_rows_of_weight_zero_do_not_dilute_it():
    (state,) = history(trainer_of(), 1, Batch(np.float32([2, 4, 999]), np.float32([1, 0.5, 0])))
    assert value(state.nets) == (2 + 0.5 * 4) / 2


def test_a_loss_for_each_window_takes_the_weight_of_its_first_step():
    (state,) = history(trainer_of(), 1, Batch(np.float32([2, 999]), np.float32([[1, 0], [0, 1]])))
    assert value(state.nets) == 2


def test_a_hard_target_copies_on_its_period():
    states = history(trainer_of(targets={"a": Target(every=3)}), 7)
    assert [value(state.targets) for state in states] == [0, 0, 3, 3, 3, 6, 6]


def test_a_soft_target_trails():
    states = history(trainer_of(targets={"a": Target(rate=0.5)}), 3)
    assert [value(state.targets) for state in states] == [0.5, 1.25, 2.125]


def test_a_delayed_objective_does_not_move_its_optimiser_in_between():
    states = history(trainer_of(optimiser=optax.sgd(1.0, momentum=0.5), every=2), 4)
    assert [value(state.nets) for state in states] == [0, 1, 1, 2.5]


def test_each_epoch_sees_each_example_once(either_form):
    trainer, batch = trainer_of(), Batch(np.float32([1, 10, 100, 1000]), ONES.weight)
    state, report = trainer.epochs(trainer.init(KEY), batch, Context(), KEY, epochs=3, minibatch=2)
    assert (value(state.nets), state.count, report.metrics["gradient_steps"]) == (3 * 1111 / 2, 6, 6)


def test_an_early_stop_applies_nothing_from_that_minibatch_on(either_form):
    trainer = trainer_of()
    state, report = trainer.epochs(
        trainer.init(KEY),
        ONES,
        Context(),
        KEY,
        epochs=5,
        minibatch=2,
        stop=lambda metrics: metrics["push/a"] >= 3,
    )
    assert (value(state.nets), report.metrics["gradient_steps"], report.metrics["push/a"]) == (3, 3, 1.5)


def test_mutable_state_moves_only_in_the_objective_that_trains_it():
    def normed(x, training):
        return hk.BatchNorm(True, True, 0.0)(x[:, None], training)[:, 0]

    def shifted(by):
        return lambda config, net, target, batch, key: (net.a(batch.x + by) + net.b(), Report())

    trainer = Trainer(
        {"a": Network(normed, np.zeros(1, np.float32)), "b": Network(scalar)},
        {
            "a": Objective(shifted(4), {"a": optax.sgd(0.0)}),
            "b": Objective(shifted(50), {"b": optax.sgd(0.0)}),
        },
    )
    (state,) = history(trainer, 1)
    # A batch of one is normalised to zero by its own statistics too, so it would not show whose are used.
    at_the_mean, above = trainer.bind(state.nets).a(np.float32([5, 6]))
    assert at_the_mean == pytest.approx(0, abs=1e-3)
    assert above == pytest.approx(1e-5**-0.5, rel=1e-3), "the stored variance is 0, and haiku adds 1e-5"


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda c, net, t, batch, k: (net.a(), Report()), r"'push' has shape \(\).*\(4,\)"),
        (lambda c, net, t, batch, k: (batch.x - batch.x[:, None], Report()), r"'push' has shape \(4, 4\)"),
        (lambda c, net, t, batch, k: batch.x, "'push' must return"),
    ],
)
def test_a_malformed_loss_is_named(loss, message):
    with pytest.raises(ValueError, match=message):
        history(trainer_of(loss), 1)
