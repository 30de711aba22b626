"""Distils a source run's policy into a new one, by behaviour cloning and DAgger, and compares the two."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import spaces

from repertory.acting import policy_step
from repertory.core import nets, normalise, unit_norm
from repertory.core.agent import Estimates
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.errors import UsageError
from repertory.core.normalise import Normalised
from repertory.core.spaces import MixedActions, leaves, pick
from repertory.core.trainer import TrainerState, parts_of
from repertory.envs.actions import Actions
from repertory.envs.batch import FIRST, Envs
from repertory.job.experiment import Experiment
from repertory.job.fine_tuning import PolicyArrays
from repertory.store.saved_policy import SavedPolicy
from repertory.workflows.init_from import copying
from repertory.workflows.init_from.source_run import SourceRun

STREAMS = 8
_UPDATES, _LEARNING_RATE = 1_000, 2e-3
_BATCH, _BATCH_OF_IMAGES, _SEQUENCE = 256, 64, 32
# Q-values are fitted as logits at this temperature, so that they stay small beside the values to be learned.
_TEMPERATURE = 0.1

Act = Callable[[Tree, np.ndarray], np.ndarray]
Networks = dict[str, nets.Variables]


class Examples(NamedTuple):
    """[T, N] steps. `greedy` and `sampled` are the source's actions, in the form of the new agent's."""

    obs: Tree
    first: Array
    greedy: Array
    sampled: Array


class Streams(Protocol):
    """N sequences of observations."""

    def __len__(self) -> int: ...

    def start(self) -> tuple[Tree, np.ndarray]:
        """The first observations, and whether each starts an episode."""

    def step(self, actions: np.ndarray) -> tuple[Tree, np.ndarray]: ...


class FromEnvs:
    def __init__(self, envs: Envs) -> None:
        self._envs = envs

    def __len__(self) -> int:
        return len(self._envs)

    def start(self) -> tuple[Tree, np.ndarray]:
        self._envs.restart()
        return self._latest()

    def step(self, actions: np.ndarray) -> tuple[Tree, np.ndarray]:
        self._envs.step(actions)
        return self._latest()

    def _latest(self) -> tuple[Tree, np.ndarray]:
        return copy.deepcopy(self._envs.observation), self._envs.row.step_type == FIRST


class FromDataset:
    """Reads on from random places in a dataset, whatever the actions."""

    def __init__(self, data: Chunk, seed: int) -> None:
        self._data, self._random = data, np.random.default_rng(seed)

    def __len__(self) -> int:
        return STREAMS

    def start(self) -> tuple[Tree, np.ndarray]:
        self._rows = self._random.choice(np.flatnonzero(self._data.first), STREAMS) - 1
        return self.step(np.empty(0))

    def step(self, actions: np.ndarray) -> tuple[Tree, np.ndarray]:
        self._rows = (self._rows + 1) % len(self._data.first)
        return jax.tree.map(lambda leaf: leaf[self._rows], self._data.obs), self._data.first[self._rows]


class Teacher:
    """The source's policy, greedy and exploring."""

    def __init__(self, source: SourceRun, actions: Actions, seed: int) -> None:
        self._policies = [each.without_critic_keys() for each in (source.greedy, source.sampling(seed))]
        self._actions = actions

    def label(self, streams: Streams, steps: int, student: Act | None = None) -> Examples:
        """Follows the student's actions if there is one, as in DAgger, and otherwise the source's samples."""
        return jax.tree.map(lambda *rows: np.stack(rows), *self._rows(streams, steps, student))

    def _rows(self, streams: Streams, steps: int, student: Act | None) -> Iterator[Examples]:
        obs, first = streams.start()
        for _ in range(max(2, steps // len(streams))):
            row = Examples(obs, first, *(self._act(policy, obs, first) for policy in self._policies))
            yield row
            obs, first = streams.step(student(obs, first) if student else row.sampled)

    def _act(self, policy: SavedPolicy, obs: Tree, first: np.ndarray) -> np.ndarray:
        """A source that knew only a dataset may have other dtypes, and other bounds to scale actions by."""
        fields = [pick(obs, path).astype(leaf.dtype) for path, leaf in leaves(policy.observations.seen)]
        return self._actions.encode(policy.actions.decode(policy.act(fields, first)))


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
            acted = self._step(greedy, params, obs, first, *memory)
            memory[:] = acted.carry, acted.key
            return np.asarray(acted.action)

        return act

    def agreement(self, state: Tree, examples: Examples) -> Agreement:
        act = self.acting(state, examples.first.shape[1], np.zeros(2, np.uint32), greedy=True)
        rows = (jax.tree.map(lambda leaf, t=t: leaf[t], examples[:2]) for t in range(len(examples.first)))
        actions = self._experiment.env.actions
        applied = [actions.encode(actions.decode(act(*row))) for row in rows]
        own, theirs = (np.reshape(each, (examples.first.size, -1)) for each in (applied, examples.greedy))
        size = self._box.shape[0] if self._box else 0
        same = (
            float(np.mean(np.all(own[:, size:] == theirs[:, size:], axis=1))) if self._has_choices else None
        )
        error = own[:, :size] - theirs[:, :size] if self._box else None
        return Agreement(same, None if error is None else float(np.sqrt(np.mean(error**2))))

    def fit(self, state: Tree, examples: Examples, key: Array) -> Tree:
        """Trains the policy's networks. The others get no gradient, and stay as they are.

        A network with batch norm is fitted in training mode, and its running statistics follow the examples.
        Otherwise the first updates would move those, and undo the fit.
        """
        state = copying.map_statistics(functools.partial(_started, examples), state)
        trainers, trained = parts_of(state, TrainerState), copying.trained_networks(state)
        networks = {name: net for each in trainers for name, net in each.nets.items() if name in trained}
        if not networks:
            raise UsageError("this agent has no Trainer, whose networks could be fitted")

        def loss(params: Tree, networks: Networks, examples: Examples, key: Array) -> tuple[Array, Networks]:
            networks = {name: net._replace(params=params[name]) for name, net in networks.items()}
            batch = self._draw(examples, key)
            value = self._loss(self._in_training(state, networks, {}), batch, examples, key)
            # The running statistics follow the batch's first step.
            statistics: dict[str, Tree] = {}
            obs, first = jax.tree.map(lambda leaf: leaf[0], batch[:2])
            published = self._in_training(state, networks, statistics)
            self._act(True, published, obs, first, self._blank_carry(len(first)), key)
            return value, {
                name: net._replace(state=statistics.get(name, net.state)) for name, net in networks.items()
            }

        fitted = jax.jit(functools.partial(_minimise, loss))(networks, examples, key)
        return copying.map_networks(fitted.get, state)

    def _in_training(self, state: Tree, networks: Networks, statistics: dict[str, Tree]) -> Tree:
        """The parameters to act with. A network with batch norm puts its new state into `statistics`."""

        def one(name: str, unfitted: nets.Variables) -> Any:
            net, keep = networks.get(name, unfitted), functools.partial(statistics.__setitem__, name)
            return (
                nets.InTraining(*net, jax.tree_util.Partial(keep))
                if name in self.arrays.with_statistics
                else net
            )

        return self._agent.publish(copying.map_networks(one, state))

    def _blank_carry(self, count: int) -> Tree:
        return policy_step.blank_carry(self._experiment.carry_shapes, count)

    def _act(
        self, greedy: bool, params: Tree, obs: Tree, first: Array, carry: Tree, key: Array
    ) -> policy_step.Acted:
        return policy_step.trained_step(self._agent.policy, params, carry, obs, first, key, greedy)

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
            greedy = self._act(True, params, row.obs, row.first, carry, jnp.zeros(2, jnp.uint32))
            if self._has_choices:
                found = policy_step.estimates(
                    self._agent.policy, params, greedy.before, row.obs, None, greedy.action
                )
                return greedy.carry, self._choices_loss(found or Estimates(), row)
            sampled = self._act(False, params, row.obs, row.first, carry, noise_key).action
            own = jnp.sqrt(jnp.mean((sampled - greedy.action) ** 2, axis=0) + 1e-8)
            loss = jnp.mean((greedy.action - row.greedy) ** 2)
            return greedy.carry, loss + 0.1 * jnp.mean((own - jnp.maximum(noise_std, copying.LEAST_STD)) ** 2)

        return jnp.mean(jax.lax.scan(one, self._blank_carry(count), batch)[1])

    def _choices_loss(self, seen: Estimates, row: Examples) -> Array:
        """The greedy labels fix the best action, and the sampled ones keep some of the source's entropy."""
        if seen.distribution is not None:
            return -jnp.mean(seen.distribution.log_prob(row.greedy) + seen.distribution.log_prob(row.sampled))
        if seen.q_values is None:
            raise UsageError(
                "this agent declares neither a distribution nor Q-values, which could be fitted. "
                + policy_step.HOW_TO_DECLARE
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
