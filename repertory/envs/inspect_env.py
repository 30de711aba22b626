"""Makes an environment's EnvSpec from its trial, and tells the user what follows from that."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.errors import UsageError, suggest
from repertory.core.spaces import MASK_KEY, choice_sizes, is_float_image, is_masked
from repertory.envs import (
    action_unit,
    adapters,
    curriculum,
    evaluation,
    kept_info,
    masks,
    raw_observations,
    raw_rewards,
    vector_envs,
    wrappers,
)
from repertory.envs.adapters import AdaptedEnv, func_env
from repertory.envs.adapters.pettingzoo import Game, Turn
from repertory.envs.batch import EnvBatch
from repertory.envs.games import Games
from repertory.envs.maker import EnvMaker, make_copies, needs_num_envs, registered_spec, takes_seed
from repertory.envs.roster import GameSettings, Roster
from repertory.envs.spec import EnvRules, EnvSpec
from repertory.envs.trial import Trial
from repertory.envs.vector_envs import OneOfBatch, jax_env_behind, unwrapped
from repertory.runtime import cleanup, seeds
from repertory.runtime.console import Say

_STEPS_TO_FIND_INFO = 2_000
_BRIGHT = 32  # An image with a value above this has not been scaled to [0, 1], nor standardised.


def inspect(
    make_env: EnvMaker,
    seed: int,
    rules: EnvRules,
    game_settings: GameSettings,
    say: Say,
    stall_guard: Callable[[], contextlib.AbstractContextManager[Any]],
    tries_two: bool,
) -> EnvSpec:
    """Makes the environment, tries it and closes it.

    `stall_guard` gives a context that gives up on code that hangs. With `tries_two`, it also finds out
    whether a second copy can exist beside the first.
    """
    with (
        seeds.global_generators(seed),
        cleanup.new_processes_end_with_this_one(),
        contextlib.ExitStack() as stack,
    ):
        (env,), _ = make_copies(make_env, [seed], stack, allow_fewer=False)
        trial, why_only_one = Trial(env, checks_masks=rules.action_masks is not False), None
        _check_game_settings(env, game_settings)
        raw_rewards.refuse_if_out_of_reach(env)
        has_normaliser = raw_observations.has_normaliser(env)  # A failed trial may end a vector's workers.
        if rules.raw_observations is None:
            rules = rules._replace(raw_observations=has_normaliser)
        with stall_guard():
            if jax_env := jax_env_behind(env.unwrapped):
                jax_env.check()
            if not make_env.wrapped_in and _needs_no_trial(env):
                trial.failure = None
            else:
                trial.run(seed)
            if has_normaliser and make_env.gives_raw and not trial.failure:
                raw_observations.check(env, lambda: Trial(env, checks_masks=False), seed)
            if tries_two and not jax_env_behind(env):
                why_only_one = "a second copy never finishes starting"  # This stays if the guard gives up.
                _, why_only_one = make_copies(make_env, [seed + 1], stack, allow_fewer=True, beside=[env])
        wants_masks = bool(trial.giving_masks) if rules.action_masks is None else rules.action_masks
        masked = trial.maskable * wants_masks
        if isinstance(env, Game):
            roster = Roster.of(env.spaces, masked, game_settings)
            roster = dataclasses.replace(roster, state_space=trial.state_space)
            spec = EnvSpec.of_game(make_env, roster, attributes=curriculum.public_names(env.env))
        else:
            spec = _of_one_agent(make_env, env, bool(masked), trial)
            with stall_guard():  # Last, since a function that fails may take a vector's worker with it.
                spec = dataclasses.replace(spec, goals=trial.try_goals())
            if rules.scale_images is None and _images_are_scaled_already(spec, trial):
                rules = rules._replace(scale_images=False)
        ignores_masks = rules.action_masks is False and bool(trial.giving_masks or trial.failure)
        unmasked_agents = () if masked or ignores_masks else tuple(trial.maskable)
        spec = dataclasses.replace(
            spec,
            rules=rules,
            why_only_one=why_only_one,
            unmasked_agents=unmasked_agents,
            info_shapes={**(jax_env.info_shapes if jax_env else {}), **trial.info_shapes},
        )
        if has_normaliser:
            say(raw_observations.notice(make_env.gives_raw))
        if spec.lacks_action_unit and not trial.failure:
            with stall_guard():
                spec = spec.with_action_unit(action_unit.measure(spec, env))
        for notice in _notices(spec, env, trial):
            say(notice)
        return spec


def keeping_info(spec: EnvSpec, keys: Collection[str], seed: int) -> EnvSpec:
    """The spec with these keys of `info` stored with each step. It refuses a key that never appears."""
    make_env = dataclasses.replace(spec.maker, kept_info=tuple(sorted(keys)))
    spec = dataclasses.replace(spec, make_env=make_env, kept_info=make_env.kept_info)
    if not (spec.is_jax or spec.info_shapes.keys() >= set(keys)):
        spec = dataclasses.replace(spec, info_shapes={**_info_of_random_play(spec, seed), **spec.info_shapes})
    for key in sorted(set(keys) - spec.info_shapes.keys()):
        where = (
            "The environment gives" if spec.is_jax else f"In {_STEPS_TO_FIND_INFO:,} random steps, there was"
        )
        rare = "" if spec.is_jax else " If it comes only rarely, put a 0 under it in the `info` of a reset."
        raise UsageError(
            f"{where} no number or array as info[{key!r}], which the run is to keep. "
            f"{suggest(key, spec.info_shapes)}{rare}"
        )
    return spec


def _info_of_random_play(spec: EnvSpec, seed: int) -> dict[str, tuple[int, ...]]:
    """A key may come only with some steps, such as an episode's last."""
    found = dict(spec.info_shapes)

    def has_seen_enough() -> bool:
        return envs.steps >= _STEPS_TO_FIND_INFO or found.keys() >= set(spec.kept_info)

    def watch(actions: Any, turns: list[Turn]) -> None:
        for turn in turns:
            found.update(kept_info.shapes_in(turn.info))

    def make(seed: int) -> Any:
        if not isinstance(env := spec.make(seed), Game):
            return _InfoWatcher(env, found)
        env.watchers.append(watch)
        return env

    with (
        seeds.global_generators(seed),
        cleanup.new_processes_end_with_this_one(),
        contextlib.closing((Games if spec.roster else EnvBatch)(spec, [seed], make=make)) as envs,
    ):
        cap = evaluation.Cap(_STEPS_TO_FIND_INFO, True)
        evaluation.play(envs, evaluation.RandomPlay(seed), _STEPS_TO_FIND_INFO, cap, has_seen_enough)
    return found


