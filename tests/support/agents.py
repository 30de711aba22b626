"""Agents that learn nothing, and keep what they were given."""

import dataclasses
import time

import jax
import jax.numpy as jnp

from repertory.agents import dqn, sac
from repertory.core import Agent, Policy, Priority, Queue, Replay, Report


def recording_agent(source, room, error=None):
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


@dataclasses.dataclass(frozen=True)
class Ticker:
    source: str = "replay"
    pack: int = 4
    start: float = 0.0
    gain: float = 1.0
    nan_at: int = -1
    compile_seconds: float = 0.0
    update_seconds: float = 0.0


def ticker(task, config=Ticker()):
    """Counts its updates, and reports what it was given. It is quick to compile, for tests of processes."""
    source = {
        "replay": Replay(
            batch=4, warmup=200, ratio=0.25, pack=config.pack, capacity=2000, priority=Priority()
        ),
        "rounds": Queue(length=20, batch=4),
        "queue": Queue(length=20, batch=4, max_lag=2),
    }[config.source]

    def act(params, carry, obs, context, key):
        count = len(jax.tree.leaves(obs)[0])
        return jnp.zeros(count, int), carry, jnp.full(count, params)

    def update(state, batches, context, key):
        time.sleep(config.compile_seconds)
        if config.update_seconds:
            jax.debug.callback(lambda _: time.sleep(config.update_seconds), state["count"])
        chunk = batches["experience"]
        lag = state["count"] - chunk.extras
        metrics = {"progress": context.progress, "most_lag": jnp.max(lag), "least_lag": jnp.min(lag)}
        hidden = jnp.where(state["count"] == config.nan_at, jnp.nan, state["hidden"] + config.gain)
        new = {"count": state["count"] + 1, "hidden": hidden, "key": jax.random.fold_in(state["key"], 1)}
        return new, Report(metrics, error=chunk.reward[:, 0])

    return Agent(
        sources={"experience": source},
        policy=Policy(act),
        init=lambda key: {
            "count": jnp.int32(0),
            "hidden": jnp.float32(config.start),
            "key": jax.random.key(1),
        },
        update=update,
        publish=lambda state: state["count"],
    )


def renamed_sac(task, config=sac.Config()):  # noqa: B008
    """Stands for a user's own agent, whose policy cannot be rebuilt without its code."""
    return sac.make_agent(task, config)


def renamed_dqn(task, config=dqn.Config()):  # noqa: B008
    """Like `renamed_sac`, for Discrete actions."""
    return dqn.make_agent(task, config)


def drifter(task, config=Ticker()):
    """A ticker for Box actions, which drift with its count of updates. So no two policies act alike."""

    def act(params, carry, obs, context, key):
        action = jnp.sin(params / 1000 + obs / 7) * jnp.ones(task.action.shape)
        return action, carry, jnp.full(len(obs), params)

    return dataclasses.replace(ticker(task, config), policy=Policy(act))
