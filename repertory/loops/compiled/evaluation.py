"""Scores each seed's greedy policy on the device, by the rules of `envs/evaluation.py`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.acting import policy_step
from repertory.core import accelerator
from repertory.core.chunk import Array, Tree
from repertory.envs.episodes import shares
from repertory.envs.evaluation import Cap, Scores
from repertory.envs.jax_env import JaxEnv
from repertory.job.experiment import Experiment
from repertory.loops.compiled.device_actor import ActorState, DeviceActor, InfoTotals, SeedAxis

_MOST_ENVS = 1_024
_STEPS_OF_A_TURN = 16  # An accelerator waits for the host at each test of whether a loop is over.


class Totals(NamedTuple):
    """For each environment: the episodes left in its share, and sums over those that it has finished."""

    left: Array
    returns: Array
    lengths: Array
    capped: Array


class Evaluating(NamedTuple):
    actor_state: ActorState
    totals: Totals
    info: InfoTotals
    key: Array


class Evaluation:
    """Builds the pure functions `start` and `advance`, whose arguments have a leading dimension of seeds."""

    def __init__(
        self, experiment: Experiment, env: JaxEnv, seeds: SeedAxis, episodes: int, max_steps: int | None
    ) -> None:
        self._actor, self._seeds, self._episodes = DeviceActor(experiment, env, seeds), seeds, episodes
        self._cap = Cap.of(max_steps, env.time_limit)

    def start(self, keys: Array) -> Evaluating:
        count = min(self._episodes, _MOST_ENVS)

        def one(key: Array) -> Evaluating:
            key, reset_key = jax.random.split(key)
            left, zeros = jnp.array(shares(self._episodes, count)), jnp.zeros(count, jnp.float32)
            actor_state = self._actor.start(count, reset_key)
            info = InfoTotals.of(actor_state.envs.latest.info, jnp.zeros(count, bool))
            return Evaluating(actor_state, Totals(left, zeros, zeros, zeros), info, key)

        return self._seeds.leave(self._seeds.each(one)(self._seeds.enter(keys)))

    def advance(self, state: Evaluating, params: Tree, wanted: Array, most_turns: Array) -> Evaluating:
        """Steps until every seed that is `wanted` has all of its episodes, or for `most_turns` turns."""
        state, params, wanted = self._seeds.enter((state, params, wanted))
        state, _ = jax.lax.while_loop(
            lambda carry: (carry[1] < most_turns) & jnp.any(wanted & carry[0].totals.left.any(-1)),
            lambda carry: (self._seeds.each(self._turn)(carry[0], params), carry[1] + 1),
            (state, jnp.int32(0)),
        )
        return self._seeds.leave(state)

    def scores(self, totals: Totals, info: InfoTotals) -> Scores:
        """From one seed's totals, on the host."""
        returns, lengths, capped = (float(np.sum(each, dtype=np.float64)) for each in totals[1:])
        cut_short = int(capped) * self._cap.is_own
        return Scores(
            returns / self._episodes, lengths / self._episodes, cut_short, info.means(self._episodes)
        )

    def _turn(self, state: Evaluating, params: Tree) -> Evaluating:
        """Steps that come after an environment's last episode count for nothing."""
        if not accelerator.in_use():
            return self._step(state, params)
        return jax.lax.fori_loop(0, _STEPS_OF_A_TURN, lambda _, state: self._step(state, params), state)

    def _step(self, state: Evaluating, params: Tree) -> Evaluating:
        keys, context = jax.random.split(state.key, 4), policy_step.trained_context(greedy=True)
        actor_state, _ = self._actor.step(params, context, state.actor_state, keys[1:], self._cap.steps)
        envs, counts = actor_state.envs, actor_state.envs.ended & (state.totals.left > 0)
        more = -1, envs.episode_return, envs.length, envs.length == self._cap.steps
        totals = (total + jnp.where(counts, each, 0) for total, each in zip(state.totals, more, strict=True))
        info = jax.tree.map(jnp.add, state.info, InfoTotals.of(envs.latest.info, counts))
        return Evaluating(actor_state, Totals(*totals), info, keys[0])
