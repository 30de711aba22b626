"""Checks on what a network's results depend on. They read its traced program, and compute nothing."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal
from jax.interpreters import partial_eval

from repertory.core import critic_keys
from repertory.core.agent import Context, Policy
from repertory.core.chunk import Tree
from repertory.core.errors import UsageError
from repertory.core.spaces import field_name, leaves

__all__: list[str] = []  # Agents reach this through `Network`.

# The batch that is traced has one of these prime sizes, of which no other axis is a multiple.
_BATCHES = (509, 521, 523)
_EXPLORING = "always_explores"
_KEY = jax.ShapeDtypeStruct((2,), np.uint32)
_DRAWS = ("random_bits", "random_gamma", "rng_bit_generator")
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_CALLS = ("jit", "pjit")
_SCOPE = re.compile(r"net\.(\w+)")
_CURE = (
    "Give the network an argument `training`, or a Flax module a field of that name, and use dropout or a "
    "batch's statistics only `if training`."
)


def scope(network: str) -> Any:
    """A context that marks the operations traced inside it as a network's."""
    return jax.named_scope(f"net.{network}")


def exploring() -> Any:
    """A context that marks a policy that explores even beside a greedy one, as self-play's opponents do."""
    return jax.named_scope(_EXPLORING)


class _Live(NamedTuple):
    """The operations, each with its nested scopes' names, and the ids of the values that a result needs."""

    operations: list[tuple[Any, str]]
    values: set[int]


def _operands(jaxpr: Any) -> list[Sequence[Any]]:
    """For each operation, the operands that can affect its result.

    So `noise * training` and `jnp.where(training, noisy, x)` need no noise once `training` is False.
    """
    zeros, found = set[int](), list[Sequence[Any]]()
    for each in jaxpr.eqns:
        operands = each.invars
        if each.primitive.name == "mul" and any(
            not np.any(operand.val) if isinstance(operand, Literal) else id(operand) in zeros
            for operand in operands
        ):
            zeros.add(id(each.outvars[0]))
            operands = []
        elif each.params.get("name") == "_where" and isinstance(operands[0], Literal):
            operands = [operands[1 if np.all(operands[0].val) else 2]]
        found.append(operands)
    return found


def _live(jaxpr: Any, results: Sequence[Any], outer_scopes: str = "") -> _Live:
    """Walks back from `results`, and into the programs of any calls, loops and branches on the way."""
    live = _Live([], set(map(id, results)))
    for each, operands in zip(reversed(jaxpr.eqns), reversed(_operands(jaxpr)), strict=True):
        if not any(wanted := [id(result) in live.values for result in each.outvars]):
            continue
        scopes = f"{outer_scopes}/{each.source_info.name_stack}"
        live.operations.append((each, scopes))
        live.values.update(map(id, operands))
        parameters = jax.tree.leaves(list(each.params.values()))
        programs: list[Any] = [getattr(part, "jaxpr", part) for part in parameters if hasattr(part, "eqns")]
        for inner in programs:
            is_call = each.primitive.name in _CALLS
            own = [result for index, result in enumerate(inner.outvars) if not is_call or wanted[index]]
            live.operations.extend(_live(inner, own, scopes).operations)
    return live


def _has_batch_axis(sizes: Sequence[int], batch: int) -> bool:
    return any(size and size % batch == 0 for size in sizes)


def _combines_rows(operation: Any, batch: int) -> bool:
    if operation.primitive.name in _REDUCTIONS:
        axes = operation.params["axes"]
    elif operation.primitive.name == "dot_general":
        axes = operation.params["dimension_numbers"][0][0]
    else:
        return False
    return _has_batch_axis([operation.invars[0].aval.shape[axis] for axis in axes], batch)


def check_greedy(policy: Policy, params: Tree, carry: Tree, obs: Tree) -> None:
    """Refuses a network that makes a greedy action depend on chance, or on the other rows of its batch.

    Such a policy would act in one way when it is evaluated, and in another when it is deployed. The trees
    give only shapes, for a batch of one.
    """
    sizes = [size for leaf in jax.tree.leaves((params, carry, obs)) for size in leaf.shape]
    batch = min(_BATCHES, key=lambda batch: _has_batch_axis(sizes, batch))

    def act(key: Any, params: Tree, carry: Tree, obs: Tree, context: Context) -> Tree:
        return policy.act(params, carry, obs, context, key)[:2]

    def batched(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct((batch, *leaf.shape[1:]), leaf.dtype)

    context = Context(rank=np.ones(batch, np.float32), greedy=True)
    jaxpr = jax.make_jaxpr(act)(_KEY, params, *jax.tree.map(batched, (carry, obs)), context).jaxpr
    live = _live(jaxpr, jaxpr.outvars)
    uses_key = id(jaxpr.invars[0]) in live.values
    for operation, scopes in live.operations:
        if _EXPLORING in scopes or not (network := _SCOPE.search(scopes)):
            continue
        if _combines_rows(operation, batch):
            raise UsageError(
                f"In the greedy policy, the network {network[1]!r} combines the observations of a batch, as "
                f"batch norm does in training mode. Each action would depend on the others' inputs. {_CURE}"
            )
        # Draws from a constant key are constants, such as random features, unless each row gets its own.
        if operation.primitive.name in _DRAWS and (
            uses_key or _has_batch_axis(operation.outvars[0].aval.shape, batch)
        ):
            raise UsageError(
                f"In the greedy policy, the network {network[1]!r} draws random numbers, as dropout does in "
                f"training mode. One observation would get different actions. {_CURE} For noise that "
                "explores, give it an argument `greedy`, and add the noise only `if not greedy`."
            )


def needed_inputs(function: Callable[..., Any], *arguments: Tree) -> list[bool]:
    """For each leaf of the arguments, whether the function's result depends on it."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def check_critic_keys(policy: Policy, space: Any, params: Tree, carry: Tree, obs: Tree) -> None:
    """Refuses a policy whose actions depend on a critic key, at once or through its memory."""
    if not (hidden := critic_keys.paths(space)):
        return

    def actions(obs: Tree, params: Tree, carry: Tree, key: Any) -> Any:
        def step(carry: Tree, _: None) -> Any:
            action, after, _ = policy.act(params, carry, obs, Context(rank=np.ones(1, np.float32)), key)
            return jax.tree.map(lambda new, old: new.astype(old.dtype), after, carry), action

        return jax.lax.scan(step, carry, length=2)[1]

    for (path, _), is_needed in zip(
        leaves(space), needed_inputs(actions, obs, params, carry, _KEY), strict=False
    ):
        if is_needed and critic_keys.is_within(path, hidden):
            raise UsageError(
                f"The policy's actions depend on {field_name(path)}, which only critics may see, and which a "
                "saved policy would not get. Wrap its network in networks.for_policy(task.observation_space, "
                "network), or let it see every key with --critic-keys none."
            )


def brings_its_weights(init: Callable[[Any], Tree]) -> bool:
    """Whether `init` ignores its key, and gives matrices that were made beforehand."""
    jaxpr = jax.make_jaxpr(init)(_KEY).jaxpr
    live = _live(jaxpr, jaxpr.outvars)
    operands = [*jaxpr.outvars, *(each for operation, _ in live.operations for each in operation.invars)]
    constants = set(map(id, jaxpr.constvars))
    return id(jaxpr.invars[0]) not in live.values and any(
        each.aval.ndim > 1 and (isinstance(each, Literal) or id(each) in constants) for each in operands
    )
