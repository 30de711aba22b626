"""The Python interface. It imports what it needs when it is called, so `import repertory` is instant."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repertory.store.callback import Caller
from repertory.store.result import Result

if TYPE_CHECKING:
    from repertory.store.loaded_agent import LoadedAgent
    from repertory.store.saved_policy import LoadedPolicy


@contextlib.contextmanager
def _training(config: Any, settings: Mapping[str, Any], trust: bool) -> Iterator[None]:
    """What every function that trains needs around its work. That includes its imports, which are slow."""
    from repertory.launch.supervision.signals import StopSignals
    from repertory.runtime import console, machine

    with StopSignals(saves_first=False), console.surviving_closed_output(), machine.accelerators_hidden():
        from repertory.store.trust import admit_settings_file

        admit_settings_file(config, settings, trust)
        yield


def train(
    agent: str | Callable[..., Any],
    env: str | Callable[..., Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    callback: Callable[..., object] | str | None = None,
    trust: bool = False,
    **settings: Any,
) -> Result:
    """Trains an agent, and returns when the run has ended.

    Example:
        train("sac", "Pendulum-v1", steps=20_000, actors=2, config={"agent": {"batch": 128}})

    Args:
        agent: a built-in name, `file.py:factory`, `module:factory`, or a factory `(task) -> Agent`. A name
            may have add-ons after a plus, as in `dqn+rnd` or `sac+file.py:factory`.
        env: a Gymnasium id, `module:Id`, `envpool/Id`, `gymnax/Id`, `brax/id`, `playground/Id`,
            `file.py:factory`, or a factory. That returns one Gymnasium, dm_env, JAX or PettingZoo
            environment, or takes `num_envs` and returns a Gymnasium VectorEnv. An offline agent needs none,
            and then has no evaluator.
        out: the run folder. By default, a new one under `runs`.
        config: a TOML settings file, or a dict of the same shape.
        callback: is called in this process with each line of `metrics.jsonl`. If it returns True, the
            run saves and stops. If it raises, the run saves and stops, and `train` raises the same. If it
            has an argument named `envs`, or any second one with no default, that gets the actors'
            environments, as `ActorEnvs`. It may also be named, as `file.py:function`.
        trust: run the code that `config` names, if that is the `config.toml` of someone else's run.
        **settings: the command line's flags, such as `steps`, `seed`, `launcher`, `actors` and
            `envs_per_actor`. They win over `config`. `dataset` may also be a dict of arrays or a
            MinariDataset.

    Raises:
        ValueError: on bad input, before anything has started.
        RunFailed: when the learner raises, or a node keeps failing.
        KeyboardInterrupt: on Ctrl-C, once the run is saved. SIGTERM and SIGHUP raise SystemExit likewise.
            If an inline run's environment stays in native code for over 10 s, the process ends instead.
    """
    started = time.monotonic()
    with _training(config, settings, trust):
        from repertory.workflows import training

        return training.train(agent, env, out, config, settings, Caller(started, callback))


def resume(
    out: str | os.PathLike[str],
    agent: str | Callable[..., Any] | None = None,
    env: str | Callable[..., Any] | None = None,
    *,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    callback: Callable[..., object] | str | None = None,
    trust: bool = False,
    **settings: Any,
) -> Result:
    """Goes on with a run from its last checkpoint. It returns and raises as `train` does.

    Example:
        resume("runs/a", steps=200_000)

    Args:
        out: the run folder, or its Result.
        agent: the factory again, where it cannot be imported by name, as a lambda cannot.
        env: the environment's factory again, in the same case.
        config: a settings file or a dict, whose settings replace the run's own.
        callback: as for `train`.
        trust: run the code that the folder names, although this user did not write the folder. That marks
            it, so that once is enough.
        **settings: as for `train`. `steps` is the new total.
    """
    started = time.monotonic()
    with _training(config, settings, trust):
        from repertory.workflows import resuming

        return resuming.resume(
            Path(out).expanduser().absolute(), agent, env, config, settings, Caller(started, callback), trust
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
    callback: Callable[..., object] | str | None = None,
    trust: bool = False,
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
            The names `env` and `env_kwargs.KEY` vary the task.
        jobs: how many runs go at a time. Compiled, a setting's seeds are one program and count as one.
        out: the folder that gets the run folders and `report.html`. By default, a new one under `runs`.
        config: as for `train`.
        callback: is called in this process with each run's rows of metrics, in which `run` is the name of
            its folder. If it returns True, that run saves and stops. If it raises, they all do.
        trust: as for `resume`, for the runs that are in `out` already.
        **settings: as for `train`.

    Raises:
        ValueError: on bad input, before anything has started.
        RunFailed: if any run has failed, once the others have ended. It has their Results as `results`.
        KeyboardInterrupt: as for `train`.
    """
    with _training(config, settings, trust):
        from repertory.store.trust import admit_sweep
        from repertory.workflows.sweeps import sweeping

        admit_sweep(out, trust)
        return sweeping.sweep(agent, env, seeds, vary, jobs, out, config, callback, settings)


