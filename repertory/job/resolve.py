"""From names and layers of settings to a Job. `train`, `resume` and `join` all start here."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.spaces import Discrete

from repertory.core import critic_keys, encoders
from repertory.core.errors import UsageError
from repertory.core.spaces import describe, leaves
from repertory.data.datasets import convert, dataset_files
from repertory.envs import inspect_env, maker, wrappers
from repertory.envs.adapters import LibraryFactory
from repertory.envs.maker import EnvMaker
from repertory.envs.roster import GameSettings
from repertory.envs.spec import EnvRules, EnvSpec
from repertory.job import agent_lookup, origins
from repertory.job.agent_lookup import default_config
from repertory.job.job import Job
from repertory.runtime import seeds, user_code
from repertory.runtime.console import Say
from repertory.runtime.user_code import Factory, as_usage_error
from repertory.settings import settings_file
from repertory.settings.run_settings import RunSettings

# Settings in the order in which they are applied, each with the words that start a message about it.
Layers = Sequence[tuple[Mapping[str, Any], str]]
# From a stall timeout to a context that gives up on code that hangs for that long.
StallGuard = Callable[[float | None], contextlib.AbstractContextManager[Any]]
# The file, in the run folder, that will hold a dataset that was given as arrays.
OWN_DATASET = "dataset.npz"
# What `config.toml` has in the place of an eval_env such as a lambda.
_NO_NAME = "a factory with no name"
_LEAST_STEPS_OF_AN_ENV = 250
_LEAST_SIDE_OF_PIXELS = 32  # A smaller image is a board, which the defaults for vectors suit.
_SET_BY_PRESETS = ("steps", "envs", "clip_rewards")


def resolve(
    agent: Any,
    env: Any,
    out: Path,
    layers: Layers,
    arrays: Any = None,
    say: Say = lambda notice: None,
    stall_guard: StallGuard = contextlib.nullcontext,
    saved_spaces: Mapping[str, Any] | None = None,
) -> Job:
    """Imports the agent, applies the settings and inspects the environment. Nothing is started or written.

    Run settings that depend on the agent, such as the number of actors, may still be None.
    `arrays` is a dataset that is in no file yet. `saved_spaces` are a checkpoint's, which a run with no
    environment keeps in place of inferring them again.
    """
    factory = agent_lookup.find_agent(agent)
    source, env_name = (None, None) if env is None else (maker.find_env(env), origins.name_of(env))
    # A run that goes on has stored all of its settings. A preset could only add ones that it never had.
    run, config = apply_settings(factory, source if saved_spaces is None else None, layers)
    if arrays is not None:
        run = dataclasses.replace(run, dataset=str(out / OWN_DATASET))
    elif run.dataset is not None:
        run = dataclasses.replace(run, dataset=str(dataset_files.locate(run.dataset)))
    init_from, teacher = (
        each and str(Path(each).expanduser().resolve()) for each in (run.init_from, run.teacher)
    )
    run = dataclasses.replace(
        run, wrapper=wrappers.as_stored(run.wrapper), init_from=init_from, teacher=teacher
    )
    run = dataclasses.replace(run, randomise=_randomise_as_stored(source, run.randomise))
    if run.randomise is True:
        say("Each episode's physics is drawn from the task's own domain randomisation (see --randomise).")
    if source is None:
        spec = _from_dataset(run.dataset if arrays is None else arrays, run, saved_spaces)
    else:
        spec = _inspect(source, env_name, run, say, stall_guard)
    kinds = _kinds_of_task(spec) if saved_spaces is None and spec.has_images else []
    if kinds:
        with_kinds, config = apply_settings(factory, source, layers, kinds)
        run = dataclasses.replace(run, **{name: getattr(with_kinds, name) for name in _SET_BY_PRESETS})
    if run.dataset is not None and run.explore_near_zero is None and run.action_unit is None:
        spec = _with_unit_of_dataset(spec, run.dataset if arrays is None else arrays)
    if run.action_unit and not spec.rules_in_effect.action_unit:
        say("action_unit has no effect: it narrows only finite action bounds beyond both 10 and five units.")
    spec.check_critic_keys()
    run = dataclasses.replace(run, **spec.rules_in_effect._asdict())  # type: ignore[arg-type]
    eval_env = None
    if run.eval_env is not None or run.eval_env_kwargs is not None:
        run, eval_env = _inspect_eval_env(source, spec, run, say, stall_guard)
    spec = _without_unknown_keys(spec, saved_spaces, run.dataset if arrays is None else arrays, say)
    run = dataclasses.replace(run, critic_keys=spec.critic_keys)
    if spec.critic_keys:
        say(f"Only critics see {', '.join(map(repr, spec.critic_keys))} (see --critic-keys).")
    return Job(
        agent_name=origins.name_of(agent),
        env_name=env_name,
        factory=factory,
        config=config,
        preset_config=apply_settings(factory, source, [], kinds)[1],
        env=spec,
        run=run,
        out=out,
        has_dataset=run.dataset is not None,
        eval_env=eval_env,
        skips_warmup=run.init_from is not None,
    )


def _kinds_of_task(spec: EnvSpec) -> list[str]:
    """The presets that go by what the environment shows, since an id may also give memory or a vector."""
    shapes = ((leaf.shape, encoders.image_axes(leaf)) for _, leaf in leaves(spec.task().observation_space))
    sides = [min(shape[each] for each in axes) for shape, axes in shapes if axes]
    if spec.make_env is None or max(sides, default=0) < _LEAST_SIDE_OF_PIXELS:
        return []
    name = getattr(spec.make_env.source, "id", "")
    is_atari = re.fullmatch("ALE/.*|envpool/.*-v5", name) and isinstance(spec.action_space, Discrete)
    return [settings_file.ATARI if is_atari else settings_file.PIXELS]


def apply_settings(
    factory: Factory, source: Any, layers: Layers, kinds: Sequence[str] = ()
) -> tuple[RunSettings, Any]:
    """The run's settings and the agent's config, from the defaults, any preset, and the layers."""
    ids = [source.id] if isinstance(source, Registration | LibraryFactory) else []
    run, config = _apply_over_preset(factory, [*kinds, *ids], layers)
    # Only the layers can say that the run is self-play, whose preset must then go below them.
    return (
        _apply_over_preset(factory, [*kinds, settings_file.SELF_PLAY], layers)
        if run.self_play
        else (run, config)
    )


def names_in(layers: Layers) -> set[str]:
    """The settings to which the layers give a value, with the agent's as `agent.NAME`."""
    names = {name for layer, _ in layers for name in layer}
    tables = (layer["agent"] for layer, _ in layers if isinstance(layer.get("agent"), Mapping))
    names |= {f"agent.{name}" for table in tables for name in table}
    return {name.replace("-", "_") for name in names - {"agent"}}


