"""All that an actor needs, as one value. There is no JAX in it, unless the policy runs in the actor."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from repertory.core.chunk import Tree
from repertory.data.items import ItemRecord, StepRows
from repertory.data.plan import Plan
from repertory.envs.batch import EnvBatch, Envs
from repertory.envs.games import Games
from repertory.envs.spec import EnvSpec
from repertory.envs.vector_batch import VectorBatch, VectorEpisodes
from repertory.runtime import seeds
from repertory.runtime.nodes import Node


class Runner(Protocol):
    """Runs a policy step by step for N environments, and keeps its memory.

    The caller writes the inputs of a row, calls `start` and then `wait`, and reads that row's outputs.
    """

    rows: StepRows

    def begin_rollout(self, params: Tree, steps: float, progress: float, rank: np.ndarray) -> None:
        """Sets the parameters and the Context's fields for the following steps."""

    def draw_keys(self) -> None:
        """Gives every row a new random key, as `begin_rollout` does. Call it before a row is used again."""

    def start(self, row: int, is_last: bool = False) -> None:
        """Asks for a row's outputs. `is_last` says that no other request will follow at once."""

    def wait(self) -> None:
        """Returns once the outputs have been written."""

    def disconnect(self) -> bool:
        """Drops the connection to a learner that has gone, and returns whether the carry was lost."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorSetup:
    """An actor's environments, its policy, and the items that it writes.

    Attributes:
        splits: how many streams are in each of an actor's splits, which take turns to step. With two, one
            steps while the other waits for its actions.
        make_runner: makes the policy's Runner, from the node, the split's index and a number of rows.
        decode_params: turns the published bytes into what that Runner takes as parameters, if it takes any.
        first_params: gives parameters to act with once at the start, if the policy compiles in the actor.
        has_curriculum: whether the actor makes the changes to its environments that the learner publishes.
            Otherwise it ignores them.
        items_in_a_write: the actor gathers at least this many before it writes, unless the budget is spent.
    """

    plan: Plan
    seed: int
    env: EnvSpec
    record: ItemRecord
    splits: tuple[int, ...]
    make_runner: Callable[[Node, int, int], Runner]
    decode_params: Callable[[bytes], Tree] | None
    first_params: Callable[[], Tree] | None
    has_curriculum: bool
    items_in_a_write: int = 1

    def envs_by_split(self, node: Node, stack: contextlib.ExitStack) -> list[Envs]:
        """An actor's environments, which `stack` will close."""
        splits: list[Envs] = []
        with _seeding(self.seed, node, sum(self.splits)) as env_seeds:
            for split, count in enumerate(self.splits):
                own, env_seeds = env_seeds[: count : self.plan.agents_per_env], env_seeds[count:]
                made: Envs
                if self.env.roster:
                    seed = seeds.derive(self.seed, *node.seed_names, "opponents", split)
                    made = Games(self.env, own).for_training(seed)
                elif self.env.steps_batches(self.plan.source):
                    made = (VectorEpisodes if self.plan.whole_episodes else VectorBatch)(self.env, own)
                else:
                    made = EnvBatch(self.env, own)
                splits.append(stack.enter_context(contextlib.closing(made)))
        return splits


def envs_to_play(env: EnvSpec, seed: int, node: Node, count: int, members: int | None = None) -> Envs:
    """Up to `count` copies that can play a fixed number of episodes, as an evaluation does.

    If a batch's members may be different tasks, it is one batch of `members`, the size that actors have.
    """
    if members and env.maker.may_mix_tasks:
        with _seeding(seed, node, members) as env_seeds:
            return VectorEpisodes(env, env_seeds)
    with _seeding(seed, node, count) as env_seeds:
        return (Games if env.roster else EnvBatch)(env, env_seeds, allow_fewer=True)


@contextlib.contextmanager
def _seeding(seed: int, node: Node, count: int) -> Iterator[list[int]]:
    """Gives each environment a seed of its own, and seeds the global generators that they may use."""
    seeds.seed_global_generators(seed, *node.seed_names, "making")
    yield [seeds.derive(seed, *node.seed_names, "env", i) for i in range(count)]
    # A constructor may have set a fixed seed, which would give every actor the same random numbers.
    seeds.seed_global_generators(seed, *node.seed_names, "stepping")
