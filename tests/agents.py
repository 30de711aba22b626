"""Agents that learn nothing, and keep what they were given."""

import jax
import jax.numpy as jnp

from repertory.core import Agent, Policy, Report


def scribe(source, room, error=None):
    """A factory for an agent whose state holds its first `room` batches. It acts on Counting's row number."""

    def act(params, carry, obs, context, key):
        return obs[:, 1] % 3, carry + 1, {"version": jnp.full(len(obs), params), "age": carry}

    def make_agent(task):
        length, batch = source.length, source.batch
        shapes = {"obs": (length + 1, 2), "first": (length + 1,), "carry": ()}
        shapes.update(dict.fromkeys(["action", "reward", "terminal", "version", "age", "weight"], (length,)))

        def init(key):
            kept = {
                name: jnp.zeros((room, batch, *shape), float if name == "weight" else int)
                for name, shape in shapes.items()
            }
            return {**kept, "count": jnp.zeros((), int)}

        def update(state, batches, context, key):
            chunk = batches["experience"]
            given = {**chunk._asdict(), **chunk.extras}
            kept = {
                name: state[name].at[state["count"]].set(given[name].astype(state[name].dtype))
                for name in shapes
            }
            noise = jax.random.uniform(key)
            return {**kept, "count": state["count"] + 1}, Report({"noise": noise}, error and error(chunk))

        policy = Policy(act, reset=lambda count, key: jnp.zeros(count, int))
        return Agent(
            sources={"experience": source},
            policy=policy,
            init=init,
            update=update,
            publish=lambda s: s["count"],
        )

    return make_agent
