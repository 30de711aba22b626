"""Switches Gymnasium's `NormalizeObservation` off, so that the agent's own normaliser does its work.

The wrapper has other statistics in every copy, and nothing saves them. The agent's normaliser has one set,
which is part of the policy. So evaluations, exports and a resume all take the raw observations.

The wrapper stays in its place, with fixed statistics that change nothing. That needs no code in the workers
of an AsyncVectorEnv, and the wrappers outside it still get the spaces that they were built for.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper

from repertory.core.errors import UsageError
from repertory.core.spaces import is_float_image
from repertory.envs import wrappers

_NORMALISERS = gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.vector.NormalizeObservation
_CLIP = 10  # As in the agent's normaliser.
_LEAVE_IT_ON = "--raw-observations false leaves it on, and the saved policy then lacks its statistics."


@dataclasses.dataclass(frozen=True)
class _FixedStatistics:
    """Stands in for Gymnasium's RunningMeanStd."""

    mean: np.ndarray
    var: float

    def update(self, values: Any) -> None:
        pass


class _Normaliser(NamedTuple):
    """A NormalizeObservation that keeps running statistics.

    Attributes:
        outside: the layers through which its observations then pass.
        workers: the AsyncVectorEnv whose members have it, if any. `layer` is then from a copy of the first.
    """

    layer: Any
    outside: list[Any]
    workers: AsyncVectorEnv | None = None

    @property
    def raw_space(self) -> Any:
        inner = self.layer.env
        return inner.single_observation_space if isinstance(inner, VectorEnv) else inner.observation_space

    def pass_through(self) -> None:
        self._fix(np.zeros(self.raw_space.shape), 1 - self.layer.epsilon)

    def always_give(self, values: np.ndarray) -> None:
        """The statistics are so large that the observation is lost in their rounding."""
        self._fix(-values * 2.0**200, 2.0**400)

    def _fix(self, mean: np.ndarray, variance: float) -> None:
        if self.workers:
            self.workers.set_attr("obs_rms", _FixedStatistics(mean, variance))
        else:
            self.layer.obs_rms = _FixedStatistics(mean, variance)


def _find(env: Any, outside: list[Any]) -> Iterator[_Normaliser]:
    """One whose statistics are frozen is the same function in every copy, and so is part of the task."""
    for layer in wrappers.layers(env):
        if isinstance(layer, _NORMALISERS) and layer.update_running_mean:
            yield _Normaliser(layer, outside)
        outside = [*outside, layer]
        if isinstance(layer, SyncVectorEnv):
            for member in layer.envs[1:]:
                yield from _find(member, outside)
        elif isinstance(layer, AsyncVectorEnv) and any(layer.call("has_wrapper_attr", "obs_rms")):
            with contextlib.closing(layer.env_fns[0]()) as member:
                yield from (each._replace(workers=layer) for each in _find(member, outside))


def has_normaliser(env: Any) -> bool:
    return bool(list(_find(env, [])))


def may_be_normalised(space: spaces.Space) -> bool:
    """Whether this is the space that NormalizeObservation declares, or a clip of its observations."""
    return isinstance(space, spaces.Box) and any(
        space == spaces.Box(-bound, bound, space.shape, np.float32) for bound in (np.inf, _CLIP)
    )


def _method_name(layer: Any) -> str:
    """The method by which an observation wrapper changes what passes through it."""
    return "observations" if isinstance(layer, VectorEnv) else "observation"


def _only_clips(layer: Any) -> bool:
    """Whether a layer clips observations to [-10, 10], as CleanRL's does, or to a wider range."""
    if not isinstance(layer, gymnasium.ObservationWrapper | VectorObservationWrapper):
        return False
    with contextlib.suppress(Exception):  # Then it does something else, which `check` will judge.
        shape: Any = layer.env.observation_space.shape
        given = np.array(
            [np.full(shape, value, np.float32) for value in (-1e9, -_CLIP, -0.3, 0.7, _CLIP, 1e9)]
        )
        got = np.array([getattr(layer, _method_name(layer))(each.copy()) for each in given])
        agrees = np.array_equal(got.clip(-_CLIP, _CLIP), given.clip(-_CLIP, _CLIP))
        return agrees and not np.array_equal(got, given)
    return False


def _unchanged(observation: Any) -> Any:
    return observation


def switch_off(env: Any) -> Any:
    """Makes a copy or a batch give raw observations. It changes `env` in place, and returns it."""
    for found in list(_find(env, [])):
        own, name = type(found.layer), _method_name(found.layer)
        if getattr(own, name) not in [getattr(each, name, None) for each in _NORMALISERS]:
            env.close()
            raise UsageError(
                f"{own.__name__} changes how NormalizeObservation works, so the agent's own normaliser "
                f"cannot take its place. Use --add-normaliser true instead of it. {_LEAVE_IT_ON}"
            )
        found.pass_through()
        for layer in filter(_only_clips, found.outside):
            setattr(layer, _method_name(layer), _unchanged)
        # The agent's normaliser leaves integers and images alone, so those keep the wrapper's Box of floats.
        raw = found.raw_space
        is_standardised = (
            isinstance(raw, spaces.Box) and raw.low.dtype.kind == "f" and not is_float_image(raw)
        )
        declared = "single_observation_space" if isinstance(env, VectorEnv) else "observation_space"
        if is_standardised and getattr(env, declared).shape == raw.shape:
            setattr(env, declared, raw)
    return env


def check(env: Any, new_trial: Callable[[], Any], seed: int) -> None:
    """Refuses an environment in which a wrapper changes the normalised values, since it would get raw ones.

    The normaliser is made to give known values, which must all come out. They may be reshaped or stacked.
    """
    for found in list(_find(env, [])):
        shape = found.raw_space.shape
        for sign in (1, -1):
            values, trial = sign * (1000.25 + np.arange(math.prod(shape))), new_trial()
            found.always_give(values.reshape(shape))
            trial.run(seed)
            if trial.failure:
                return
            found.pass_through()
            for fields in trial.observations:
                if not np.isin(values, np.concatenate([each.ravel() for each in fields.values()])).all():
                    raise UsageError(_why_refused(found))


def _why_refused(found: _Normaliser) -> str:
    is_wrapper = gymnasium.Wrapper | gymnasium.vector.VectorWrapper
    names = ", ".join(type(each).__name__ for each in found.outside if isinstance(each, is_wrapper))
    clip = (
        "Leave out a clip to [-10, 10] in an AsyncVectorEnv's members: the agent's normaliser clips."
        if found.workers
        else "Only a clip to [-10, 10] can be carried over."
    )
    return (
        "NormalizeObservation has to be switched off, for the saved policy to have the statistics. But a "
        f"wrapper outside it changes the normalised values. It is among: {names}. {clip} "
        f"Put any other change inside NormalizeObservation, or in the agent's network. {_LEAVE_IT_ON}"
    )


def notice(is_switched_off: bool) -> str:
    if is_switched_off:
        return (
            "NormalizeObservation is switched off, and the agent standardises observations in its place. "
            "So the saved policy takes raw observations."
        )
    return (
        "NormalizeObservation has its own statistics in each actor and in the evaluator, and none is saved, "
        "so evaluation will differ from training (see --raw-observations)."
    )
