"""What an agent's networks say about some observations, read from the calls that its policy makes.

The policy acts once, while its calls of networks are watched. So this serves any agent that has a `Trainer`,
and sees the observations just as the networks do, after any normalisation.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import spaces

from repertory.acting import policy_step
from repertory.core import nets
from repertory.core.agent import Agent
from repertory.core.chunk import Array, Tree
from repertory.core.task import Task
from repertory.core.trainer import TrainerState


class Outputs(NamedTuple):
    """For N observations. A field is None if the agent has no such thing. Values are in the learner's units.

    Attributes:
        action: the greedy actions.
        distribution: what the policy's network gives, if that is a distrax distribution.
        q_values: [N, actions] values, for an agent that acts by them.
        values: [N] state values, from a network for them.
        critic: gives the [N] values of N actions.
    """

    action: Array
    carry: Tree
    distribution: Any
    q_values: Array | None
    values: Array | None
    critic: Callable[[Array], Array] | None


def parts_of(tree: Tree, kind: type) -> list[Any]:
    """The outermost parts of a state that are of one kind."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, kind))
    return [each for each in leaves if isinstance(each, kind)]


def _by_step(output: Any, count: int, actions: int) -> Array | None:
    """A network's [N, actions] values. One with memory gives sequences of one step, and then its carry."""
    q = output[0] if type(output) is tuple else output
    return (
        q.reshape(count, actions)
        if getattr(q, "shape", ()) in ((count, actions), (count, 1, actions))
        else None
    )


def _all_networks(call: nets.Call, state: Tree) -> Any:
    """The policy has only the networks that are published. The learner's state has the others."""
    owner, known = call.bound._owner, call.bound._variables
    for each in parts_of(state, TrainerState):
        if each.nets.keys() == call.bound._networks.keys():
            known = {**each.nets, **known}
    return owner.bind(known, call.bound._key)


def read(
    agent: Agent, task: Task, state: Tree, params: Tree, carry: Tree, obs: Tree, first: Array
) -> Outputs:
    """Acts greedily with `params`. `state` is the learner's, or None if only the policy is known."""
    count, key = len(first), jnp.zeros(2, jnp.uint32)
    with nets.watching() as watched:
        acted = policy_step.step(
            agent.policy, params, carry, obs, first, policy_step.trained_context(True), key
        )
    calls = [each for each in watched if each.args and each.bound._owner]
    if not calls:
        return Outputs(acted.action, acted.carry, None, None, None, None)
    outputs = [getattr(each.output, "policy", each.output) for each in calls]
    distribution = next((each for each in reversed(outputs) if hasattr(each, "log_prob")), None)
    values = next((each.output.values for each in calls if hasattr(each.output, "policy")), None)
    net, inputs, custom_q_values = (
        _all_networks(calls[0], state),
        calls[0].args[0],
        calls[0].bound._owner.q_values,
    )
    in_policy_context: Any = calls[0].context.run
    q_values = critic = None
    if isinstance(task.action_space, spaces.Discrete) and distribution is None:
        output = (
            in_policy_context(custom_q_values, net, *calls[0].args) if custom_q_values else calls[-1].output
        )
        q_values = _by_step(output, count, int(task.action_space.n))
    elif "critic" in net._variables and len(net._networks["critic"]._example) == 2:
        critic = functools.partial(in_policy_context, custom_q_values or _mean_of_critics, net, inputs)
    if values is None and "value" in net._variables:
        values = in_policy_context(net.value, inputs)
    values = values.reshape(count) if getattr(values, "size", 0) == count else None  # type: ignore[union-attr]
    return Outputs(acted.action, acted.carry, distribution, q_values, values, critic)


def _mean_of_critics(net: Any, obs: Tree, action: Array) -> Array:
    return net.critic(obs, action).reshape(len(action), -1).mean(axis=1)
