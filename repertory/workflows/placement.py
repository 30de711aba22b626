"""Fits a run to its machine: the launcher, the number of actors, and where inference and replay run.

The agent's settings fix how many environments there are, and so what is learned. The machine decides only
where they run. Nothing is timed, so the same machine always makes the same choice.
"""

import dataclasses
import functools
import sys
from typing import Any

import jax
from gymnasium.envs.registration import EnvSpec as Registration

from repertory.core.accelerator import forced
from repertory.core.errors import UsageError
from repertory.core.sources import Dataset, Queue, Replay, Source, has_rounds
from repertory.data.datasets.sampler import DatasetSampler
from repertory.envs.spec import EnvSpec
from repertory.job.experiment import Experiment
from repertory.launch.registry import LAUNCHERS
from repertory.runtime import machine
from repertory.runtime.console import Say
from repertory.settings.run_settings import MOST_ENVS, RunSettings

_ENVS, SHARED_ENVS = 8, 32  # Many actors that the user asks for share that many, and do not get 8 each.
_EXPECTED_JOINED_ACTORS = 4
_BYTES_OF_AN_ACTOR = 1e9  # With room to spare, for a simulator of any size and for the rest of the run.
# A step of these takes less time than a call of the policy. So an actor needs several, and few run inline.
_QUICK_ENVS = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
_QUICK_ENVS_OF_AN_ACTOR, _QUICK_ENVS_INLINE = 4, 32
_SHARE_FOR_REPLAY = 0.5  # By default, the rest of an accelerator's memory is left to the updates.


@dataclasses.dataclass(frozen=True)
class Machine:
    """One run's share of this machine, if `jobs` runs go at once."""

    jobs: int = 1

    @property
    def cores(self) -> int:
        return max(1, machine.usable_cores() // self.jobs)

    @functools.cached_property
    def accelerator(self) -> machine.Accelerator | None:
        if forced():
            return machine.Accelerator("the CPU as an accelerator", machine.memory_bytes())
        return machine.learners_accelerator()

    def most_actors(self, takes_turns: bool) -> int:
        """The learner and the evaluator get a core each, unless the learner `takes_turns` with the actors."""
        cores = self.cores if takes_turns else max(min(self.cores, 2), self.cores - 2)
        return max(1, min(cores, int(machine.memory_bytes() / self.jobs / _BYTES_OF_AN_ACTOR)))


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, max(1, most) + 1) if number % n == 0)


def is_on_a_cluster(run: RunSettings) -> bool:
    has_callers_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return run.launcher == "ray" and bool(run.ray_address or has_callers_ray)


def _total_envs(run: RunSettings, source: Source) -> int:
    """With replay the total is small, since many environments take long bursts of steps between updates."""
    return run.envs or (_largest_divisor(source.batch, MOST_ENVS) if isinstance(source, Queue) else _ENVS)


def _is_quick(env: EnvSpec) -> bool:
    source = env.make_env and not env.make_env.wrapped_in and env.make_env.source
    return isinstance(source, Registration) and str(source.entry_point).startswith(_QUICK_ENVS)


def _is_best_inline(run: RunSettings, source: Source, env: EnvSpec) -> bool:
    return _is_quick(env) and _total_envs(run, source) <= _QUICK_ENVS_INLINE


def wants_processes(run: RunSettings, source: Source, env: EnvSpec, here: Machine) -> bool:
    """Whether the run would be faster with a process for each node than in one, or could not run in one."""
    if isinstance(source, Dataset):
        return False
    if (run.actors or 1) > 1 or (env.why_only_one and (run.eval_episodes or not run.actors)):
        return True
    if run.deterministic and not has_rounds(source):
        return False
    if env.has_images and here.accelerator:
        return True
    return not run.actors and here.cores > 2 and not _is_best_inline(run, source, env)


def useful_actors(run: RunSettings, source: Source, env: EnvSpec, here: Machine) -> int:
    """How many actors, in processes of their own, would best share the environments of a settled run."""
    envs = (run.actors or 1) * (run.envs_per_actor or 1)
    open_run = dataclasses.replace(run, launcher="processes", actors=None, envs=envs, envs_per_actor=None)
    return 1 if _is_best_inline(open_run, source, env) else _actors(open_run, source, env, here)


def inference(run: RunSettings, source: Source, env: EnvSpec, here: Machine) -> Any:
    """A small network acts sooner on an actor's CPU than a request could reach an accelerator."""
    if run.inference or not LAUNCHERS[str(run.launcher)].has_inference_server or isinstance(source, Dataset):
        return run.inference or "actors"
    return "learner" if env.has_images and here.accelerator else "actors"


def _share_of(run: RunSettings, name: str, count: int) -> int:
    assert run.envs is not None
    if run.envs % count:
        raise UsageError(f"envs is {run.envs:,}, which is not a multiple of {name}, {count:,}.")
    return run.envs // count


