"""An agent is a record of pure functions, as an optax optimiser is."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from repertory.core import modes
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.errors import UsageError
from repertory.core.sources import Dataset, Source

__all__ = ["Agent", "Context", "Estimates", "Policy", "Report", "datasets", "main_source"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """How far the run has got, and what kind of call this is.

    Schedules read it, so none needs a counter of its own or a recompilation. The fields from `greedy` on are
    static under jit, so a plain `if` can test them. An add-on passes its Context on to the agent inside.

    Attributes:
        steps: the environment steps taken so far by all actors, as a float. Offline, it counts updates.
        progress: the fraction of the step budget that has been used, from 0 to 1.
        rank: while acting, each of the N environments' position among all the run's environments, from 0 to
            1. It lets each environment explore at a different rate.
        evaluations: while learning, the number of evaluations so far, or offline, of validations.
        score: the latest evaluation's return, or the latest validation loss negated.
        metrics: inside an optimiser, what the loss has just reported, as for a rate that follows the KL.
        greedy: whether the policy should act without exploration.
        validating: whether this update only measures its losses on held-out data, and its new state will be
            discarded. The Trainer then runs networks out of training mode.
        precision: the type in which the Trainer computes wide layers, "float32" or "bfloat16".
        frozen_statistics: the names of networks that the Trainer trains out of training mode, so that batch
            norm uses its running statistics and leaves them as they are.
        inspector: while a policy is being inspected, what receives its `inspect` and the inputs of its `act`.
    """

    steps: Array = 0.0
    progress: Array = 0.0
    rank: Array = 0.0
    evaluations: Array = 0
    score: Array = 0.0
    metrics: Mapping[str, Array] | None = None
    greedy: bool = dataclasses.field(default=False, metadata={"static": True})
    validating: bool = dataclasses.field(default=False, metadata={"static": True})
    precision: str = dataclasses.field(default="float32", metadata={"static": True})
    frozen_statistics: frozenset[str] = dataclasses.field(default=frozenset(), metadata={"static": True})
    inspector: Callable[..., None] | None = dataclasses.field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Report:
    """What a loss or an update returns beside its main result: metrics, and errors for prioritised replay.

    Attributes:
        metrics: numbers to log. Arrays are averaged.
        error: the errors that become replay priorities. Their sign is ignored. Shape [B] refers to each
            window's first step, and [B, T] to its first T steps.
    """

    metrics: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    error: Array | None = None


class Estimates(NamedTuple):
    """What an agent's networks say about N observations. A field is None if the agent has no such thing.

    Attributes:
        q_values: [N, actions] values, for an agent that chooses Discrete actions by them.
        distribution: the distrax distribution from which the agent draws its actions.
        values: [N] state values.
        critic: a critic's [N] values of the actions that were asked about.
    """

    q_values: Array | None = None
    distribution: Any = None
    values: Array | None = None
    critic: Array | None = None


Inspect = Callable[[Tree, Tree, Tree, Tree, Array], Estimates]


def _no_memory(count: int, key: Array) -> Tree:
    return ()


@dataclasses.dataclass(frozen=True)
class Policy:
    """The functions that choose actions, for N environments at once.

    Attributes:
        act: `(params, carry, obs, context, key) -> (action, carry, extras)`. The arrays in `carry`, `obs` and
            the result have a leading dimension of N. Discrete actions count from 0. Box actions are flat, and
            [-1, 1] spans each bounded dimension; the environment receives a clipped copy. `extras` is stored
            with the step, and comes back as `Chunk.extras`.
        reset: `(N, key) -> carry`, which gives the memory that an episode starts with.
        log_prob: `(params, chunk) -> [B, T]` log-probabilities of the chunk's actions. It is None for a
            policy with no density.
        carry_is_noise: whether the carry only shapes exploration. A saved greedy policy then has no memory.
        inspect: `(params, carry, obs, state, action) -> Estimates`, for `load_agent` and `--init-from`.
            `Trainer.declare` makes one. Its first three arguments are whatever this `act` receives, so an
            add-on that wraps `act` keeps it. `state` is the learner's whole state, or None if it is unknown.
    """

    act: Callable[[Tree, Tree, Tree, Context, Array], tuple[Array, Tree, Tree]]
    reset: Callable[[int, Array], Tree] = _no_memory
    log_prob: Callable[[Tree, Chunk], Array] | None = None
    carry_is_noise: bool = False
    inspect: dataclasses.InitVar[Inspect | None] = None

    def __post_init__(self, inspect: Inspect | None) -> None:
        act = self.act

        def in_context(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> Any:
            with modes.setting(modes.GREEDY, context.greedy):
                # Only `act` knows its inputs, once the add-ons around it have normalised or unwrapped them.
                if inspect and context.inspector:
                    context.inspector(inspect, params, carry, obs)
                return act(params, carry, obs, context, key)

        object.__setattr__(self, "act", in_context)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agent:
    """A learning algorithm, with no loop or transport of its own.

    An add-on takes an Agent and returns one, usually through `dataclasses.replace`.

    Attributes:
        sources: where batches come from, by name: at most one Replay or Queue, which the actors fill, and any
            number of Datasets.
        policy: how to act with the published parameters.
        init: `key -> state`. The state is everything that the learner keeps between updates.
        update: `(state, {name: Chunk}, context, key) -> (state, Report)`.
        publish: `state -> params`, which picks out the part of the state that the policy needs.
    """

    sources: Mapping[str, Source]
    policy: Policy
    init: Callable[[Array], Tree]
    update: Callable[[Tree, Mapping[str, Chunk], Context, Array], tuple[Tree, Report]]
    publish: Callable[[Tree], Tree]


def main_source(agent: Agent) -> tuple[str, Source]:
    """Returns the name and the source that the actors fill, or an offline agent's first Dataset."""
    filled: list[tuple[str, Source]]
    filled = [(name, source) for name, source in agent.sources.items() if not isinstance(source, Dataset)]
    if len(filled) > 1 or not agent.sources:
        raise UsageError(f"An agent needs one Replay or Queue, or else a Dataset. It has {len(filled)}.")
    return (filled or list(agent.sources.items()))[0]


def datasets(agent: Agent) -> dict[str, Dataset]:
    """Returns those of the agent's sources that are Datasets, by name."""
    return {name: source for name, source in agent.sources.items() if isinstance(source, Dataset)}