def tune(
    agent: str | Callable[..., Any],
    env: str | Callable[..., Any] | None = None,
    *,
    trials: int,
    search: Mapping[str, str | Sequence[Any]] | Sequence[str] | None = None,
    metric: str | None = None,
    jobs: int = 1,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    callback: Callable[..., object] | str | None = None,
    trust: bool = False,
    **settings: Any,
) -> Path:
    """Searches for the settings that end with the best evaluation, and returns the path of `best.toml`.

    `config` accepts that file. Called again with the same `out`, it goes on with the study. It needs the
    extra `tune`, and raises as `sweep` does, except that it fails only if every trial has.

    Example:
        best = tune("ppo", "CartPole-v1", trials=20, search={"agent.learning_rate": "1e-4:1e-2:log"})

    Args:
        agent: as for `sweep`.
        env: as for `sweep`.
        trials: how many runs the study has in all, including those that are pruned or fail.
        search: for each setting, `LOW:HIGH`, `LOW:HIGH:log` or a list of choices; or texts as for `--search`.
            By default it is the agent's own search space, less the settings that are given a value.
        metric: what to maximise: `eval_return`, `eval_success` or `eval_info/KEY`. By default, the first.
            An offline run with no environment minimises its validation loss.
        jobs: how many trials go at a time.
        out: the folder that gets the trials, the study and `best.toml`. By default, a new one under `runs`.
        config: as for `train`.
        callback: as for `sweep`.
        trust: as for `sweep`.
        **settings: as for `train`.
    """
    with _training(config, settings, trust):
        from repertory.store.trust import admit_sweep
        from repertory.workflows.sweeps import tuning

        admit_sweep(out, trust)
        return tuning.tune(agent, env, trials, search, metric, jobs, out, config, callback, settings)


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
        agent: a custom agent's factory. It is used only if JAX could not export the policy, or can no
            longer read the export.
    """
    from repertory.store.saved_policy import LoadedPolicy

    return LoadedPolicy(Path(path).expanduser(), sample, seed, agent)


def load_agent(
    path: str | os.PathLike[str], *, agent: str | Callable[..., Any] | None = None, player: str | None = None
) -> "LoadedAgent":
    """Rebuilds a run's agent from its code, to look at its Q-values, values and action probabilities.

    Example:
        load_agent("runs/a").q_values(observations)

    Args:
        path: a run folder, or the `policy` or `best` folder inside one.
        agent: the factory, if the agent is not built in.
        player: in a game of several agents, the one to look at.
    """
    from repertory.store.loaded_agent import LoadedAgent

    return LoadedAgent(Path(path).expanduser(), agent, player)


def load_metrics(path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[dict[str, Any]]:
    """The lines of a run's `metrics.jsonl`, as the rows of a table.

    For a folder of runs, such as a sweep's, or a list of runs, each row also has its folder's name as `run`,
    its agent and environment as `title`, its `seed`, and the settings that differ among the runs.

    Example:
        pandas.DataFrame(load_metrics("runs/a"))
    """
    from repertory.workflows.report import writing

    return writing.rows(path)


def report(
    folders: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
    *,
    metric: str | Sequence[str] = (),
    x: str | None = None,
    label: str | Sequence[str] = (),
    scores: str | os.PathLike[str] | None = None,
) -> Path:
    """Writes a web page, a figure or a table on some runs, and returns its path.

    Runs that differ only in their seed form a group, which is shown by its interquartile mean and a 95%
    bootstrap interval.

    Example:
        report(["runs/baseline", "runs/mine"], "figure.pdf", metric="eval_success")

    Args:
        folders: one or several run folders, folders of runs such as a sweep's, or Results. A `.csv` file
            among them holds someone else's curves.
        out: the file, whose suffix chooses among `.html`, `.svg`, `.pdf`, `.png` and `.csv`. By default it is
            `report.html`, in the folder if there is one, and otherwise in the current folder.
        metric: one or several names from `metrics.jsonl`. By default it is the evaluations' return.
        x: `env_steps`, `updates` or `seconds`. By default it is steps, or offline, updates.
        label: a name for each group, in the order in which they first appear, in place of what differs.
        scores: a CSV file with the columns `env`, `random` and `reference`, by which several tasks' scores
            are normalised and aggregated. Atari's are built in.
    """
    from repertory.workflows.report import writing

    return writing.write(folders, out, metric, x, label, scores)


def export(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    best: bool = False,
    agent: str | Callable[..., Any] | None = None,
    player: str | None = None,
) -> Path:
    """Writes a run's greedy policy as one file, and returns its path.

    Args:
        path: a run folder.
        out: the file. One that ends in `.onnx` is for ONNX Runtime, and any other is for `load_export`.
        best: take the policy that evaluated best, and not the last one.
        agent: the factory, if the agent is not built in. ONNX always needs it.
        player: in a game of several agents, the one that the file acts for.
    """
    from repertory.runtime import machine
    from repertory.workflows.export import write

    with machine.accelerators_hidden():
        write(Path(path).expanduser(), file := Path(out).expanduser(), best, agent, player)
    return file


def load_export(file: str | os.PathLike[str]) -> Any:
    """Opens a file that `repertory export` wrote, and returns a `jax.export.Exported`.

    Unlike `jax.export.deserialize`, it opens a file that was written on another Python, and its `call` casts
    the environment's own dtypes to those of the file.

    Example:
        actions = load_export("policy.jax").call(observations)
    """
    from repertory.workflows import export

    return export.read(Path(file))
