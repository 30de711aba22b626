"""An agent is a record of pure functions, as an optax optimiser is."""

import dataclasses
from collections.abc import Callable, Mapping

import jax

from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.errors import UsageError
from repertory.core.sources import Dataset, Source

__all__ = ["Agent", "Context", "Policy", "Report", "datasets", "main_source"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """Where the run stands. Schedules read it, so none needs a counter or a recompilation.

    Attributes:
        steps: environment steps so far over all actors, as a float. Offline, updates.
        progress: the share of the step budget that is spent, from 0 to 1.
        rank: while acting, [N]: each environment's place among all of the run's, from 0 to 1.
        evaluations: while learning, how many evaluations, or offline validations, there have been.
        score: the latest evaluation's return, or the latest validation loss negated.
        greedy: whether to act without exploration, or in an update, whether it only validates.
            A plain bool, fit for an `if`.
    """

    steps: Array = 0.0
    progress: Array = 0.0
    rank: Array = 0.0
    evaluations: Array = 0
    score: Array = 0.0
    greedy: bool = dataclasses.field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Report:
    """What a loss or an update has to say.

    Attributes:
        metrics: numbers to log. Arrays are averaged.
        error: the source of replay priorities, whose sign is ignored. [B] speaks of each window's
            first step, and [B, T] of its first T steps.
    """

    metrics: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    error: Array | None = None


def _no_memory(count: int, key: Array) -> Tree:
    return ()


@dataclasses.dataclass(frozen=True)
class Policy:
    """How to act, for N environments at once.

    Attributes:
        act: `(params, carry, obs, context, key) -> (action, carry, extras)`, all with N leading.
            Discrete actions count from 0. Box actions are flat, and [-1, 1] spans each bounded
            dimension; the environment receives a clipped copy.
        reset: `(N, key) -> carry`, the memory that an episode starts with.
        log_prob: `(params, chunk) -> [B, T]`, of the chunk's actions, where the policy has a density.
    """

    act: Callable[[Tree, Tree, Tree, Context, Array], tuple[Array, Tree, Tree]]
    reset: Callable[[int, Array], Tree] = _no_memory
    log_prob: Callable[[Tree, Chunk], Array] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agent:
    """A learning algorithm, with no loop or transport of its own.

    An add-on takes an Agent and returns one, usually through `dataclasses.replace`.

    Attributes:
        sources: by name, at most one Replay or Queue, which the actors fill, and any number of Datasets.
        policy: how to act with the published parameters.
        init: `key -> state`, all that the learner keeps.
        update: `(state, {name: Chunk}, context, key) -> (state, Report)`.
        publish: `state -> params`, the part that the policy needs.
    """

    sources: Mapping[str, Source]
    policy: Policy
    init: Callable[[Array], Tree]
    update: Callable[[Tree, Mapping[str, Chunk], Context, Array], tuple[Tree, Report]]
    publish: Callable[[Tree], Tree]


def main_source(agent: Agent) -> tuple[str, Source]:
    """The name and the description of the source that actors fill, or of an offline agent's first."""
    filled: list[tuple[str, Source]]
    filled = [(name, source) for name, source in agent.sources.items() if not isinstance(source, Dataset)]
    if len(filled) > 1 or not agent.sources:
        raise UsageError(f"An agent needs one Replay or Queue, or else a Dataset. It has {len(filled)}.")
    return (filled or list(agent.sources.items()))[0]


def datasets(agent: Agent) -> dict[str, Dataset]:
    """Returns those of the agent's sources that are Datasets, by name."""
    return {name: source for name, source in agent.sources.items() if isinstance(source, Dataset)}
