"""Measures how large an environment's useful actions are, where its bounds may be placeholders.

Bounds of 100 may be a motor's real limit, or may stand for no limit on actions of about 1. Neither the bounds
nor a fixed nonlinear scale can tell: a policy that explores too narrowly loses its gradient in the noise, and
one that explores too widely cannot resolve the good actions. The rewards can. So the same short episodes are
played with zero actions, and with random ones of growing size, until those do harm or add no effect.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from repertory.core.spaces import MASK_KEY, is_masked
from repertory.envs import evaluation
from repertory.envs.actions import Actions
from repertory.envs.batch import EnvBatch
from repertory.envs.episodes import ALONE
from repertory.envs.games import Games
from repertory.envs.spec import EnvSpec
from repertory.runtime import seeds

_SEEDS, _STEPS = 12, 16
_PLATEAU = 4  # An effect that has not doubled over this many sizes, a factor of 100, has stopped growing.
_LARGEST_BLIND = 1e6  # Larger actions are tried only if smaller ones have had an effect on the rewards.

# From a size to the [seeds, 2, agents] returns of random actions up to that size, and of their negatives.
Returns = Callable[[float], np.ndarray]


def measure(spec: EnvSpec, env: Any) -> float | None:
    """The size of useful actions in `env`, an open copy, or None if its rewards do not show that.

    Bounds of different orders of magnitude are tried apart, and the largest size serves for all. The run's
    seed is not used, so that all seeds of a sweep get the same answer.
    """
    bounds = spec.wide_bounds
    envs = (Games if spec.roster else EnvBatch)(spec, [0], make=lambda seed: spec.with_mask(env))
    units = []
    for _, alike in itertools.groupby(bounds, lambda bound: round(np.log10(bound))):
        group = list(alike)
        if (unit := unit_from(_player(envs, group), group[-1])) is None:
            return None
        units.append(unit)
    return max(units, default=None)


def unit_from(returns: Returns, bound: float) -> float | None:
    """The smallest size that has half of the effect on returns that any harmless size has.

    A size does harm if the environment fails, or if the mean loss of return exceeds twice the mean gain by
    more than the zero action's whole return.
    """
    if not np.isfinite(at_rest := returns(0)).all():
        return None
    magnitude, noise = np.sqrt(np.mean(at_rest**2)), np.mean(np.abs(at_rest[:, 0] - at_rest[:, 1]))
    effects: dict[float, float] = {}
    peak, does_harm = 0.0, False
    for size in _sizes(bound):
        change = returns(size) - at_rest
        gain, loss = np.mean(np.maximum(change, 0)), np.mean(np.maximum(-change, 0))
        if does_harm := not (np.isfinite(change).all() and loss <= 2 * gain + magnitude):
            break
        effects[size], peak = gain + loss, max(peak, gain + loss)
        earlier = max(list(effects.values())[:-_PLATEAU], default=0)
        if (earlier > 2 * noise and peak < 2 * earlier) or (peak <= 2 * noise and size >= _LARGEST_BLIND):
            break
    if peak > 2 * noise:
        return next(size for size, effect in effects.items() if effect >= (peak + noise) / 2)
    # If the zero action earns exactly nothing, any cost of acting looks like harm, however small it is.
    return max(effects, default=1.0) if does_harm and magnitude > 0 else None


def _sizes(bound: float) -> Iterator[float]:
    """1, 3, 10, 30 and so on, and then the bound."""
    sizes = (float(digit * 10**power) for power in itertools.count() for digit in (1, 3))
    yield from itertools.takewhile(lambda size: size < bound, sizes)
    yield bound


def _player(envs: EnvBatch | Games, bounds: Sequence[float]) -> Returns:
    """Only dimensions with one of these `bounds` move. If the environment fails, the returns are NaN."""
    spec, cap = envs.spec, evaluation.Cap(_STEPS, True)

    def episode(seed: int, size: float) -> list[float]:
        random = np.random.default_rng(seed)

        def act(actions: Actions, space: Any, observation: Any) -> np.ndarray:
            mask = observation[MASK_KEY] if is_masked(space, actions.choices) else None
            moves = np.isin(actions.wide_bounds, bounds)
            return actions.displaced(size * random.uniform(-1, 1, len(moves)) * moves, mask)

        def policy(envs: Any) -> Any:
            if (roster := spec.roster) is None:
                return act(spec.actions, spec.observation_space, envs.observation)
            return {
                agent: act(actions, roster.observation_spaces[agent], envs.observation_of(agent))
                for agent, actions in roster.actions.items()
            }

        envs.reseed([seed])
        with seeds.global_generators(seed):
            finished = evaluation.play(envs, policy, 1, cap)
        assert finished
        if finished[0].has_diverged:
            return [np.nan] * len(spec.agents)
        by_agent = finished[0].returns or {ALONE: finished[0].episode_return}
        return [by_agent.get(agent, 0.0) for agent in spec.agents]

    def returns(size: float) -> np.ndarray:
        try:
            return np.array([[episode(seed, size), episode(seed, -size)] for seed in range(_SEEDS)])
        except Exception:  # A simulator may diverge. Any other fault will show again when the run starts.
            return np.array(np.nan)

    return returns
