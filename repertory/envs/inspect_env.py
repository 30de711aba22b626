"""Finds out what an environment is like, from a copy of it, and tells the user what follows from that."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.errors import UsageError
from repertory.core.spaces import MASK_KEY, choice_sizes, goal_spaces, is_float_image, is_masked
from repertory.envs import curriculum, frame_stack, goals, inspect_game, masks, wrappers
from repertory.envs.adapters import atari, jax_libraries
from repertory.envs.adapters.dm_env import FromDmEnv
from repertory.envs.adapters.pettingzoo import Game
from repertory.envs.batch import make_copies, time_limit
from repertory.envs.maker import EnvMaker, needs_num_envs, takes_seed
from repertory.envs.names import registered_spec
from repertory.envs.spec import EnvRules, EnvSpec
from repertory.envs.trial import Trial
from repertory.envs.vector_envs import OneOfBatch
from repertory.runtime import cleanup, seeds
from repertory.runtime.console import Say

_BRIGHT = 32  # An image with a value above this has not been scaled to [0, 1], nor standardised.
# Gymnasium's wrappers that learn statistics, each with the setting that does the same inside an agent.
_LEARNING_WRAPPERS = {
    "NormalizeObservation": "--agent.normalise-observations",
    "NormalizeReward": "--agent.normalise-returns",
}


def inspect(
    make_env: EnvMaker,
    seed: int,
    rules: EnvRules,
    say: Say,
    stall_guard: contextlib.AbstractContextManager[Any],
    tries_two: bool,
    game_settings: inspect_game.GameSettings = inspect_game.GameSettings(),  # noqa: B008
) -> EnvSpec:
    """Makes the environment, tries it and closes it.

    `stall_guard` is a context that gives up on code that hangs. With `tries_two`, it also finds out whether
    a second copy can exist beside the first.
    """
    with (
        seeds.global_generators(seed),
        cleanup.new_processes_end_with_this_one(),
        contextlib.ExitStack() as stack,
    ):
        (env,), _ = make_copies(make_env, [seed], stack, allow_fewer=False)
        if isinstance(env, Game):
            roster = inspect_game.inspect(env, seed, rules.action_masks, game_settings, say, stall_guard)
            second = make_copies(make_env, [seed + 1] * tries_two, stack, allow_fewer=True, beside=[env])
            names = curriculum.public_names(env.env)
            return EnvSpec(
                make_env,
                roster.row_space,
                roster.row_action_space,
                rules=rules,
                why_only_one=second.shortfall,
                attributes=names,
                roster=roster,
            )
        if asked := [
            name for name in ("self_play", "groups") if getattr(game_settings, name) not in (False, "spaces")
        ]:
            raise UsageError(f"{asked[0]} needs a PettingZoo environment, and this one has only one agent.")
        trial, why_only_one = Trial(env, checks_masks=rules.action_masks is not False), None
        jax_env = jax_libraries.behind(env)
        with stall_guard:
            if jax_env and not make_env.wrapped_in and _shapes_tell_all(env, jax_env.has_mask):
                trial.failure = None
            else:
                trial.run(seed)
            if tries_two and not jax_env:
                why_only_one = "a second copy never finishes starting"  # This stays if the guard gives up.
                why_only_one = make_copies(
                    make_env, [seed + 1], stack, allow_fewer=True, beside=[env]
                ).shortfall
        spec = env.unwrapped.spec
        if spec is not None and callable(make_env.source) and spec.id in gymnasium.registry:
            make_env = dataclasses.replace(make_env, registered=registered_spec(spec.id))
        make_env = dataclasses.replace(make_env, batched=_has_batches(make_env, env), is_jax=bool(jax_env))
        can_compile = not make_env.wrapped_in and bool(jax_env or jax_libraries.func_env_inside(env))
        wants_mask = trial.has_mask if rules.action_masks is None else rules.action_masks
        choices = choice_sizes(env.action_space)
        if wants_mask and choices and not is_masked(env.observation_space, choices):
            make_env, env = dataclasses.replace(make_env, masked=True), masks.MaskInObservation(env)
        # After a failed step, an AsyncVectorEnv's worker is gone, and cannot be asked for anything.
        may_ask = not trial.failure or "desired_goal" in goal_spaces(env.observation_space)
        info = EnvSpec(
            make_env,
            env.observation_space,
            env.action_space,
            time_limit=time_limit(env),
            stacked=frame_stack.is_stacked(env),
            masked=make_env.masked,
            rules=rules,
            why_only_one=why_only_one,
            can_compile=can_compile,
            goal_functions=tuple(goals.find_functions(env)) if may_ask else (),
            has_params=any(jax_libraries.behind(layer) for layer in wrappers.layers(env)),
            attributes=None if trial.failure else curriculum.public_names(env),
        )
        if rules.scale_images is None and _images_are_scaled_already(info, trial):
            info = dataclasses.replace(info, rules=rules._replace(scale_images=False))
        for notice in (
            *_about_the_env(env, make_env, trial),
            *_about_images(info, trial),
            *_about_masks(info, trial),
        ):
            say(notice)
        return info


def _shapes_tell_all(env: gymnasium.Env, has_mask: bool) -> bool:
    """To try a JAX environment is to compile it. Only a mask or a float image needs its values seen."""
    space = env.observation_space
    has_float_image = any(is_float_image(leaf) for _, leaf in nested.leaves(space))
    return not (has_mask or has_float_image or is_masked(space, choice_sizes(env.action_space)))


def _has_batches(make_env: EnvMaker, env: gymnasium.Env) -> bool:
    source: Any = make_env.source
    if atari.is_preprocessed(source, make_env.kwargs):
        return (
            isinstance(env, OneOfBatch) if make_env.wrapped_in else atari.can_batch(source, make_env.kwargs)
        )
    return isinstance(env, OneOfBatch)


def _samples(info: EnvSpec, trial: Trial, path: nested.Path) -> np.ndarray:
    """The values that the trial saw in one field of `info`'s observation space."""
    return np.array([each[path[info.masked :]] for each in trial.observations if path[info.masked :] in each])


