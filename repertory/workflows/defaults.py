"""Works out the run settings that were left at none, and refuses those that contradict each other."""

import dataclasses
import math
from typing import Any

from repertory.core.errors import UsageError
from repertory.core.sources import Dataset, Replay, Source
from repertory.envs.spec import EnvSpec
from repertory.launch.registry import LAUNCHERS
from repertory.runtime import console
from repertory.runtime.console import Say
from repertory.settings.run_settings import RunSettings
from repertory.workflows import placement
from repertory.workflows.placement import Machine

STEPS, _OFFLINE_UPDATES = 100_000, 10_000
_STOP_CHECK_STEPS = 5_000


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


def _launcher(run: RunSettings, source: Source, env: EnvSpec, here: Machine, say: Say) -> Any:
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
    is_on_host = isinstance(source, Dataset) or run.replay_process
    is_on_host |= isinstance(source, Replay) and run.replay_on == "host"
    if env.can_compile and env.is_jax and not is_on_host:
        return "compiled"
    # A script may share objects with its environments, so only a command starts processes unasked.
    may_choose = LAUNCHERS["processes"].is_installed() and console.command_is_caller()
    if LAUNCHERS["launchpad"].is_installed() and (
        run.replay_process or not (may_choose and here.accelerator)
    ):
        return "launchpad"
    if may_choose:
        return "processes" if placement.wants_processes(run, source, env, here) else "inline"
    if LAUNCHERS["processes"].is_installed():
        say('Running inline, in one process. With launcher="processes", each actor has a process of its own.')
    else:
        say(f"Running inline, in one process. The processes launcher {LAUNCHERS['processes'].requirement}.")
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
    if run.replay_on == "device" and (run.replay_process or run.replay_host):
        raise UsageError("--replay-on device keeps replay with the learner, and not in a process of its own.")
    if run.key is not None and not run.port:
        raise UsageError("key needs a port. A run without one cannot be reached from other hosts.")
    if run.port and isinstance(source, Dataset):
        raise UsageError("port is for actors to join, and this agent learns from a dataset alone.")


def _one_env_per_actor(run: RunSettings, each: int, why: str, say: Say) -> int:
    if (asked := run.envs_per_actor or (run.envs and each)) not in (None, 1):
        raise UsageError(
            f"A process can hold only one copy of the environment: {why}. "
            f"So --envs-per-actor must be 1, not {asked}."
        )
    say(f"Each actor, and the evaluator, has only one copy of the environment, since {why}.")
    return 1


def complete(
    run: RunSettings, source: Source, env: EnvSpec, updates_per_epoch: float | None, here: Machine, say: Say
) -> RunSettings:
    """The settings with every default but `replay_on`. Only an offline agent has `updates_per_epoch`."""
    launcher = _launcher(run, source, env, here, say)
    _check_deployment(run, source, launcher)
    if run.replay_host and run.checkpoint_replay and isinstance(source, Replay):
        say("Checkpoints are without replay, which is on another host.")
    steps = run.steps or (_OFFLINE_UPDATES if updates_per_epoch else STEPS)
    if run.epochs is not None:
        if updates_per_epoch is None:
            raise UsageError("epochs is for an offline agent. Did you mean steps, or agent.epochs?")
        steps = math.ceil(run.epochs * updates_per_epoch)
    run = dataclasses.replace(run, launcher=launcher)
    run = dataclasses.replace(run, inference=placement.inference(run, source, env, here))
    actors, each = placement.actors_and_envs(run, source, env, here, say)
    if launcher == "compiled":
        actors, each = 1, actors * each
        if (run.actors or 1) > 1:
            say(f"The compiled launcher has no actors. It steps {each:,} environments as one batch.")
    # One vector environment in a process is enough for any number of environments.
    if env.why_only_one and (actors or run.port) and not env.steps_batches(source):
        each = _one_env_per_actor(run, each, env.why_only_one, say)
    # With `stop_at_return` the budget is often far too large, so evaluations cannot be spaced by it alone.
    longest_gap = steps if run.stop_at_return is None else _STOP_CHECK_STEPS
    return dataclasses.replace(
        run,
        steps=steps,
        epochs=None,
        envs=None,
        actors=actors,
        envs_per_actor=each,
        checkpoint_replay=run.checkpoint_replay and not run.replay_host,
        eval_every=run.eval_every or min(longest_gap, max(1, steps // 20)),
    )
