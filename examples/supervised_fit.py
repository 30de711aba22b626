"""The Trainer alone, on plain arrays: fit a line's slope while its intercept is held fixed."""

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from repertory.core import Context, Network, Objective, Report, Trainer


def loss(config, net, target, batch, key):
    x, y = batch
    return (net.slope() * x + net.intercept() - y) ** 2, Report()


def fit():
    trainer = Trainer(
        nets={
            "slope": Network(lambda: hk.get_parameter("value", (), init=jnp.zeros)),
            "intercept": Network(lambda: hk.get_parameter("value", (), init=jnp.ones)),
        },
        # A network that no objective trains stays as it is.
        objectives={"fit": Objective(loss, trains={"slope": optax.sgd(0.1)})},
    )
    key, x = jax.random.PRNGKey(0), jnp.linspace(-1, 1, 100)
    state, _ = trainer.epochs(trainer.init(key), (x, 3 * x + 1.2), Context(), key, epochs=50, minibatch=50)
    net = trainer.bind(state.nets)
    return float(net.slope()), float(net.intercept())


if __name__ == "__main__":
    print("slope {:.2f}, intercept {:.2f}".format(*fit()))
