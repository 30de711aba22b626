"""Turns plain loss functions into an update: gradients, optimisers and target networks."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from repertory.core import accelerator, gradient_check, modes
from repertory.core.agent import Context, Estimates, Inspect, Report
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError, suggest
from repertory.core.nets import Bound, Network, NoSuchNetwork, Variables
from repertory.core.optimisers import norm
from repertory.runtime import devices

__all__ = ["Loss", "Objective", "Target", "Trainer", "TrainerState", "parts_of"]

Loss = Callable[..., tuple[Array, Report]]
"""A loss function: `(config, net, target, batch, key) -> (loss for each example, Report)`.

`net` and `target` have the Trainer's networks and target networks as attributes, as in `net.q(obs)`. A loss
with one more argument, named `context`, gets the update's Context, as for a schedule.
"""


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss, and the networks that it trains.

    Attributes:
        loss: `(config, net, target, batch, key) -> (loss for each example, Report)`. The loss has shape [B],
            which refers to each window's first step, or [B, T]. The Trainer weights it by `batch.weight`.
        trains: the networks that receive its gradients, each with its optimiser.
        every: train only on every `every`-th step. In between, the optimiser's state stays unchanged too.
    """

    loss: Loss
    trains: Mapping[str, optax.GradientTransformation]
    every: int = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """A target network. After every `every` steps, it moves the fraction `rate` toward the online network."""

    rate: float = 1.0
    every: int = 1


class TrainerState(NamedTuple):
    """Everything that a Trainer changes as it learns.

    Attributes:
        nets: the networks' variables, by name.
        targets: the target networks' variables, by name.
        optimisers: the optimisers' states, by objective and then by network.
        count: the number of steps taken.
    """

    nets: dict[str, Variables]
    targets: dict[str, Variables]
    optimisers: dict[str, dict[str, Tree]]
    count: Array


