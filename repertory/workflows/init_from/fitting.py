"""Compares a new agent's policy with a source's examples, and fits it to them by gradient descent."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import spaces

from repertory.acting import inspection, policy_step
from repertory.core import nets, normalise, unit_norm
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.core.normalise import Normalised
from repertory.core.spaces import MixedActions
from repertory.core.trainer import TrainerState
from repertory.job.experiment import Experiment
from repertory.job.fine_tuning import PolicyArrays
from repertory.workflows.init_from import copying
from repertory.workflows.init_from.source_run import Act, Examples

_UPDATES, _LEARNING_RATE = 1_000, 2e-3
_BATCH, _BATCH_OF_IMAGES, _SEQUENCE = 256, 64, 32
# Q-values are fitted as logits at this temperature, so that they stay small beside the values to be learned.
_TEMPERATURE = 0.1

Networks = dict[str, nets.Variables]


class Agreement(NamedTuple):
    """How the greedy actions of two policies compare. A field is None if actions have no such part.

    Attributes:
        same_choices: the share of steps in which all discrete choices are the same.
        distance: the root mean square difference of the continuous dimensions, which run from -1 to 1.
    """

    same_choices: float | None
    distance: float | None

    def is_within(self, tolerance: float) -> bool:
        return (self.same_choices is None or self.same_choices >= 1 - tolerance) and (
            self.distance or 0
        ) <= tolerance

    def __str__(self) -> str:
        same = "" if self.same_choices is None else f"is the same in {self.same_choices:.1%} of steps"
        near = "" if self.distance is None else f"differs by {self.distance / 2:.1%} of its range"
        return "The greedy action " + " and ".join(filter(None, [same, near]))


class Student:
    """The new agent's policy, as a function of the learner's state."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._agent, space = experiment, experiment.agent, experiment.task.action_space
        box = space.continuous if isinstance(space, MixedActions) else space
        self._box = box if isinstance(box, spaces.Box) else None
        self._has_choices = not isinstance(space, spaces.Box)
        has_memory = jax.tree.leaves(experiment.carry_shapes) and not self._agent.policy.carry_is_noise
        self._length = _SEQUENCE if has_memory else 1
        self.arrays = PolicyArrays(self._agent, experiment.task)
        self._step = jax.jit(self._act, static_argnums=0)

    def acting(self, state: Tree, count: int, key: Array, greedy: bool = False) -> Act:
        params, memory = self._agent.publish(state), [self._blank_carry(count), key]

        def act(obs: Tree, first: np.ndarray) -> np.ndarray:
            action, *memory[:] = self._step(greedy, params, obs, first, *memory)
            return np.asarray(action)

        return act

    def agreement(self, state: Tree, examples: Examples) -> Agreement:
        act = self.acting(state, examples.first.shape[1], np.zeros(2, np.uint32), greedy=True)
        rows = (jax.tree.map(lambda leaf, t=t: leaf[t], examples[:2]) for t in range(len(examples.first)))
        own, theirs = (
            np.reshape(each, (examples.first.size, -1))
            for each in ([act(*row) for row in rows], examples.greedy)
        )
        size = self._box.shape[0] if self._box else 0
        same = (
            float(np.mean(np.all(own[:, size:] == theirs[:, size:], axis=1))) if self._has_choices else None
        )
        error = (
            np.clip(own[:, :size], self._box.low, self._box.high) - theirs[:, :size] if self._box else None
        )
        return Agreement(same, None if error is None else float(np.sqrt(np.mean(error**2))))

    def fit(self, state: Tree, examples: Examples, key: Array) -> Tree:
        """Trains the policy's networks. The others get no gradient, and stay as they are.

        A network with batch norm is fitted in training mode, and its running statistics follow the examples.
        Otherwise the first updates would move those, and undo the fit.
        """
        state = copying.map_statistics(functools.partial(_started, examples), state)
        trainers, trained = inspection.parts_of(state, TrainerState), copying.trained_networks(state)
        networks = {name: net for each in trainers for name, net in each.nets.items() if name in trained}
        if not networks:
            raise UsageError("this agent has no Trainer, whose networks could be fitted")

        def with_networks(networks: Networks) -> Tree:
            return copying.map_networks(networks.get, state)

        def loss(params: Tree, networks: Networks, examples: Examples, key: Array) -> tuple[Array, Networks]:
            networks = {name: net._replace(params=params[name]) for name, net in networks.items()}
            published, batch = self._agent.publish(with_networks(networks)), self._draw(examples, key)
            with nets.in_mode(self.arrays.with_statistics, training=True):
                value = self._loss(published, batch, examples, key)
                return value, {**networks, **self._with_new_statistics(published, batch, key, networks)}

        return with_networks(jax.jit(functools.partial(_minimise, loss))(networks, examples, key))

    def _with_new_statistics(self, params: Tree, batch: Examples, key: Array, networks: Networks) -> Networks:
        """The networks whose running statistics have changed by acting on the batch's first step."""
        if not (names := self.arrays.with_statistics & networks.keys()):
            return {}
        obs, first = jax.tree.map(lambda leaf: leaf[0], batch[:2])
        with nets.watching() as calls:
            self._act(True, params, obs, first, self._blank_carry(len(first)), key)
        return {name: net for call in calls for name, net in call.bound._variables.items() if name in names}

    def _blank_carry(self, count: int) -> Tree:
        shapes = self._experiment.carry_shapes
        return jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape[1:]), leaf.dtype), shapes)

    def _act(self, greedy: bool, params: Tree, obs: Tree, first: Array, carry: Tree, key: Array) -> Any:
        context = policy_step.trained_context(greedy)
        acted = policy_step.step(self._agent.policy, params, carry, obs, first, context, key)
        return (
            acted.action,
            jax.tree.map(lambda new, old: new.astype(old.dtype), acted.carry, carry),
            acted.key,
        )

    def _draw(self, examples: Examples, key: Array) -> Examples:
        """A batch of windows, each of which starts with a new memory."""
        (steps, streams), keys = examples.first.shape, jax.random.split(key, 3)
        is_large = sum(leaf[0, 0].size for leaf in jax.tree.leaves(examples.obs)) > 10_000
        length = min(self._length, steps)
        count = max(2, (_BATCH_OF_IMAGES if is_large else _BATCH) // length)
        rows = jax.random.randint(keys[0], (count,), 0, steps - length + 1) + np.arange(length)[:, None]
        columns = jax.random.randint(keys[1], (count,), 0, streams)
        batch = jax.tree.map(lambda leaf: leaf[rows, columns], examples)
        return batch._replace(first=batch.first.at[0].set(True))

    def _loss(self, params: Tree, batch: Examples, examples: Examples, key: Array) -> Array:
        count, noise_key = batch.first.shape[1], jax.random.split(key, 3)[2]
        noise_std = jnp.sqrt(jnp.mean(1.0 * (examples.sampled - examples.greedy) ** 2, axis=(0, 1)))

        def one(carry: Tree, row: Examples) -> Any:
            seen = inspection.read(
                self._agent, self._experiment.task, None, params, carry, row.obs, row.first
            )
            loss = self._choices_loss(seen, row) if self._has_choices else 0
            if self._box and not self._has_choices:
                sampled = self._act(False, params, row.obs, row.first, carry, noise_key)[0]
                own = jnp.sqrt(jnp.mean((sampled - seen.action) ** 2, axis=0) + 1e-8)
                loss = jnp.mean((seen.action - row.greedy) ** 2)
                loss += 0.1 * jnp.mean((own - jnp.maximum(noise_std, copying.LEAST_STD)) ** 2)
            return jax.tree.map(lambda new, old: new.astype(old.dtype), seen.carry, carry), loss

        return jnp.mean(jax.lax.scan(one, self._blank_carry(count), batch)[1])

    def _choices_loss(self, seen: inspection.Outputs, row: Examples) -> Array:
        """The greedy labels fix the best action, and the sampled ones keep some of the source's entropy."""
        if seen.distribution is not None:
            return -jnp.mean(seen.distribution.log_prob(row.greedy) + seen.distribution.log_prob(row.sampled))
        if seen.q_values is None:
            raise UsageError(
                "this agent's policy gives neither a distribution nor Q-values, which could be fitted"
            )
        return jnp.mean(
            optax.softmax_cross_entropy_with_integer_labels(seen.q_values / _TEMPERATURE, row.greedy)
        )


def _started(examples: Examples, part: Normalised) -> Tree:
    """A new normaliser starts from the examples. Otherwise the first update would undo the fit."""
    if not normalise.is_for_observations(part):
        return part.statistics
    fields, everywhere = jax.tree.leaves(examples.obs), np.ones(examples.first.shape, bool)
    return {i: each if each.total else each.add(fields[i], everywhere) for i, each in part.statistics.items()}


def _minimise(loss: Callable[..., Any], networks: Networks, examples: Examples, key: Array) -> Networks:
    """Layers of a fixed norm keep it, or the agent's own optimiser would rescale them at its first step."""
    schedule = optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, _UPDATES // 20, _UPDATES)
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule))
    rescaling = unit_norm.rescaling(optax.identity())

    def params_of(networks: Networks) -> Tree:
        return {name: net.params for name, net in networks.items()}

    def moved(net: nets.Variables, updates: Tree) -> nets.Variables:
        updates, _ = rescaling.update(updates, rescaling.init(net.params), net.params)
        return net._replace(params=optax.apply_updates(net.params, updates))

    def step(carry: Any, key: Array) -> Any:
        gradients, networks = jax.grad(loss, has_aux=True)(params_of(carry[0]), carry[0], examples, key)
        updates, state = optimiser.update(gradients, carry[1])
        return ({name: moved(net, updates[name]) for name, net in networks.items()}, state), None

    start = networks, optimiser.init(params_of(networks))
    return jax.lax.scan(step, start, jax.random.split(key, _UPDATES))[0][0]