def _images_are_scaled_already(info: EnvSpec, trial: Trial) -> bool:
    """A wrapper that scales or standardises an image often leaves the space's bounds as they were."""
    images = [_samples(info, trial, path) for path in info.float_images]
    return any(values.min(initial=0) < 0 or 0 < values.max(initial=0) <= 1 for values in images)


def _about_the_env(env: gymnasium.Env, make_env: EnvMaker, trial: Trial) -> Iterator[str]:
    if trial.failure:
        yield f"The environment could not be checked here: {trial.failure}."
        if not (trial.observations or make_env.masked):
            yield "If it gives action masks, add --action-masks true."
    layers = list(wrappers.layers(env))
    for name in sorted({type(layer).__name__ for layer in layers} & _LEARNING_WRAPPERS.keys()):
        yield (
            f"{name} has its own statistics in each actor and in the evaluator, and none is saved, so "
            f"evaluation will differ from training. Policy-gradient agents have {_LEARNING_WRAPPERS[name]}."
        )
    if not callable(make_env.source):
        return
    is_envpool = any(kind.__module__.startswith("envpool") for kind in type(layers[-1]).__mro__)
    if is_envpool or isinstance(env.unwrapped, FromDmEnv):  # Their `reset` takes no seed.
        kind = "EnvPool batch" if is_envpool else "dm_env environment"
        if not takes_seed(make_env.source):
            effect = (
                "all actors may see the same episodes" if is_envpool else "the run may not be reproducible"
            )
            yield f"This {kind} is not seeded, so {effect}. Give its factory an argument named `seed`."
        elif "seed" in make_env.kwargs:
            yield f"Every copy of this {kind} gets the same seed, from env_kwargs."
    if needs_num_envs(make_env.source) and not (make_env.batched or "num_envs" in make_env.kwargs):
        yield "For num_envs=1 the factory returns no vector environment, so copies are stepped one by one."


def _about_images(info: EnvSpec, trial: Trial) -> Iterator[str]:
    for path, leaf in nested.leaves(info.observation_space):
        name, values = nested.field_name(path[info.masked :]), _samples(info, trial, path)
        if path in info.float_images:
            if info.rules.scale_images is not False:
                doubt = " If its values are scaled already, add --scale-images false." * (not values.any())
                yield f"{name} is a float image from 0 to 255. Default networks scale it to [0, 1].{doubt}"
            else:
                seen = f" Its greatest value so far is {values.max():.3g}." if values.size else ""
                yield f"{name} is declared from 0 to 255, and is not scaled (see --scale-images).{seen}"
        elif _looks_like_an_unscaled_image(leaf, values):
            yield (
                f"{name} looks like an image with values up to {values.max():.0f}, and is not scaled. "
                "To have it scaled, give its Box the bounds 0 and 255."
            )


def _looks_like_an_unscaled_image(leaf: Any, values: np.ndarray) -> bool:
    has_the_form = isinstance(leaf, spaces.Box) and leaf.low.dtype.kind == "f" and len(leaf.shape) > 2
    return has_the_form and values.min(initial=0) >= 0 and _BRIGHT < values.max(initial=0) <= 255


def _about_masks(info: EnvSpec, trial: Trial) -> Iterator[str]:
    space, choices = info.observation_space, info.actions.choices
    fits = is_masked(space, choices)
    if info.rules.action_masks is False and (trial.has_mask or fits):
        yield "The environment gives action masks, and this run ignores them (see --action-masks)."
    elif choices and not fits and isinstance(space, spaces.Dict):
        for key in space.keys() & {MASK_KEY, "action_masks", "mask"}:
            yield (
                f"observation[{key!r}] is an ordinary input, and forbids no action. A mask needs the key "
                f"{MASK_KEY!r} and the shape ({sum(choices)},)."
            )