def parts_of(tree: Tree, kind: type) -> list[Any]:
    """The outermost parts of a state that are of one kind, such as its TrainerStates."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, kind))
    return [each for each in leaves if isinstance(each, kind)]


def with_last_weight_norms(metrics: Mapping[str, Array], state: Tree) -> dict[str, Array]:
    """Takes the mean metrics of a loop of steps. On an accelerator, its weight norms become those of `state`.

    Nothing then reads the norms of the single steps, so they are not computed.
    """
    trainers = parts_of(state, TrainerState) if accelerator.in_use() else []
    names = [name for each in trainers for name in each.optimisers]
    return {
        **metrics,
        **{
            f"{name}/weight_norm": norm([each.nets[net].params for net in nets])
            for each in trainers
            for name, nets in each.optimisers.items()
            if f"{name}/weight_norm" in metrics and names.count(name) == 1
        },
    }


def _weighted_mean(name: str, loss: Array, batch: Tree) -> Array:
    """The weighted mean of a loss over the real steps, so that rows of weight zero do not dilute it."""
    if not (hasattr(loss, "dtype") and jnp.issubdtype(loss.dtype, jnp.floating)):
        kind = getattr(loss, "dtype", type(loss).__name__)
        raise UsageError(f"The loss {name!r} gives {kind}, where an array of floats is needed.")
    weight = getattr(batch, "weight", None)
    shape = jnp.shape(loss)
    if weight is None:
        return jnp.mean(loss)
    if shape == weight.shape[:1]:
        weight = weight.reshape(len(weight), -1)[:, 0]
    elif len(shape) == weight.ndim == 2 and shape[0] == len(weight) and shape[1] <= weight.shape[1]:
        weight = weight[:, : shape[1]]
    else:
        raise UsageError(
            f"The loss {name!r} has shape {shape}. It must give one value for each example: "
            f"{weight.shape[:1]}" + (f" or {weight.shape}." if weight.ndim == 2 else ".")
        )
    return jnp.sum(weight * loss) / jnp.maximum(jnp.sum(weight > 0), 1)


def _check_metrics(name: str, metrics: Any) -> None:
    if not isinstance(metrics, Mapping):
        raise UsageError(f"The loss {name!r} gives a Report whose metrics are no dict. Did you mean error=?")
    for key, value in metrics.items():
        if not (hasattr(value, "dtype") or isinstance(value, int | float)):
            raise UsageError(f"The loss {name!r} reports {key!r} as {type(value).__name__}, not as an array.")


class Trainer:
    """Trains networks on objectives, and keeps their target networks.

    A step runs the objectives in the order given, and each sees the parameters that the one before it
    produced. Then the target networks move.

    Args:
        nets: the networks, by name.
        objectives: the losses, by name. A name is the prefix of that loss's metrics, as in `q/loss`.
        targets: the networks that have a target network, by name.
        config: passed to every loss as its first argument.

    Example:
        ```python
        trainer = Trainer(
            nets={"q": Network(q_function, task.observation)},
            objectives={"q": Objective(q_loss, trains={"q": optax.adam(1e-3)})},
            targets={"q": Target(every=100)},
        )
        state, report = trainer.step(trainer.init(key), batch, Context(), key)
        ```
    """

    def __init__(
        self,
        nets: Mapping[str, Network],
        objectives: Mapping[str, Objective],
        targets: Mapping[str, Target] | None = None,
        config: Any = None,
    ) -> None:
        self._nets, self._objectives, self._targets = nets, objectives, targets or {}
        self._config = config
        for name in [*self._targets, *(net for each in objectives.values() for net in each.trains)]:
            if name not in nets:
                raise UsageError(f"The Trainer has no network {name!r}. {suggest(name, nets)}")

    def init(self, key: Array) -> TrainerState:
        """Initialises each network from a key of its own, and each target network as a copy."""
        keys = jax.random.split(key, len(self._nets))
        nets: dict[str, Variables] = {}
        for (name, net), own_key in zip(self._nets.items(), keys, strict=True):
            nets[name] = net._init(own_key, self.bind(nets, own_key))
        optimisers = {
            name: {net: optimiser.init(nets[net].params) for net, optimiser in objective.trains.items()}
            for name, objective in self._objectives.items()
        }
        targets = {name: jax.tree.map(jnp.copy, nets[name]) for name in self._targets}
        return TrainerState(nets, targets, optimisers, jnp.zeros((), jnp.int32))

    def bind(
        self, nets: Mapping[str, Variables], key: Array | None = None, context: Context | None = None
    ) -> Any:
        """Makes some or all of `state.nets` callable by name, as in `.q(obs)`, and not in training mode.

        They compute in float32. Inside an update, give its `context` to compute in the learner's precision.
        """
        return Bound(self._nets, nets, key, precision=(context or Context()).precision)

    def declare(
        self,
        *,
        q_values: Callable[[Any, Tree, Tree], Array] | None = None,
        distribution: Callable[[Any, Tree, Tree], Any] | None = None,
        values: Callable[[Any, Tree, Tree], Array] | None = None,
        critic: Callable[[Any, Tree, Array], Array] | None = None,
    ) -> Inspect:
        """Makes a Policy's `inspect`, for an agent that publishes some or all of `state.nets`.

        Each argument gives the field of `Estimates` of its name. It is a function of `(net, obs, carry)`, and
        `critic` is one of `(net, obs, action)`. `net` also has the networks that are not published, if the
        learner's state is known. Otherwise a function that calls one of those gives no estimate.

        Example:
            ```python
            Policy(act, inspect=trainer.declare(q_values=lambda net, obs, carry: net.q(obs)))
            ```
        """

        def inspect(params: Tree, carry: Tree, obs: Tree, state: Tree, action: Array) -> Estimates:
            if not isinstance(params, Mapping):
                raise UsageError("Trainer.declare needs an agent that publishes a dict of networks by name.")
            own = (
                each.nets for each in parts_of(state, TrainerState) if each.nets.keys() == self._nets.keys()
            )
            net = self.bind({**next(own, {}), **params}, jnp.zeros(2, jnp.uint32))

            def read(function: Callable[..., Any] | None, last: Tree) -> Any:
                try:
                    return function(net, obs, last) if function else None
                except NoSuchNetwork:
                    if state is not None:
                        raise
                    return None

            return Estimates(
                read(q_values, carry), read(distribution, carry), read(values, carry), read(critic, action)
            )

        return inspect

    def step(
        self, state: TrainerState, batch: Tree, context: Context, key: Array
    ) -> tuple[TrainerState, Report]:
        """Takes one gradient step on every objective that is due, then updates the target networks.

        The Report has every objective's metrics, and the error of the first objective that reports one.
        """
        state = state._replace(count=state.count + 1)
        metrics: dict[str, Array] = {}
        error = None
        for index, (name, objective) in enumerate(self._objectives.items()):
            learn = functools.partial(self._learn, name, batch, context, jax.random.fold_in(key, index))
            is_due = objective.every == 1 or context.validating
            state, report = learn(state) if is_due else _learn_periodically(objective.every, learn, state)
            metrics.update(report.metrics)
            error = report.error if error is None else error
        targets = {
            name: _update_target(target, state.count, state.nets[name], state.targets[name])
            for name, target in self._targets.items()
        }
        return state._replace(targets=targets), Report(metrics, error)

    def epochs(
        self,
        state: TrainerState,
        batch: Tree,
        context: Context,
        key: Array,
        *,
        epochs: int,
        minibatch: int,
        stop: Callable[[Mapping[str, Array]], Array] | None = None,
    ) -> tuple[TrainerState, Report]:
        """Makes `epochs` passes over `batch`, with one `step` for each shuffled minibatch.

        Examples left over after the last whole minibatch are skipped in that epoch. Once `stop(metrics)` is
        true, that minibatch and all later ones are not applied, except that the very first is always applied.
        Metrics are averaged over the minibatches up to the stop.
        """
        batch = jax.tree.map(jnp.asarray, batch)
        size = len(jax.tree.leaves(batch)[0])
        minibatch = min(minibatch, size)
        order_key, step_key = jax.random.split(key)
        orders = jax.vmap(lambda key: accelerator.permutation(key, size))(jax.random.split(order_key, epochs))
        picks = orders[:, : size - size % minibatch].reshape(-1, minibatch)
        rows_at = accelerator.row_picker(batch)

        def one(carry: Any, inputs: Any) -> Any:
            (old, was_going), (pick, key, first) = carry, inputs
            new, report = self.step(old, devices.split(rows_at(pick)), context, key)
            going = was_going
            if stop is not None:
                going = was_going & (first | ~stop(report.metrics))
                new = jax.tree.map(lambda a, b: jnp.where(going, a, b), new, old)
            return (new, going), (report.metrics, was_going, going)

        inputs = picks, jax.random.split(step_key, len(picks)), jnp.arange(len(picks)) == 0
        (state, _), (metrics, seen, applied) = accelerator.scan(one, (state, jnp.array(True)), inputs)
        means = {name: jnp.mean(values, where=seen) for name, values in metrics.items()}
        return state, Report({**with_last_weight_norms(means, state), "gradient_steps": jnp.sum(applied)})

    def _learn(
        self, name: str, batch: Tree, context: Context, key: Array, state: TrainerState
    ) -> tuple[TrainerState, Report]:
        """Takes one gradient step on the objective `name`."""
        objective = self._objectives[name]
        net_key, target_key, loss_key = jax.random.split(key, 3)
        training = () if context.validating else objective.trains.keys() - context.frozen_statistics

        def total(params: dict[str, Tree]) -> Any:
            trained = {net: state.nets[net]._replace(params=params[net]) for net in params}
            net = Bound(self._nets, {**state.nets, **trained}, net_key, training, context.precision)
            target = Bound(self._nets, state.targets, target_key, precision=context.precision)
            arguments = self._config, net, target, batch, loss_key
            result = objective.loss(
                *arguments, **modes.taken_by(objective.loss, arguments, {"context": context})
            )
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Report)):
                raise UsageError(f"The loss {name!r} must return (loss for each example, Report).")
            _check_metrics(name, result[1].metrics)
            net_states = {each: net._variables[each].state for each in params}
            return _weighted_mean(name, result[0], batch), (result[1], net_states)

        params = {net: state.nets[net].params for net in objective.trains}
        (loss, (report, net_states)), grads = gradient_check.value_and_grad(name, total, params)
        nets, optimisers = dict(state.nets), {}
        with_metrics = dataclasses.replace(context, metrics=report.metrics)
        for net, optimiser in objective.trains.items():
            updates, optimisers[net] = optax.with_extra_args_support(optimiser).update(
                grads[net], state.optimisers[name][net], params[net], context=with_metrics
            )
            nets[net] = Variables(optax.apply_updates(params[net], updates), net_states[net])
        metrics = {f"{name}/{key}": jnp.mean(value) for key, value in report.metrics.items()}
        metrics.update({f"{name}/loss": loss, f"{name}/grad_norm": norm(grads)})
        metrics[f"{name}/weight_norm"] = norm([nets[net].params for net in params])
        state = state._replace(nets=nets, optimisers={**state.optimisers, name: optimisers})
        return state, Report(metrics, report.error)


def _learn_periodically(
    period: int, learn: Callable[..., Any], state: TrainerState
) -> tuple[TrainerState, Report]:
    """Calls `learn` on every `period`-th step.

    Its metrics are zero on the other steps, so they are multiplied by `period` to keep their mean right.
    """

    def run(state: TrainerState) -> Any:
        state, report = learn(state)
        return state, {name: period * value for name, value in report.metrics.items()}

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, state)[1])
    state, metrics = jax.lax.cond(state.count % period == 0, run, lambda state: (state, blank), state)
    return state, Report(metrics)


def _update_target(target: Target, count: Array, online: Variables, old: Variables) -> Variables:
    def move(new: Array, old: Array) -> Array:
        if target.rate == 1 or not jnp.issubdtype(new.dtype, jnp.floating):
            return new
        return optax.incremental_update(new, old, target.rate)

    if target.every == 1:
        return jax.tree.map(move, online, old)
    return jax.tree.map(
        lambda new, old: jnp.where(count % target.every == 0, move(new, old), old), online, old
    )
