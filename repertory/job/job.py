"""A Job: all that a node needs in order to build its part of a run, as one value that can be sent to it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
from gymnasium.spaces import Box

from repertory.acting.teacher import Teacher
from repertory.core import normalise
from repertory.core.agent import Agent, Context, datasets, main_source
from repertory.core.errors import UsageError, one_line
from repertory.core.sources import Dataset, Queue
from repertory.core.spaces import MixedActions
from repertory.core.task import TEACHER_ACTION, Task
from repertory.data.datasets import convert, dataset_files
from repertory.data.datasets.sampler import DatasetSampler
from repertory.data.plan import Plan
from repertory.envs import inspect_env
from repertory.envs.adapters import LibraryFactory
from repertory.envs.spec import EnvSpec
from repertory.job import building, fine_tuning, origins
from repertory.job.checksums import Checksum
from repertory.job.experiment import Experiment
from repertory.runtime import seeds
from repertory.runtime.console import Say
from repertory.runtime.nodes import Activity, Node, doing
from repertory.runtime.user_code import Factory
from repertory.settings.run_settings import RunSettings


def _without_random_warmup(agent: Agent) -> Agent:
    """Replay still fills before the first update. The policy is told that those steps are behind it."""
    warmup = getattr(main_source(agent)[1], "warmup", 0)

    def act(params: Any, carry: Any, obs: Any, context: Context, key: Any) -> Any:
        later = dataclasses.replace(context, steps=context.steps + warmup)
        return agent.policy.act(params, carry, obs, later, key)

    return dataclasses.replace(agent, policy=dataclasses.replace(agent.policy, act=act))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """An agent, an environment and their settings.

    Attributes:
        agent_name: a name that finds the factory again, if it has one.
        env_name: likewise for the environment.
        factory: makes the agent.
        config: the agent's settings.
        preset_config: those settings as the agent's defaults and its preset have them.
        env: the environment's spaces, and how to make it.
        run: the run's own settings.
        out: the run folder.
        has_dataset: whether the run has a dataset. A joined host knows this, but not where the dataset is.
        eval_env: the environment for evaluation, if it differs from `env`.
        teacher: the policy of `--teacher`. Only a learner needs it.
        needs_teacher: whether the agent has asked for a teacher's actions.
        has_curriculum: whether a callback changes the actors' environments, or did before a resume.
        skips_warmup: whether the policy acts from the start as it would after any random warm-up.
        has_trust_region: whether the learner keeps the policy near the one that it started from. With None,
            `with_agent` decides.
        has_new_task: whether a resume has changed the task, so that a trust region's scores no longer hold.
        agent_is_random: whether the factory draws from the global generators, and so depends on the seed.
        checksums: of the user's own code and data, as they were when the job was made.
        shortened: the default and the present value of each of the agent's settings that the budget has cut.
        runs_at_once: how many processes of a sweep share this machine's devices.
    """

    agent_name: str | None
    env_name: str | None
    factory: Factory
    config: Any
    env: EnvSpec
    run: RunSettings
    out: Path
    has_dataset: bool
    preset_config: Any = None
    eval_env: EnvSpec | None = None
    teacher: Teacher | None = None
    needs_teacher: bool = False
    has_curriculum: bool = False
    skips_warmup: bool = False
    has_trust_region: bool | None = None
    has_new_task: bool = False
    agent_is_random: bool = False
    checksums: tuple[Checksum, ...] = ()
    shortened: Mapping[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    runs_at_once: int = 1

    @property
    def title(self) -> str:
        """A description for people, such as "dqn on CartPole-v1"."""
        agent = origins.short_name(self.agent_name) if self.agent_name else origins.label(self.factory)
        if self.env.make_env is None:
            return f"{agent} on a dataset"
        if self.env_name:
            names_a_library = isinstance(self.env.make_env.source, LibraryFactory)
            return f"{agent} on {self.env_name if names_a_library else origins.short_name(self.env_name)}"
        made = self.env.make_env.registered
        return f"{agent} on {origins.label(self.env.make_env.source)}" + (f" ({made.id})" if made else "")

    @property
    def task(self) -> Task:
        return self.env.task(self.has_dataset)

    @property
    def splits(self) -> tuple[int, ...]:
        """The sizes of an actor's splits. If the learner acts, one half steps while the other waits."""
        count = self.run.envs_per_actor or 0
        # Two halves of a batch of different tasks would both hold its first tasks.
        stays_whole = self.env.why_only_one or (self.env.make_env and self.env.make_env.may_mix_tasks)
        is_halved = self.run.acts_in_learner and count > 1 and not stays_whole
        sizes = (count - count // 2, count // 2) if is_halved else (count,)
        return tuple(size * len(self.env.agents) for size in sizes)

    def log_file(self, node: Node) -> Path:
        return self.out / "logs" / f"{node.role}-{node.number}.log"

    def serialise(self) -> bytes:
        """The job as a pickle, for a launcher's own nodes. It is never stored, or sent through Reverb."""
        try:
            return cloudpickle.dumps(self)
        except Exception as error:
            raise UsageError(
                f"The agent or the environment cannot be sent to other processes. {one_line(error)}. "
                "Create such objects inside the factory, or use the inline launcher."
            ) from error

    def with_agent(self) -> tuple["Job", Agent]:
        """Calls the agent's factory, and returns the job with any spaces that the factory has asked for.

        Any random numbers that the factory draws are the same in every node. An agent that starts from
        another run gets a trust region, unless it is offline: then its dataset says what it should learn.
        """
        with seeds.global_generators(self.run.seed, "agent") as has_drawn:
            agent, _, env, asked = building.build(
                self.factory, self.config, self.env, self.has_dataset, bool(self.run.add_normaliser)
            )
            agent_is_random = has_drawn()
        is_offline = isinstance(main_source(agent)[1], Dataset)
        keep_info = tuple(sorted({*self.run.keep_info, *asked} - {TEACHER_ACTION}))
        if keep_info != env.kept_info and env.make_env and not is_offline:
            env = inspect_env.keeping_info(env, keep_info, seeds.derive(self.run.seed, "preflight"))
        agent = normalise.clip_rewards(agent) if self.run.clip_rewards else agent
        agent = self.teacher.labelling(agent) if self.teacher else agent
        has_trust_region = self.has_trust_region
        if has_trust_region is None:
            has_trust_region = self.run.init_from is not None and not is_offline
        job = dataclasses.replace(
            self,
            env=env,
            run=dataclasses.replace(self.run, keep_info=keep_info),
            needs_teacher=TEACHER_ACTION in asked,
            has_trust_region=has_trust_region,
            agent_is_random=agent_is_random,
        )
        if has_trust_region:
            actions = env.roster.actions.values() if env.roster else [env.actions]
            is_discrete = not any(isinstance(each.seen, Box | MixedActions) for each in actions)
            is_evaluated = self.run.eval_episodes > 0 and not self.has_new_task
            agent = fine_tuning.with_trust_region(agent, job.task, is_discrete, is_evaluated)
        return job, _without_random_warmup(agent) if self.skips_warmup else agent

    def agent(self) -> Agent:
        return self.with_agent()[1]

    def experiment(self, agent: Agent | None = None) -> Experiment:
        """Traces the shapes of the agent, which is built unless given. The run's size must be settled."""
        run, env, agent = self.run, self.env, agent or self.agent()
        assert run.steps is not None and run.actors is not None and run.envs_per_actor is not None
        (_, source), agents = main_source(agent), len(env.agents)
        if run.launcher == "compiled" and isinstance(source, Queue):
            source = dataclasses.replace(source, max_lag=0)  # Acting and learning take turns there.
        if isinstance(source, Queue):  # A game's rollout is one for each of its agents.
            source = dataclasses.replace(source, batch=source.batch * agents)
        plan = Plan(
            source=source,
            steps=run.steps,
            actors=run.actors,
            envs_per_actor=run.envs_per_actor * agents,
            agents_per_env=agents,
            learned_share=0.5 if env.roster and env.roster.pool else 1.0,
        )
        return Experiment(
            agent,
            plan,
            env=env,
            eval_env=dataclasses.replace(env, make_env=self.eval_env.make_env) if self.eval_env else env,
            run=run,
            has_curriculum=self.has_curriculum,
        )

    @doing(Activity.LOADING)
    def load_dataset(
        self, agent: Agent, arrays: Any = None, say: Say = lambda notice: None
    ) -> DatasetSampler | None:
        """Reads and checks the run's dataset, if it has one. `arrays` is a dataset that is in no file yet."""
        if not self.has_dataset:
            return None
        sources = datasets(agent)
        needs = {
            name for name in ("rewards", "terminals") for each in sources.values() if getattr(each, name)
        }
        is_offline = sources == agent.sources  # Only then is any of the data held out.
        # Demonstrations that a discriminator alone reads need no `info`.
        info_keys = self.run.keep_info if is_offline or "rewards" in needs else ()
        with dataset_files.opened(self.run.dataset if arrays is None else arrays) as columns:
            data = convert.to_chunk(columns, self.env, needs, info_keys)
        for notice in columns.account():
            say(notice)
        return DatasetSampler(data, sources, self.run.seed, self.run.validation if is_offline else 0)
