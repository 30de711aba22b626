"""Works out the run settings that were left at none, and refuses those that contradict each other."""

import dataclasses
import math
from typing import Any

from repertory.core.errors import UsageError
from repertory.core.sources import Dataset, Queue, Replay, Source, has_rounds
from repertory.envs.spec import EnvSpec
from repertory.launch.registry import LAUNCHERS
from repertory.runtime import console, machine
from repertory.runtime.console import Say
from repertory.settings.run_settings import MOST_ENVS, RunSettings

_STEPS, _OFFLINE_UPDATES = 100_000, 10_000
_MOST_ACTORS, _ENVS_PER_ACTOR, ENVS_IN_ALL = 8, 8, 32
_STOP_CHECK_STEPS = 5_000
_EXPECTED_JOINED_ACTORS = 4


def _implied_launcher(run: RunSettings) -> str | None:
    if run.port or run.ray_address:
        return "launchpad" if run.port else "ray"
    return "processes" if run.inference == "learner" else None


def _others() -> str:
    return " or ".join(name for name, each in LAUNCHERS.items() if each.is_installed() and name != "compiled")


def _check_compiled(run: RunSettings, source: Source, env: EnvSpec) -> None:
    if isinstance(source, Dataset):
        raise UsageError(
            f"The compiled launcher is for agents that gather experience, and this one learns from a dataset "
            f"alone. Use --launcher {_others()}."
        )
    if isinstance(source, Replay) and source.hindsight:
        raise UsageError(
            "The compiled launcher cannot serve +her, which calls compute_reward in Python. "
            f"Use --launcher {_others()}."
        )
    if env.roster:
        raise UsageError(
            f"The compiled launcher cannot run a PettingZoo environment. Use --launcher {_others()}."
        )
    if run.wrapper:
        raise UsageError(f"The compiled launcher cannot run a --wrapper. Use --launcher {_others()}.")
    if not env.can_compile:
        either = " or its --eval-env" * (run.eval_env is not None)
        raise UsageError(
            f"The compiled launcher needs a JAX environment, with no Python wrapper, and this one{either} "
            f"runs in Python. Use --launcher {_others()}."
        )


def _launcher(run: RunSettings, source: Source, env: EnvSpec, say: Say) -> Any:
    if run.debug:
        if run.launcher not in (None, "inline"):
            raise UsageError(f"debug runs inline, and launcher is {run.launcher}. Add --launcher inline.")
        return "inline"
    if asked := run.launcher or _implied_launcher(run):
        if not LAUNCHERS[asked].is_installed():
            raise UsageError(
                f"The {asked} launcher is not installed. It {LAUNCHERS[asked].requirement}. "
                f"Or use {_others()}."
            )
        if asked == "compiled":
            _check_compiled(run, source, env)
        return asked
    if env.can_compile and env.is_jax and not (isinstance(source, Dataset) or run.replay_process):
        return "compiled"
    if LAUNCHERS["launchpad"].is_installed():
        return "launchpad"
    if not LAUNCHERS["processes"].is_installed():
        say(f"Running inline, in one process. The processes launcher {LAUNCHERS['processes'].requirement}.")
    elif not console.command_is_caller():  # A script may share objects with its environments.
        say('Running inline, in one process. With launcher="processes", each actor has a process of its own.')
    elif (run.actors or 1) > 1:
        return "processes"
    else:
        say("Running inline, in one process. With --actors 2 or more, each actor has a process of its own.")
    return "inline"


def _check_deployment(run: RunSettings, source: Source, launcher: str) -> None:
    for owner, each in LAUNCHERS.items():
        for name in each.own_settings:
            if getattr(run, name) and launcher != owner:
                raise UsageError(f"{name} needs the {owner} launcher, and launcher is {launcher}.")
    if run.inference == "learner" and not LAUNCHERS[launcher].has_inference_server:
        raise UsageError(f"--inference learner needs the processes launcher, and launcher is {launcher}.")
    if run.replay_host and (run.replay_process or not run.port):
        raise UsageError("replay_host needs a port, and no replay_process.")
    if run.key is not None and not run.port:
        raise UsageError("key needs a port. A run without one cannot be reached from other hosts.")
    if run.port and isinstance(source, Dataset):
        raise UsageError("port is for actors to join, and this agent learns from a dataset alone.")


