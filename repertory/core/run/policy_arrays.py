"""Which arrays of a learner's state belong to the policy, and how far apart two policies act."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from repertory.acting import inspection
from repertory.core.acting import policy_step
from repertory.core.agent import Agent, main_source
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.run.self_play import Pool
from repertory.core.sources import Replay
from repertory.core.task import Task
from repertory.core.trainer import TrainerState
from repertory.runtime.trees import is_key


def _read_by_policy(agent: Agent, task: Task, state: Tree) -> set[int]:
    """The indices of the leaves on which an action depends. A value head in the same network is not one."""

    def act(state: Tree) -> Array:
        key, context = jnp.zeros(2, jnp.uint32), policy_step.trained_context(greedy=False)
        carry, first = agent.policy.reset(1, key), np.zeros(1, bool)
        params = agent.publish(state)
        acted = policy_step.step(agent.policy, params, carry, task.observation, first, context, key)
        return acted.action

    program = jax.make_jaxpr(act)(state).jaxpr
    needed = set(map(id, program.outvars))
    for equation in reversed(program.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
    return {index for index, each in enumerate(program.invars) if id(each) in needed}


class PolicyArrays:
    """Picks the policy's floats out of a learner's state, and puts others in their place.

    They are the weights and the statistics that an action depends on. Networks with no weight matrix count
    too, such as SAC's temperature and MPO's duals. Those are tuned by how the policy responds to them, so
    they would run away if they learned while it could not.

    Attributes:
        with_statistics: the names of the policy's networks that have running statistics, as for batch norm.
    """

    def __init__(self, agent: Agent, task: Task) -> None:
        shapes = jax.eval_shape(agent.init, jax.ShapeDtypeStruct((2,), jnp.uint32))
        leaves, structure = jax.tree.flatten(shapes)
        indices = jax.tree.unflatten(structure, range(len(leaves)))
        own = _read_by_policy(agent, task, shapes) - set(jax.tree.leaves(inspection.parts_of(indices, Pool)))
        networks = [each for part in inspection.parts_of(indices, TrainerState) for each in part.nets.items()]
        self.with_statistics = {name for name, net in networks if own & set(jax.tree.leaves(net.state))}
        for network in (jax.tree.leaves(net) for _, net in networks):
            if all(leaves[index].ndim < 2 for index in network):
                own.update(network)
        self._indices = [index for index in sorted(own) if is_float(leaves[index])]

    def of(self, state: Tree) -> list[Array]:
        leaves = jax.tree.leaves(state)
        return [leaves[index] for index in self._indices]

    def replace(self, state: Tree, arrays: Sequence[Array]) -> Tree:
        leaves, structure = jax.tree.flatten(state)
        for index, array in zip(self._indices, arrays, strict=True):
            leaves[index] = array
        return jax.tree.unflatten(structure, leaves)


def is_float(leaf: Array) -> bool:
    return not is_key(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def action_distance(agent: Agent, task: Task, one: Tree, other: Tree, chunk: Chunk, key: Array) -> Array:
    """The mean absolute difference between the actions that two states' policies sample with the same noise.

    Each difference counts as 1 at most. So for discrete actions, it is the share of them that differ.
    """
    source = main_source(agent)[1]
    length = source.stride if isinstance(source, Replay) else source.length  # Replay's windows overlap.
    steps = jax.tree.map(lambda leaf: leaf[:, :length].swapaxes(0, 1), (chunk.obs, chunk.first))

    def actions(state: Tree) -> Array:
        params, context = agent.publish(state), policy_step.trained_context(greedy=False)

        def step(before: Tree, seen: Tree) -> tuple[Tree, Array]:
            (carry, key), (obs, first) = before, seen
            acted = policy_step.step(agent.policy, params, carry, obs, first, context, key)
            carry = jax.tree.map(lambda new, old: new.astype(old.dtype), acted.carry, carry)
            return (carry, acted.key), acted.action.reshape(len(acted.action), -1).astype(jnp.float32)

        return jax.lax.scan(step, (chunk.carry, key), steps)[1]

    difference = jnp.abs(actions(one) - actions(other))
    if len(task.action_scale) == difference.shape[-1]:
        difference /= np.array(task.action_scale, np.float32)
    is_real = chunk.weight[:, :length].T > 0
    return jnp.sum(jnp.mean(jnp.minimum(difference, 1), axis=-1) * is_real) / jnp.maximum(jnp.sum(is_real), 1)
