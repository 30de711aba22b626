"""A greedy policy as a function of an environment's own arrays, and its comparison with the saved policy.

The `.jax` and the ONNX export both hold such a function. Its inputs and outputs have at most 32 bits, so that
it is the same whether or not the run, or the process that calls it, has JAX's 64-bit mode on.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from repertory.acting import policy_step
from repertory.core import spaces as nested
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.runtime import seeds, x64
from repertory.store.saved_policy import SavedPolicy

if TYPE_CHECKING:  # It imports the training libraries.
    from repertory.store.from_code import Rebuilt

_COMPARED_STEPS, _COMPARED_SIZES, _TOLERANCE, _NEAR_TIES = 3, (1, 64), 1e-4, 2


def _as_32_bits(dtype: Any) -> Any:
    return np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.uint32 if dtype == "uint32" else np.int32


def _holds(dtype: np.dtype, low: Any, high: Any) -> bool:
    """Whether an integer dtype holds every value between these bounds."""
    return np.iinfo(dtype).min <= int(np.min(low)) and int(np.max(high)) <= np.iinfo(dtype).max


def input_dtype(field: Any) -> np.dtype:
    """The dtype in which one field of the observation is taken.

    JAX would cut a larger integer to its last 32 bits, so a Box that has such values is taken as floats,
    as agents see it. Those bits are enough for a discrete value, which is counted from its `start`.
    """
    dtype = x64.narrowed(field.dtype.newbyteorder("="))
    is_cut = isinstance(field, spaces.Box) and dtype.kind in "iu" and not _holds(dtype, field.low, field.high)
    return np.dtype(np.float32) if is_cut else dtype


def _fits_32_bits(part: Any) -> bool:
    """Whether one part of the action space can be reached by arithmetic in 32 bits."""
    dtype = x64.narrowed(part.dtype)
    if not isinstance(part, spaces.Box):
        start = getattr(part, "start", 0)
        return _holds(dtype, start, start + (np.reshape(nested.choice_sizes(part), part.shape) - 1))
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = part.low.astype(np.float64), part.high.astype(np.float64)
        largest = np.maximum(np.abs(low), np.abs(high))
        own_step = np.spacing(largest.astype(part.dtype)) if dtype.kind == "f" else 1
        allowed = np.maximum(_TOLERANCE * (high - low), own_step)
        is_coarse = np.any((np.spacing(largest.astype(np.float32)) > allowed) & (high > low))
    return not is_coarse and (dtype.kind not in "iu" or _holds(dtype, np.float32(low), np.float32(high)))


def check_actions(space: spaces.Space) -> None:
    """Refuses to export a policy whose actions would come out wrong in 32 bits."""
    for _, part in nested.leaves(space):
        if not _fits_32_bits(part):
            raise UsageError(
                f"The policy cannot be exported: an export computes actions in 32 bits, which are too few "
                f"for {part}. `repertory.load_policy` runs it. To export one, train on a smaller action "
                "space around 0, and add any offset afterwards."
            )


def _as_output(action: Array, part: Any) -> Array:
    """A bound such as 0.1 rounds outward in float32, so it is moved back inside the space."""
    action = action.astype(x64.narrowed(action.dtype))
    if part.dtype != np.float64:
        return action
    with np.errstate(over="ignore"):
        low, high = part.low.astype(np.float32), part.high.astype(np.float32)
    low = np.where(low < part.low, np.nextafter(low, high), low)
    high = np.where(high > part.high, np.nextafter(high, low), high)
    return jnp.minimum(jnp.maximum(action, low), high)


class DeployedPolicy:
    """Acts on N observations of the environment's own space, with all memory in one [N, memory_size] array.

    The memory's first column is 1 after any step, so that a row of zeros can start an episode.

    Args:
        saved: the policy, which gives the spaces.
        act: `(carry, fields, first) -> (action, carry)`, with observations and actions as agents see them.
        carry: the shapes of one episode's carry.
        memory_dtype: uint32 memory holds the carry's bits, and float32 memory its values.
    """

    def __init__(self, saved: SavedPolicy, act: Callable[..., Any], carry: Tree, memory_dtype: Any) -> None:
        self._saved, self._act, self._carry = saved, act, carry
        self.memory_dtype = np.dtype(memory_dtype)
        self.memory_size = 1 + sum(leaf.size for leaf in jax.tree.leaves(carry))

    def __call__(self, fields: Sequence[Array], memory: Array | None) -> tuple[Tree, Array | None]:
        """`fields` has each leaf of the space, in its `input_dtype`. Without memory, `memory` is None."""
        (action, memory), space = self._step(fields, memory), self._saved.action_space
        own = self._saved.actions.decode(action)
        parts = [_as_output(nested.pick(own, path), part) for path, part in nested.leaves(space)]
        return nested.nest(space, parts), memory

    def _step(self, fields: Sequence[Array], memory: Array | None) -> tuple[Array, Array | None]:
        """The action is as agents see it."""
        saved, count, seen = self._saved, fields[0].shape[0], []
        spaces_of = nested.leaves(saved.observation_space), nested.leaves(saved.observations.seen)
        for field, (_, own), (_, wanted) in zip(fields, *spaces_of, strict=True):
            start = np.asarray(getattr(own, "start", 0)).astype(np.int32)
            seen.append((field.astype(np.int32) - start if start.any() else field).astype(wanted.dtype))
        if memory is None:
            action, _ = self._act(policy_step.blank_carry(self._carry, count), seen, jnp.ones(count, bool))
            return action, None
        carry, first = self._unpack(memory)
        action, carry = self._act(carry, seen, first)
        return action, self._pack(carry, count)

    def check(self, run: Callable[..., Any], problem: str) -> None:
        """Raises UsageError unless `run`, which is some form of this function, acts as the saved policy does.

        Code that has changed since the run may still have parameters of the same shapes. Rounding may turn a
        near tie between two choices, so a rare difference is allowed there. `problem` starts the message.
        """
        errors = np.concatenate(list(self._differences(run)))
        if (wrong := np.sum(~(errors <= _TOLERANCE))) > _NEAR_TIES * bool(self._saved.actions.choices):
            raise UsageError(
                f"{problem}: its actions differ from the saved policy's for {wrong} of {len(errors)} "
                "observations. Has the agent's code changed since it was trained?"
            )

    def check_itself(self, problem: str) -> None:
        """`check` for the function under JAX. NumPy converts the actions, so they may need 64 bits."""
        step, saved = jax.jit(self._step), self._saved
        dtypes = [input_dtype(leaf) for _, leaf in nested.leaves(saved.observation_space)]

        def run(fields: list[np.ndarray], memory: Array | None) -> Any:
            action, memory = step(list(map(np.ndarray.astype, fields, dtypes)), memory)
            return saved.actions.decode(np.asarray(action)), memory

        self.check(run, problem)

    def _pack(self, carry: Tree, count: Any) -> Array:
        columns = [jnp.ones((count, 1), self.memory_dtype)]
        for leaf in jax.tree.leaves(carry):
            if self.memory_dtype == np.uint32:
                leaf = jax.lax.bitcast_convert_type(leaf.astype(_as_32_bits(leaf.dtype)), np.uint32)
            columns.append(leaf.astype(self.memory_dtype).reshape(count, math.prod(leaf.shape[1:])))
        return jnp.concatenate(columns, axis=1)

    def _unpack(self, memory: Array) -> tuple[Tree, Array]:
        """The carry, and whether each row starts an episode."""
        shapes, structure = jax.tree.flatten(self._carry)
        flag, *parts = jnp.split(memory, np.cumsum([1, *(leaf.size for leaf in shapes)])[:-1], axis=1)
        count, carry = memory.shape[0], []
        for part, leaf in zip(parts, shapes, strict=True):
            if self.memory_dtype == np.uint32:
                part = jax.lax.bitcast_convert_type(part, _as_32_bits(leaf.dtype))
            carry.append(part.reshape(count, *leaf.shape[1:]).astype(leaf.dtype))
        return jax.tree.unflatten(structure, carry), flag.reshape(count) == 0

    def _differences(self, run: Callable[..., Any]) -> Iterator[np.ndarray]:
        """For each random observation, how far apart the two actions are, as a share of their range."""
        saved, random = self._saved, np.random.default_rng(0)
        space, actions = saved.observation_space, saved.actions
        for count in _COMPARED_SIZES:
            memory = np.zeros((count, self.memory_size), self.memory_dtype) if saved.remembers else None
            for step in range(_COMPARED_STEPS):
                fields = [_samples(leaf, count, random) for _, leaf in nested.leaves(space)]
                action, memory = run(fields, memory)
                seen = saved.observations.convert(nested.nest(space, fields), (count,))
                wanted = actions.encode(actions.decode(saved.act(seen, np.full(count, step == 0))))
                error = actions.encode(jax.tree.map(np.asarray, action)) - 1.0 * wanted
                span = np.maximum(2, np.abs(wanted) * (wanted.dtype.kind == "f"))
                yield np.abs(error / span).reshape(count, -1).max(axis=1)


def from_export(saved: SavedPolicy) -> DeployedPolicy:
    """Runs the program that was saved with the policy, so it needs none of the agent's code."""

    def act(carry: list[Array], fields: list[Array], first: Array) -> Any:
        return saved.program.call(saved.params, carry, fields, first, seeds.random_key(0))

    carry = [jax.ShapeDtypeStruct((1, *leaf["shape"]), leaf["dtype"]) for leaf in saved.memory]
    return DeployedPolicy(saved, act, carry, np.uint32)


def from_agent(saved: SavedPolicy, built: "Rebuilt", memory_dtype: Any = np.uint32) -> DeployedPolicy:
    """Runs an agent that was rebuilt from its code, with the saved parameters."""

    def act(carry: Tree, fields: list[Array], first: Array) -> Any:
        obs, key = saved.completed(fields), np.zeros(2, np.uint32)
        acted = policy_step.trained_step(built.agent.policy, built.params, carry, obs, first, key, True)
        return acted.action, acted.carry

    return DeployedPolicy(saved, act, built.carry, memory_dtype)


def _samples(space: Any, count: int, random: np.random.Generator) -> np.ndarray:
    """Values of one field. In a Box of floats with wide bounds they are near 0, as real ones tend to be."""
    space.seed(int(random.integers(2**31)))
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f" and not np.all(space.high <= 255):
        values = np.clip(random.normal(size=(count, *space.shape)), space.low, space.high)
    else:
        values = np.array([space.sample() for _ in range(count)])
    return values.astype(space.dtype.newbyteorder("="))
