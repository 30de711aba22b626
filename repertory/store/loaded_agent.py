"""The agent that `repertory.load_agent` returns."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from repertory.acting import policy_step
from repertory.core import distributions, normalise
from repertory.core import spaces as nested
from repertory.core.agent import Estimates
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.core.maths import distrax
from repertory.runtime import machine, seeds, trees, x64
from repertory.store import checkpoint, deployed_policy, from_code
from repertory.store.saved_policy import SavedPolicy


def checkpoint_beside(policy: Path) -> Path | None:
    """The run's newest whole checkpoint. A `best` folder has none, since it may be from much earlier."""
    if policy.name != "policy":
        return None
    found = checkpoint.newest_whole(policy.parent / "checkpoints", lambda *_: None, with_replay=False)
    return found.folder if found else None


_NEEDS_CHECKPOINT = "Only a run's last policy has a checkpoint beside it, which holds the other networks."


class Unavailable(UsageError):
    """The agent has no such quantity."""


class _Step(NamedTuple):
    """The policy's step on N observations. `estimates` takes the N actions that a critic is to value.

    Unless the observations are whole, zeros stand for their critic keys.
    """

    obs: Tree
    greedy: Array
    estimates: Callable[[Array], Estimates]
    is_whole: bool


class LoadedAgent:
    """A trained agent's networks. Each method takes one observation, or several stacked, as a policy does.

    They all have these keywords. `mask` is the action mask, as for `load_policy`. With `episode=True`,
    stacked observations are the steps of one episode from its start. Otherwise an agent with memory takes
    each for the first of an episode.

    Values are in the units of the rewards that the agent learned from, with any scaling undone. A critic
    needs the observation's critic keys, and the policy does not.

    Attributes:
        observation_space: the observation space of the environment that it was trained on.
        action_space: that environment's action space.
    """

    def __init__(self, path: Path, agent: Any, player: Any) -> None:
        self._saved = saved = SavedPolicy(path, False, 0, agent).for_player(player)
        self._deployed, self._critic_keys = saved.without_critic_keys(), saved.env.critic_keys
        self.observation_space, self.action_space = saved.observation_space, saved.action_space
        with machine.accelerators_hidden(), x64.mode(saved.has_64_bits):
            self._built = built = from_code.rebuild(saved, agent, "Looking inside an agent needs its code")
            shapes = jax.eval_shape(
                lambda key: trees.without_weak_types(built.init(key)), seeds.random_key(0)
            )
            folder = checkpoint_beside(saved.folder)
            state = folder and checkpoint.read_state(folder, shapes, ignored=(trees.TRUST_REGION,))
            self._state = folder and built.own_part(state)
            if agent is not None:
                deployed_policy.from_agent(saved, built).check_itself("This is not the agent that was saved")
        self._scales_rewards = not all(map(normalise.is_for_observations, normalise.normalisers(shapes)))
        self._compiled = functools.cache(
            lambda read, episode, given: jax.jit(functools.partial(self._read, read, episode, given))
        )

    def q_values(
        self, observation: Any, action: Any = None, *, mask: Any = None, episode: bool = False
    ) -> Any:
        """The value of each Discrete action, or else of `action`, which by default is the greedy one.

        Actions count from 0 in the result, and a forbidden one has the value minus infinity. Several critics
        are averaged. `action` is of the environment's own space, and is stacked if the observations are.
        """
        return self._call(self._q_values, observation, action, mask, episode)

    def values(self, observation: Any, *, mask: Any = None, episode: bool = False) -> Any:
        """The state's value. For an agent with no network for that, it is the greedy action's Q-value."""
        return self._call(self._values, observation, None, mask, episode)

    def action_probabilities(self, observation: Any, *, mask: Any = None, episode: bool = False) -> Any:
        """The probability of each Discrete action, or for several choices, a row for each choice."""
        return self._call(self._probabilities, observation, None, mask, episode)

    def _call(
        self, read: Callable[..., Array], observation: Any, action: Any, mask: Any, episode: bool
    ) -> Any:
        lacks_critic_keys = isinstance(observation, Mapping) and not observation.keys() & self._critic_keys
        saved = self._deployed if lacks_critic_keys else self._saved
        fields, is_stack = saved.as_seen(observation, mask)
        actions = None if action is None else self._as_seen(action, len(fields[0]))
        with machine.accelerators_hidden(), x64.mode(saved.has_64_bits):
            inputs = self._state, self._built.params, fields, actions
            result = np.asarray(self._compiled(read, episode, saved)(*inputs))
        return result if is_stack else result[0]

    def _as_seen(self, action: Any, count: int) -> np.ndarray:
        space = self.action_space
        try:
            parts = [
                np.reshape(nested.pick(action, path), (count, *leaf.shape))
                for path, leaf in nested.leaves(space)
            ]
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"`action` should hold {count} of {nested.describe(space)}. {error}") from error
        actions = self._saved.actions.encode(nested.nest(space, parts))
        if (
            isinstance(own := self._built.task.action_space, spaces.Discrete)
            and not np.isin(actions, range(own.n)).all()
        ):
            raise UsageError(f"`action` has a value outside {nested.describe(space)}.")
        return actions

    def _read(
        self,
        read: Callable[..., Array],
        episode: bool,
        saved: SavedPolicy,
        state: Tree,
        params: Tree,
        *given: Tree,
    ) -> Array:
        """`given` has the observations' fields, in the space of `saved`, and any actions."""
        policy, key = self._built.agent.policy, jnp.zeros(2, jnp.uint32)
        rows, is_whole = (saved.completed(given[0]), given[1]), saved is self._saved

        def step(carry: Tree, inputs: Any) -> Any:
            obs, actions, first = inputs
            acted = policy_step.trained_step(policy, params, carry, obs, first, key, greedy=True)

            def estimates(action: Array) -> Estimates:
                if (found := policy_step.estimates(policy, params, acted.before, obs, state, action)) is None:
                    raise UsageError(f"This agent declares nothing to inspect. {policy_step.HOW_TO_DECLARE}.")
                return found

            return acted.carry, read(_Step(obs, acted.action, estimates, is_whole), state, actions)

        count = len(jax.tree.leaves(rows)[0])
        carry = policy_step.blank_carry(self._built.carry, 1 if episode else count)
        if not episode:
            return step(carry, (*rows, jnp.ones(count, bool)))[1]
        steps = jax.tree.map(lambda leaf: leaf[:, None], (*rows, jnp.arange(count) == 0))
        return jax.lax.scan(step, carry, steps)[1][:, 0]

    def _require_critic_keys(self, step: _Step) -> None:
        if not step.is_whole:
            raise Unavailable(
                f"This agent's critic needs the observation's {', '.join(self._critic_keys)} too."
            )

    def _in_reward_units(self, values: Array, state: Tree) -> Array:
        if state is None and self._scales_rewards:
            raise Unavailable(f"The scale of this agent's values is not known. {_NEEDS_CHECKPOINT}")
        return values * normalise.reward_divisor(state) / getattr(self._built.config, "reward_scale", 1)

    def _q_values(self, step: _Step, state: Tree, actions: Array | None) -> Array:
        task, found = self._built.task, step.estimates(step.greedy if actions is None else actions)
        q: Any = found.q_values
        if q is None and found.critic is None:
            raise Unavailable("This agent has no Q-values." + f" {_NEEDS_CHECKPOINT}" * (state is None))
        if q is None:
            self._require_critic_keys(step)
        if not isinstance(task.action_space, spaces.Discrete):
            if found.critic is None:
                raise UsageError("`q_values` are for Discrete actions. This agent should declare a `critic`.")
            return self._in_reward_units(found.critic, state)
        if q is None:
            every = np.repeat(np.arange(task.action_space.n, dtype=np.int32)[:, None], len(step.greedy), 1)
            q = jax.lax.map(lambda action: step.estimates(action).critic, every).T
        is_allowed = distributions.forbid(task, step.obs, jnp.zeros_like(q)) == 0
        q = jnp.where(is_allowed, self._in_reward_units(q, state), -jnp.inf)
        return q if actions is None else q[jnp.arange(len(q)), actions]

    def _values(self, step: _Step, state: Tree, actions: None) -> Array:
        if self._saved.env.roster and self._saved.env.roster.gives_state:
            raise Unavailable("This agent's values depend on the game's state, and not on one observation.")
        if (found := step.estimates(step.greedy)).values is not None:
            self._require_critic_keys(step)
            return self._in_reward_units(found.values, state)
        if found.q_values is None and found.critic is None:
            raise Unavailable("This agent has no values." + f" {_NEEDS_CHECKPOINT}" * (state is None))
        return self._q_values(step, state, step.greedy)

    def _probabilities(self, step: _Step, state: Tree, actions: None) -> Array:
        found = step.estimates(step.greedy)
        choices = getattr(found.distribution, "discrete", found.distribution)
        choices = choices.distribution if isinstance(choices, distrax.Independent) else choices
        if isinstance(choices, distrax.Bernoulli):
            return jnp.stack([1 - choices.probs, choices.probs], axis=-1)
        if isinstance(choices, distrax.Categorical):
            return choices.probs
        why = (
            "it acts by its Q-values"
            if found.q_values is not None
            else "its policy is no distribution over choices"
        )
        raise Unavailable(
            f"This agent has no action probabilities, since {why}. load_policy(sample=True) draws actions."
        )
