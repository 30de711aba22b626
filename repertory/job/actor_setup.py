"""All that an actor needs, as one value. There is no JAX in it, unless the policy runs in the actor."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from repertory.acting.runner import Runner
from repertory.core.chunk import Tree
from repertory.core.sources import Queue, Source
from repertory.data.items import ItemRecord
from repertory.data.plan import Plan
from repertory.envs.batch import EnvBatch, Envs
from repertory.envs.games import Games
from repertory.envs.maker import EnvMaker
from repertory.envs.vector_batch import VectorBatch
from repertory.runtime import seeds
from repertory.runtime.nodes import Node


def steps_batches(make_env: EnvMaker | None, source: Source) -> bool:
    """Whether actors step the environment's own batches. Whole episodes need single copies."""
    return bool(make_env and make_env.batched) and not (isinstance(source, Queue) and source.episodes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorSetup:
    """An actor's environments, its policy, and the items that it writes.

    Attributes:
        joint_actions: whether the agent picks among all combinations of a Dict's or a Tuple's choices.
        splits: how many environments are in each of an actor's splits, which take turns to step. With two,
            one steps while the other waits for its actions.
        make_runner: makes the policy's Runner, from the node, the split's index and a number of rows.
        decode_params: turns the published bytes into what that Runner takes as parameters.
        first_params: gives parameters to act with once at the start, if the policy compiles in the actor.
        has_curriculum: whether the actor makes the changes to its environments that the learner publishes.
            Otherwise it ignores them, since anyone who can reach Reverb could send some.
    """

    plan: Plan
    seed: int
    make_env: EnvMaker | None
    joint_actions: bool
    record: ItemRecord
    splits: tuple[int, ...]
    make_runner: Callable[[Node, int, int], Runner]
    decode_params: Callable[[bytes], Tree]
    first_params: Callable[[], Tree] | None
    has_curriculum: bool

    def single_envs(self, node: Node, count: int, allow_fewer: bool = False) -> EnvBatch:
        """Environments that can be stepped one by one. With `allow_fewer`, there may be fewer."""
        with self._making_envs(node, count) as (make_env, env_seeds):
            return EnvBatch(make_env, env_seeds, self.joint_actions, allow_fewer)

    def games(self, node: Node, count: int) -> Games:
        """Up to `count` copies of a game, for scoring a policy."""
        assert self.plan.roster is not None
        with self._making_envs(node, count) as (make_env, env_seeds):
            return Games(make_env, self.plan.roster, env_seeds, allow_fewer=True)

    def envs_by_split(self, node: Node, stack: contextlib.ExitStack) -> list[Envs]:
        """An actor's environments, which `stack` will close."""
        splits: list[Envs] = []
        with self._making_envs(node, sum(self.splits)) as (make_env, env_seeds):
            for count in self.splits:
                own, env_seeds = env_seeds[:count], env_seeds[count:]
                kind: Any = VectorBatch if steps_batches(make_env, self.plan.source) else EnvBatch
                if roster := self.plan.roster:
                    made: Any = Games(make_env, roster, own[:: len(roster.agents)], with_state=True)
                else:
                    made = kind(make_env, own, self.joint_actions)
                splits.append(stack.enter_context(contextlib.closing(made)))
        return splits

    @contextlib.contextmanager
    def _making_envs(self, node: Node, count: int) -> Iterator[tuple[EnvMaker, list[int]]]:
        """Gives each environment a seed of its own, and seeds the global generators that they may use."""
        assert self.make_env is not None
        seeds.seed_global_generators(self.seed, *node.seed_names, "making")
        yield self.make_env, [seeds.derive(self.seed, *node.seed_names, "env", i) for i in range(count)]
        # A constructor may have set a fixed seed, which would give every actor the same random numbers.
        seeds.seed_global_generators(self.seed, *node.seed_names, "stepping")