class _InfoWatcher(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__(env)
        self._shapes = shapes

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._shapes.update(kept_info.shapes_in(result[4]))
        return result


def _check_game_settings(env: Any, settings: GameSettings) -> None:
    if not isinstance(env, Game):
        for name in ("self_play", "groups"):
            if getattr(settings, name) != GameSettings._field_defaults[name]:
                raise UsageError(f"{name} needs a PettingZoo environment, and this one has only one agent.")
    elif settings.self_play and len(env.spaces) != 2:
        raise UsageError(f"self_play is for games of two players, and this one has {len(env.spaces)} agents.")


def _needs_no_trial(env: Any) -> bool:
    """A JAX environment is slow to compile, so it is stepped only to check a mask or a float image."""
    if (jax_env := jax_env_behind(env)) is None:
        return False
    space = env.observation_space
    has_float_image = any(is_float_image(leaf) for _, leaf in nested.leaves(space))
    return not (jax_env.has_mask or has_float_image or is_masked(space, choice_sizes(env.action_space)))


def _of_one_agent(make_env: EnvMaker, env: gymnasium.Env, masked: bool, trial: Trial) -> EnvSpec:
    own, is_jax = unwrapped(env).spec, bool(jax_env_behind(env))
    if own is not None and callable(make_env.source) and own.id in gymnasium.registry:
        make_env = dataclasses.replace(make_env, registered=registered_spec(own.id))
    space = env.observation_space
    return EnvSpec(
        make_env.with_batch_info(env),
        masks.folded_space(space, env.action_space) if masked else space,
        env.action_space,
        time_limit=wrappers.time_limit(env),
        masked=masked,
        has_raw_returns=bool(raw_rewards.among_layers(env)),
        stacked=not masked and _is_frame_stack(vector_envs.plain_member(env)),
        is_jax=is_jax,
        can_compile=not make_env.wrapped_in and bool(is_jax or func_env.inside(env)),
        shares_state=any(each and each.shares_state for each in map(jax_env_behind, wrappers.layers(env))),
        has_params=any(map(jax_env_behind, wrappers.layers(env))),
        attributes=None if trial.failure else curriculum.public_names(env),
    )


def _is_frame_stack(env: gymnasium.Env) -> bool:
    """Whether observations come straight from Gymnasium's frame stack, padded as replay will pad them."""
    is_stack = isinstance(env, gymnasium.wrappers.FrameStackObservation) and env.padding_type == "reset"
    return is_stack and isinstance(env.observation_space, spaces.Box)


def _samples(spec: EnvSpec, trial: Trial, path: nested.Path) -> np.ndarray:
    """The values that the trial saw in one field of the spec's observation space."""
    return np.array([each[path[spec.masked :]] for each in trial.observations if path[spec.masked :] in each])


def _images_are_scaled_already(spec: EnvSpec, trial: Trial) -> bool:
    """A wrapper that scales or standardises an image often leaves the space's bounds as they were."""
    images = [_samples(spec, trial, path) for path in spec.float_images]
    return any(values.min(initial=0) < 0 or 0 < values.max(initial=0) <= 1 for values in images)


def _notices(spec: EnvSpec, env: Any, trial: Trial) -> Iterator[str]:
    """Everything to tell the user about an environment that has had its trial."""
    if trial.failure:
        yield f"The environment could not be checked here: {trial.failure}."
    if spec.roster is None:
        yield from itertools.chain(
            _about_layers(env, spec.maker), _about_images(spec, trial), _about_masks(spec, trial)
        )
    elif len(groups := spec.roster.groups) > 1:
        yield f"The groups are {'; '.join(name + ': ' + ', '.join(each) for name, each in groups.items())}."


def _about_layers(env: gymnasium.Env, make_env: EnvMaker) -> Iterator[str]:
    layers = list(wrappers.layers(env))
    if aids := raw_rewards.among_layers(env):
        yield f"Returns are reported from before {raw_rewards.name_of(aids[-1])} and any wrapper around it."
    if not callable(make_env.source):
        return
    is_adapted = isinstance(unwrapped(env), AdaptedEnv | OneOfBatch)
    if is_adapted and (adapter := adapters.adapter_of(layers[-1])) and adapter.seeded_when_made:
        kind, effect = adapter.seeded_when_made
        if not takes_seed(make_env.source):
            yield f"This {kind} is not seeded, so {effect}. Give its factory an argument named `seed`."
        elif "seed" in make_env.kwargs:
            yield f"Every copy of this {kind} gets the same seed, from env_kwargs."
    if needs_num_envs(make_env.source) and not (make_env.batched or "num_envs" in make_env.kwargs):
        yield "For num_envs=1 the factory returns no vector environment, so copies are stepped one by one."


def _about_images(spec: EnvSpec, trial: Trial) -> Iterator[str]:
    for path, leaf in nested.leaves(spec.observation_space):
        name, values = nested.field_name(path[spec.masked :]), _samples(spec, trial, path)
        if path in spec.float_images:
            if spec.rules.scale_images is not False:
                doubt = " If its values are scaled already, add --scale-images false." * (not values.any())
                yield f"{name} is a float image from 0 to 255. Default networks scale it to [0, 1].{doubt}"
            else:
                seen = f" Its greatest value so far is {values.max():.3g}." if values.size else ""
                yield f"{name} is declared from 0 to 255, and is not scaled (see --scale-images).{seen}"
        elif _looks_like_an_unscaled_image(leaf, values) and not spec.rules.raw_observations:
            yield (
                f"{name} looks like an image with values up to {values.max():.0f}, and is not scaled. "
                "To have it scaled, give its Box the bounds 0 and 255."
            )


def _looks_like_an_unscaled_image(leaf: Any, values: np.ndarray) -> bool:
    has_the_form = isinstance(leaf, spaces.Box) and leaf.low.dtype.kind == "f" and len(leaf.shape) > 2
    return has_the_form and values.min(initial=0) >= 0 and _BRIGHT < values.max(initial=0) <= 255


def _about_masks(spec: EnvSpec, trial: Trial) -> Iterator[str]:
    space, choices = spec.observation_space, spec.actions.choices
    fits = is_masked(space, choices)
    if trial.failure and not (trial.observations or spec.masked):
        yield "If it gives action masks, add --action-masks true."
    if spec.rules.action_masks is False and (trial.giving_masks or fits):
        yield "The environment gives action masks, and this run ignores them (see --action-masks)."
    elif choices and not fits and isinstance(space, spaces.Dict):
        for key in space.keys() & {MASK_KEY, "action_masks", "mask"}:
            yield (
                f"observation[{key!r}] is an ordinary input, and forbids no action. A mask needs the key "
                f"{MASK_KEY!r} and the shape ({sum(choices)},)."
            )