def _actors(run: RunSettings, source: Source, launcher: str, say: Say) -> int:
    if isinstance(source, Dataset):
        if run.actors:
            say("No actors start: the agent learns from the dataset alone.")
        return 0
    if run.actors == 0 and run.port:
        return 0
    if run.actors == 0:
        raise UsageError("actors should be at least 1, not 0: this agent gathers its own experience.")
    if run.actors or LAUNCHERS[launcher].in_process:
        return run.actors or 1
    # The learner and the evaluator get a core each, where there are more than two.
    most = min(_MOST_ACTORS, max(min(machine.usable_cores(), 2), machine.usable_cores() - 2))
    return _largest_divisor(source.batch, most) if has_rounds(source) else most


def _inference(run: RunSettings, launcher: str, actors: int, env: EnvSpec) -> Any:
    """A small network acts sooner on an actor's CPU than a request could reach an accelerator."""
    if run.inference or not LAUNCHERS[launcher].has_inference_server:
        return run.inference or "actors"
    return "learner" if actors and env.has_images and machine.learner_has_accelerator() else "actors"


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, max(1, most) + 1) if number % n == 0)


def _one_env_per_actor(run: RunSettings, why: str, say: Say) -> int:
    if run.envs_per_actor not in (None, 1):
        raise UsageError(
            f"A process can hold only one copy of the environment: {why}. "
            f"So --envs-per-actor must be 1, not {run.envs_per_actor}."
        )
    say(f"Each actor, and the evaluator, has only one copy of the environment, since {why}.")
    return 1


def _envs_per_actor(source: Source, actors: int) -> int:
    """The total is kept small, since many environments take long bursts of steps between updates."""
    if has_rounds(source):
        return _largest_divisor(source.batch, min(MOST_ENVS, source.batch // actors))
    return max(2, min(_ENVS_PER_ACTOR, ENVS_IN_ALL // max(1, actors)))


def _compiled_envs(run: RunSettings, source: Source, actors: int, say: Say) -> int:
    """A compiled run has no actors, and steps all of their environments as one batch."""
    if isinstance(source, Queue) and not run.envs_per_actor:
        count = _largest_divisor(source.batch, min(MOST_ENVS, source.batch))
    else:
        count = actors * (run.envs_per_actor or _envs_per_actor(source, actors))
    if actors > 1:
        say(f"The compiled launcher has no actors. It steps {count:,} environments as one batch.")
    return count


def complete(
    run: RunSettings, source: Source, env: EnvSpec, updates_per_epoch: float | None, say: Say
) -> RunSettings:
    """The settings with every default worked out. `updates_per_epoch` is None unless the agent is offline."""
    launcher = _launcher(run, source, env, say)
    _check_deployment(run, source, launcher)
    if run.replay_host and run.checkpoint_replay and isinstance(source, Replay):
        say("Checkpoints are without replay, which is on another host.")
    steps = run.steps or (_OFFLINE_UPDATES if updates_per_epoch else _STEPS)
    if run.epochs is not None:
        if updates_per_epoch is None:
            raise UsageError("epochs is for an offline agent. Did you mean steps, or agent.epochs?")
        steps = math.ceil(run.epochs * updates_per_epoch)
    actors = _actors(run, source, launcher, say)
    if launcher == "compiled":
        run, actors = dataclasses.replace(run, envs_per_actor=_compiled_envs(run, source, actors, say)), 1
    # One vector environment in a process is enough for any number of environments.
    if env.why_only_one and (actors or run.port) and not env.steps_batches(source):
        run = dataclasses.replace(run, envs_per_actor=_one_env_per_actor(run, env.why_only_one, say))
    # With `stop_at_return` the budget is often far too large, so evaluations cannot be spaced by it alone.
    longest_gap = steps if run.stop_at_return is None else _STOP_CHECK_STEPS
    return dataclasses.replace(
        run,
        steps=steps,
        epochs=None,
        launcher=launcher,
        inference=_inference(run, launcher, actors, env),
        actors=actors,
        envs_per_actor=run.envs_per_actor
        or _envs_per_actor(source, actors + _EXPECTED_JOINED_ACTORS * bool(run.port)),
        checkpoint_replay=run.checkpoint_replay and not run.replay_host,
        eval_every=run.eval_every or min(longest_gap, max(1, steps // 20)),
    )