def _envs_of_an_actor(source: Source, actors: int) -> int:
    """For a number of actors that the user has chosen."""
    if has_rounds(source):
        return _largest_divisor(source.batch, min(MOST_ENVS, source.batch // max(1, actors)))
    rollouts = min(MOST_ENVS, source.batch) // max(1, actors) if isinstance(source, Queue) else 0
    return max(2, rollouts, min(_ENVS, SHARED_ENVS // max(1, actors)))


def _actors(run: RunSettings, source: Source, env: EnvSpec, here: Machine) -> int:
    total, is_served = _total_envs(run, source), run.inference == "learner"
    if run.envs and run.envs_per_actor:
        return _share_of(run, "envs_per_actor", run.envs_per_actor)
    # Each part of a batch of different tasks would hold only its first ones.
    if LAUNCHERS[str(run.launcher)].in_process or env.maker.may_mix_tasks:
        return 1
    if run.envs and env.why_only_one and not env.steps_batches(source):
        return run.envs
    most = here.most_actors(has_rounds(source) and not is_served)
    if run.envs_per_actor:
        return _largest_divisor(max(1, total // run.envs_per_actor), most)
    # If the learner acts, one half of an actor's environments steps while the other waits.
    least = 1 if env.why_only_one else _QUICK_ENVS_OF_AN_ACTOR if _is_quick(env) else 1 + is_served
    return _largest_divisor(total, min(most, total // least))


def actors_and_envs(
    run: RunSettings, source: Source, env: EnvSpec, here: Machine, say: Say
) -> tuple[int, int]:
    """The number of actors, and of each one's environments. The run's launcher and inference are settled."""
    if isinstance(source, Dataset):
        if run.actors:
            say("No actors start: the agent learns from the dataset alone.")
        return 0, run.envs_per_actor or run.envs or _ENVS
    if run.actors == 0 and not run.port:
        raise UsageError("actors should be at least 1, not 0: this agent gathers its own experience.")
    if run.envs and run.port:
        raise UsageError("With a port, any number of actors may join. Give envs_per_actor, and not envs.")
    if run.envs and has_rounds(source) and run.envs > source.batch:
        raise UsageError(
            f"envs is {run.envs:,}, and a round has only {source.batch:,} rollouts. Raise agent.rollouts."
        )
    actors = _actors(run, source, env, here) if run.actors is None else run.actors
    if run.envs:
        each = _share_of(run, "actors", actors)
        if run.envs_per_actor not in (None, each):
            raise UsageError(
                f"{actors:,} actors of {run.envs_per_actor:,} environments are not {run.envs:,}."
            )
    elif run.envs_per_actor:
        each = run.envs_per_actor
    elif run.launcher == "compiled" and isinstance(source, Queue):
        return 1, _total_envs(run, source)
    elif run.actors is None and not run.port:
        each = _total_envs(run, source) // actors
    else:
        each = _envs_of_an_actor(source, actors + _EXPECTED_JOINED_ACTORS * bool(run.port))
    return actors, each


def replay_on(
    run: RunSettings, experiment: Experiment, dataset: DatasetSampler | None, here: Machine, say: Say
) -> Any:
    """It is None for a run that has no replay, or whose compiled program holds it."""
    if not isinstance(experiment.plan.source, Replay):
        if run.replay_on:
            say("replay_on has no effect: this agent has no replay buffer.")
        return None
    if run.launcher == "compiled":
        if run.replay_on == "host":
            say("replay_on has no effect: a compiled run keeps replay on the device.")
        return None
    if run.replay_on == "host" or (run.replay_on is None and (run.launcher == "launchpad" or run.debug)):
        return "host"
    # A cluster's learner may have any device.
    if is_on_a_cluster(run) or not (here.accelerator and here.accelerator.memory_bytes):
        return run.replay_on or "host"
    size = experiment.replay_bytes + sum(
        each.nbytes for each in jax.tree.leaves(dataset and dataset.for_device())
    )
    room = here.accelerator.memory_bytes / machine.runs_on_a_device(here.jobs)
    if run.replay_on is None:
        return "device" if size <= _SHARE_FOR_REPLAY * room else "host"
    if size > room:
        raise UsageError(
            f"Replay{' and the dataset' * bool(dataset)} would take {size / 1e9:,.1f} GB on the device "
            f"({here.accelerator.name}), which has room for {room / 1e9:,.1f} GB. "
            "Lower agent.capacity, or use --replay-on host."
        )
    return "device"


def describe(run: RunSettings, here: Machine) -> str:
    """The choices as one line, in the flags that would make them again."""
    hardware = f"{here.cores} core{'s' * (here.cores > 1)}" + f" for each of {here.jobs} jobs" * (
        here.jobs > 1
    )
    if found := vars(here).get("accelerator"):  # To look for it takes seconds, so only a choice does that.
        hardware += f" and {found.name}"
    names = "launcher", "actors", "envs_per_actor", "inference", "replay_on"
    flags = (f"--{name.replace('_', '-')} {value}" for name in names if (value := getattr(run, name)))
    return f"For {hardware}: {' '.join(flags)}"