def _apply_over_preset(factory: Factory, tasks: Sequence[str], layers: Layers) -> tuple[RunSettings, Any]:
    run, config = RunSettings(), default_config(factory)
    if tasks and (owner := agent_lookup.preset_owner(factory)):
        built_in, chosen_by_factory = owner
        preset = settings_file.preset(built_in, *tasks)
        table = {
            name: value for name, value in preset.get("agent", {}).items() if name not in chosen_by_factory
        }
        run, config = settings_file.apply_layer(run, config, {**preset, "agent": table})
    for layer, where in layers:
        run, config = settings_file.apply_layer(run, config, layer, where)
    if run.envs and "envs" not in names_in(layers):
        run = dataclasses.replace(run, envs=_fitted_envs(run.envs, run))
    return run, config


def _fitted_envs(in_preset: int, run: RunSettings) -> int | None:
    """A preset's number of environments gives way to a small budget, and to the user's actors."""
    envs, actors = min(in_preset, (run.steps or 0) // _LEAST_STEPS_OF_AN_ENV), run.actors or 1
    return None if run.port or envs < actors else envs // actors * actors


def env_maker(source: Any, run: RunSettings) -> EnvMaker:
    """The environment with the run's arguments and wrappers. Nothing is known yet of its kind."""
    texts = wrappers.as_stored(run.wrapper)
    wrapped_in, gives_raw = tuple(map(wrappers.from_name, texts)), run.raw_observations is not False
    randomiser = _randomiser(source, run.randomise)
    return EnvMaker(source, run.env_kwargs, wrapped_in=wrapped_in, gives_raw=gives_raw, randomiser=randomiser)


def _randomiser(source: Any, asked: Any) -> Callable[..., Any] | None:
    """The function that the setting `randomise` stands for, in this environment."""
    if callable(asked) or asked is False:
        return asked or None
    if isinstance(asked, str):
        where, _, name = asked.rpartition(":")
        if not where:
            raise UsageError(f"randomise should be true, false, module:name or file.py:name, not {asked!r}.")
        return user_code.find_function(user_code.import_code(where), where, name)
    registered = source.randomiser if isinstance(source, LibraryFactory) else None
    if asked and not registered:
        raise UsageError(
            "This environment has no domain randomisation of its own, as some playground/ ids do. "
            "Name a function, as in --randomise file.py:name."
        )
    return registered


def _randomise_as_stored(source: Any, asked: Any) -> bool | str:
    if callable(asked) and not (asked := user_code.name_of_function(asked)):
        raise UsageError(
            "A run remembers its randomisation by name, and this function has none that can be imported. "
            "Define it in a module other than the running script, or use Brax's wrapper in a factory."
        )
    return user_code.with_absolute_path(asked) if isinstance(asked, str) else bool(_randomiser(source, asked))


def _inspect(
    source: Any, env_name: str | None, run: RunSettings, say: Say, stall_guard: StallGuard
) -> EnvSpec:
    make_env, seed = env_maker(source, run), seeds.derive(run.seed, "preflight")
    # Some simulators crash on a second copy, so none is made if the settings already rule one out.
    has_one_node = (run.actors or 1) + (run.eval_episodes > 0) == 1
    has_processes = run.launcher not in (None, "inline")
    needs_one = run.envs_per_actor == 1 and run.eval_episodes <= 1 and (has_one_node or has_processes)
    game_settings = GameSettings(*(getattr(run, name) for name in GameSettings._fields))
    guard = functools.partial(stall_guard, None if run.debug else run.stall_timeout)
    with as_usage_error(f"Cannot make the environment {env_name or ''}".strip()):
        return inspect_env.inspect(make_env, seed, _rules(run), game_settings, say, guard, not needs_one)


def _inspect_eval_env(
    source: Any, spec: EnvSpec, run: RunSettings, say: Say, stall_guard: StallGuard
) -> tuple[RunSettings, EnvSpec | None]:
    """It gets the run's wrappers and rules. The settings come back with its name as the run stores it."""
    if source is None:
        raise UsageError("eval_env needs a run with an environment. Give it as the run's ENV instead.")
    if not run.eval_episodes:
        say("eval_env and eval_env_kwargs have no effect, since eval_episodes is 0.")
    if run.eval_env == _NO_NAME:
        raise UsageError("The run's eval_env has no importable name. Give it again, or give none.")
    name = None if run.eval_env is None else origins.name_of(run.eval_env) or _NO_NAME
    own = source if run.eval_env is None else maker.find_env(run.eval_env)
    kwargs = run.eval_env_kwargs
    if kwargs is None:
        kwargs = run.env_kwargs if own == source else {}
    one_copy = dataclasses.replace(run, env_kwargs=kwargs, envs_per_actor=1, actors=1)
    if own != source:  # The run's function is for the run's own model.
        one_copy = dataclasses.replace(one_copy, randomise=None if run.randomise is True else False)
    if spec.unmasked_agents:  # If this one has masks, its spaces then differ.
        one_copy = dataclasses.replace(one_copy, action_masks=None)
    found = _inspect(own, "for evaluation", one_copy, lambda notice: None, stall_guard)
    for part in ("observation_space", "action_space"):
        if found.describe_spaces()[part] != spec.describe_spaces()[part]:
            raise UsageError(
                f"The evaluation's environment needs the same spaces as the training one. Its {part} is "
                f"{describe(getattr(found, part))}, where that has {describe(getattr(spec, part))}."
            )
    if found.describe_spaces() != spec.describe_spaces():
        raise UsageError("The evaluation's environment needs the same agents and spaces as the training one.")
    say(f"Evaluations are on {name or 'the same environment'}" + f", with {kwargs}" * bool(kwargs) + ".")
    return dataclasses.replace(run, eval_env=name), found


def _from_dataset(dataset: Any, run: RunSettings, saved_spaces: Mapping[str, Any] | None) -> EnvSpec:
    if dataset is None:
        raise UsageError("Give an environment, or a dataset for an offline agent.")
    if run.self_play:
        raise UsageError("self_play needs a PettingZoo environment, and this run has only a dataset.")
    if run.wrapper:
        raise UsageError("A wrapper needs an environment, and this run has only a dataset.")
    if saved_spaces is not None:
        spec = convert.spec_from_description(saved_spaces)
    else:
        with dataset_files.opened(dataset) as columns:
            spec = convert.spec_from_columns(columns, with_masks=run.action_masks is not False)
    return dataclasses.replace(spec, rules=_rules(run))


def _rules(run: RunSettings) -> EnvRules:
    rules = EnvRules(*(getattr(run, name) for name in EnvRules._fields))
    rules = rules._replace(critic_keys=None if run.critic_keys == "auto" else run.critic_keys)
    if rules.action_unit is not None and rules.explore_near_zero is False:
        raise UsageError("A run cannot have both an action_unit and explore_near_zero = false.")
    if run.dataset is not None and rules.explore_near_zero is None and rules.action_unit is None:
        return rules._replace(explore_near_zero=False)  # The dataset decides, and not a trial.
    return rules


def _without_unknown_keys(
    spec: EnvSpec, saved_spaces: Mapping[str, Any] | None, dataset: Any, say: Say
) -> EnvSpec:
    """A run does without a usual critic key that its checkpoint, or else its dataset, has no values for."""
    usual = set() if spec.roster else critic_keys.usual(*spec.unmasked_spaces)
    if usual and saved_spaces is not None:
        saved = convert.spec_from_description(saved_spaces, with_masks=False).observation_space
        return spec.without_keys(usual - set(getattr(saved, "spaces", ())))
    if dataset is None or spec.rules.critic_keys is not None or not usual:
        return spec
    with dataset_files.opened(dataset) as columns:
        lacking = usual - {name.split("/")[1] for name in columns.fields if name.startswith("observations/")}
    for key in sorted(lacking):
        say(f"The dataset has no 'observations/{key}', so this run's critics do without that key.")
    return spec.without_keys(lacking)


def _with_unit_of_dataset(spec: EnvSpec, dataset: Any) -> EnvSpec:
    """A policy has to reach the dataset's actions, so the largest of those is its action unit."""
    if spec.roster or not spec.wide_bounds:
        return spec
    with dataset_files.opened(dataset) as columns:
        unit = max(1.0, convert.largest_wide_action(columns, spec))
    return dataclasses.replace(spec, rules=spec.rules._replace(explore_near_zero=None, action_unit=unit))
