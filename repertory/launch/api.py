"""The Python interface. It imports what it needs when it is called, so `import repertory` is instant."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repertory.launch.records.callback import Caller
from repertory.launch.records.result import Result

if TYPE_CHECKING:
    from repertory.launch.policies.loading import LoadedPolicy


def train(
    agent: str | Callable[..., Any],
    env: str | Callable[..., Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> Result:
    """Trains an agent, and returns when the run has ended.

    Example:
        train("sac", "Pendulum-v1", steps=20_000, actors=2, config={"agent": {"batch": 128}})

    Args:
        agent: a built-in name, `file.py:factory`, `module:factory`, or a factory `(task) -> Agent`. A name
            may have add-ons after a plus, as in `dqn+rnd` or `sac+file.py:factory`.
        env: a Gymnasium id, `module:Id`, `envpool/Id`, `gymnax/Id`, `brax/id`, `playground/Id`,
            `file.py:factory`, or a factory. That returns one Gymnasium, dm_env or JAX environment, or takes
            `num_envs` and returns a Gymnasium VectorEnv. An offline agent needs none, and then has no
            evaluator.
        out: the run folder. By default, a new one under `runs`.
        config: a TOML settings file, or a dict of the same shape.
        callback: is called in this process with each line of `metrics.jsonl`. If it returns True, the
            run saves and stops. If it raises, the run saves and stops, and `train` raises the same.
        **settings: the command line's flags, such as `steps`, `seed`, `launcher`, `actors` and
            `envs_per_actor`. They win over `config`. `dataset` may also be a dict of arrays or a
            MinariDataset.

    Raises:
        ValueError: on bad input, before anything has started.
        RunFailed: when the learner raises, or a node keeps failing.
        KeyboardInterrupt: on Ctrl-C, once the run is saved. SIGTERM and SIGHUP raise SystemExit likewise.
    """
    started = time.monotonic()
    from repertory.launch.base import accelerators, console
    from repertory.launch.runs import training

    with console.surviving_closed_output(), accelerators.hidden_from_jax():
        return training.train(agent, env, out, config, settings, Caller(started, callback))


def resume(
    out: str | os.PathLike[str],
    agent: str | Callable[..., Any] | None = None,
    env: str | Callable[..., Any] | None = None,
    *,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> Result:
    """Goes on with a run from its last checkpoint. It returns and raises as `train` does.

    Example:
        resume("runs/a", steps=200_000)

    Args:
        out: the run folder.
        agent: the factory again, where it cannot be imported by name, as a lambda cannot.
        env: the environment's factory again, in the same case.
        config: a settings file or a dict, whose settings replace the run's own.
        callback: as for `train`.
        **settings: as for `train`. `steps` is the new total.
    """
    started = time.monotonic()
    from repertory.launch.base import accelerators, console
    from repertory.launch.runs import resuming

    with console.surviving_closed_output(), accelerators.hidden_from_jax():
        return resuming.resume(
            Path(out).expanduser().absolute(), agent, env, config, settings, Caller(started, callback)
        )


def sweep(
    agent: str | Callable[..., Any],
    env: str | Callable[..., Any] | None = None,
    *,
    seeds: int = 1,
    vary: Mapping[str, Sequence[Any]] | Sequence[str] | None = None,
    jobs: int = 1,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> list[Result]:
    """Trains several seeds for each point in a grid of settings, and writes one report on them all.

    Called again with the same `out`, it goes on with the runs that have not finished.
    It returns every run's Result.

    Example:
        sweep("ppo", "gymnax/CartPole-v1", seeds=8, vary={"agent.learning_rate": [3e-4, 1e-3]}, out="runs/a")

    Args:
        agent: as for `train`. Each run has a process of its own, which gets a copy of it and of `env`.
        env: as for `train`.
        seeds: how many seeds each setting gets. They count up from `seed`.
        vary: the values of each setting to vary, or texts as for `--vary`. Every combination is run.
        jobs: how many runs go at a time. Compiled, a setting's seeds are one program and count as one.
        out: the folder that gets the run folders and `report.html`. By default, a new one under `runs`.
        config: as for `train`.
        callback: is called in this process with each run's rows of metrics, in which `run` is the name of
            its folder. If it returns True, that run saves and stops. If it raises, they all do.
        **settings: as for `train`.

    Raises:
        ValueError: on bad input, before anything has started.
        RunFailed: if any run has failed, once the others have ended. It has their Results as `results`.
        KeyboardInterrupt: as for `train`.
    """
    from repertory.launch.base import accelerators, console
    from repertory.launch.runs.sweeps import sweeping

    with console.surviving_closed_output(), accelerators.hidden_from_jax():
        return sweeping.sweep(agent, env, seeds, vary, jobs, out, config, callback, settings)


def load_policy(
    path: str | os.PathLike[str],
    *,
    sample: bool = False,
    seed: int = 0,
    agent: str | Callable[..., Any] | None = None,
) -> "LoadedPolicy":
    """Loads a run's policy: `policy(observation)` gives an action, and `policy.reset()` starts an episode.

    Args:
        path: a run folder, or the `policy` or `best` folder inside one.
        sample: explore as at the end of training, where the default is to act greedily.
        seed: the seed of the sampled actions.
        agent: a custom agent's factory. It is used only if JAX can no longer read the saved function.
    """
    from repertory.launch.policies.loading import LoadedPolicy

    return LoadedPolicy(Path(path).expanduser(), sample, seed, agent)


def load_export(file: str | os.PathLike[str]) -> Any:
    """Opens a file that `repertory export` wrote, and returns a `jax.export.Exported`.

    It is `jax.export.deserialize`, except that it also opens the files of an older JAX, as on Python 3.10.

    Example:
        actions = load_export("policy.jax").call(observations)
    """
    from repertory.core.acting import export
    from repertory.launch.base.user_errors import as_usage_error

    with as_usage_error(f"Cannot read {file} as an exported policy"):
        return export.deserialize(Path(file).expanduser().read_bytes())
