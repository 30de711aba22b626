"""An agent, an environment and a plan, with the shapes that follow from them."""

import copy
import functools

import jax
import numpy as np
from gymnasium import spaces

from repertory.acting import policy_step
from repertory.acting.actor_setup import ActorSetup
from repertory.acting.policy_runner import CompiledStep, PolicyRunner
from repertory.acting.policy_step import export_policy
from repertory.core.agent import Agent, Context, main_source
from repertory.core.errors import UsageError
from repertory.core.sources import RUNNING_RETURN
from repertory.core.spaces import MixedActions
from repertory.data.item_layout import ItemLayout
from repertory.data.plan import Plan
from repertory.data.replay.service import Table
from repertory.envs.spec import EnvSpec
from repertory.runtime import seeds, xla
from repertory.runtime.devices import Devices
from repertory.runtime.nodes import Node
from repertory.runtime.trees import TreeLayout
from repertory.settings.run_settings import RunSettings


class Experiment:
    """The shapes and layouts of one run, which every node builds identically.

    Shapes come from tracing alone, so nothing here needs a device.

    Attributes:
        params: the layout of the published parameters as bytes.
        items: the layout of a replay item.
        table: the settings of replay or of the queue, and of its rate limiter.
        intake: how many new items cross to a replay on the device at once.
        batches: each source's batch size, by name.
        compiled_step: gives a CompiledStep, from its `count`, `greedy` and any `keeps_frames`.
        exported_policy: gives the policy as a `jax.export` program, from the keyword `greedy`.
    """

    def __init__(
        self,
        agent: Agent,
        plan: Plan,
        *,
        env: EnvSpec,
        eval_env: EnvSpec,
        run: RunSettings,
        has_curriculum: bool,
    ) -> None:
        self.agent, self.plan, self.env, self.eval_env, self.seed = agent, plan, env, eval_env, run.seed
        self.devices, self.precision, self.has_curriculum = run.devices, run.precision, has_curriculum
        self.deterministic, self.acts_in_learner = run.deterministic, run.acts_in_learner
        self.replay_on = run.replay_on
        self.task = task = env.task()
        self.source_name, _ = main_source(agent)
        self.batches = {name: source.batch for name, source in agent.sources.items()}
        self.batches[self.source_name] = plan.batch
        key = seeds.random_key(0)
        self.state_shapes = jax.eval_shape(agent.init, key)
        self.params = TreeLayout(jax.eval_shape(agent.publish, self.state_shapes))
        self.carry_shapes = carry = jax.eval_shape(lambda key: agent.policy.reset(1, key), key)
        acted = jax.eval_shape(
            functools.partial(policy_step.step, agent.policy),
            *(self.params.shapes, carry, task.observation, np.ones(1, bool), Context(), key),
        )
        is_discrete = not isinstance(task.action_space, spaces.Box | MixedActions)
        if acted.action.shape != task.action.shape or (is_discrete and acted.action.dtype.kind not in "biu"):
            raise UsageError(
                f"For one observation the policy gives actions of shape {acted.action.shape} and dtype "
                f"{acted.action.dtype}. {task.action_space} needs {task.action.shape}, {task.action.dtype}."
            )
        has_room = isinstance(acted.extras, dict) and RUNNING_RETURN in acted.extras
        if getattr(plan.source, "running_return", None) is not None and not has_room:
            raise UsageError(f"Replay.running_return needs a policy whose extras have {RUNNING_RETURN!r}.")
        self.items = ItemLayout(
            plan.geometry, task.observation, acted.action, acted.extras, carry, env.stacked, env.kept_shapes
        )
        self.table, self.intake = plan.table(self.items.item_bytes), plan.intake(self.items.item_bytes)
        self.compiled_step = functools.cache(
            functools.partial(CompiledStep, agent.policy, self.params.shapes, self.items.shapes)
        )
        self.exported_policy = functools.cache(
            functools.partial(export_policy, agent.policy, self.params.shapes, carry, task.observation)
        )

    def with_seed(self, seed: int) -> "Experiment":
        """The same experiment for another seed. The two share what either has traced."""
        other = copy.copy(self)
        other.seed = seed
        return other

    @property
    def replay_bytes(self) -> int:
        return self.table.size * self.items.item_bytes

    def service_table(self, restored: int) -> Table:
        """The replay service's table, for a learner that starts with `restored` items from a checkpoint."""
        if self.replay_on == "device":
            return self.plan.intake_table(self.items.item_bytes)
        return self.table.restoring(restored)

    def open_devices(self) -> Devices:
        """The learner's devices. Only its own process may call this."""
        return Devices(self.devices, self.batches, self.deterministic)

    @property
    def is_small(self) -> bool:
        """Whether an update is too little work to share among threads."""
        leaves = jax.tree.leaves(self.state_shapes)
        work = sum(leaf.size for leaf in leaves) * self.plan.batch * self.plan.source.length
        return work < xla.SMALL_UPDATE

    def policy_runner(self, node: Node, count: int, rows: int, greedy: bool) -> PolicyRunner:
        """Makes a node's PolicyRunner for `count` environments, with buffers for `rows` steps."""
        return PolicyRunner(
            self.compiled_step(count, greedy), rows, seeds.derive(self.seed, *node.seed_names)
        )

    @property
    def actor_setup(self) -> ActorSetup:
        """The setup of an actor that runs the policy itself, for all of its environments at once."""
        count = self.plan.envs_per_actor
        return ActorSetup(
            plan=self.plan,
            seed=self.seed,
            env=self.env,
            record=self.items.record,
            splits=(count,),
            make_runner=lambda node, split, rows: self.policy_runner(node, count, rows, greedy=False),
            decode_params=self.params.from_bytes,
            first_params=self.params.zeros,
            has_curriculum=self.has_curriculum,
            # The learner would wait for a whole intake anyway, and fewer writes take less of its time.
            items_in_a_write=self.intake // max(1, self.plan.actors)
            if self.replay_on == "device" and self.plan.limited
            else 1,
        )
