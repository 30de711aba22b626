"""Acts with a stored policy, for `load_policy` too. That needs none of the training libraries."""

import copy
import functools
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from repertory.acting import exported_program, policy_step
from repertory.core import critic_keys, spaces
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError, one_line, suggest
from repertory.envs import masks, space_json
from repertory.envs.actions import Actions
from repertory.envs.goals import Goals
from repertory.envs.observations import Observations
from repertory.envs.roster import Roster
from repertory.envs.spec import EnvRules, EnvSpec
from repertory.runtime import devices, file_io, machine, seeds, x64
from repertory.store import policy_files
from repertory.store.policy_files import PolicyDescription, find_folder

_BATCH_SIZES_KEPT = 64


def choose(out: Path, best: bool) -> Path:
    """The path from which to read a run's best policy, or its last."""
    if best and out.is_dir() and not (out / "best").exists():
        raise UsageError(f"{out} has no best policy, since nothing was evaluated.")
    return out / "best" if best else out


class SavedPolicy:
    """A stored policy, which acts on the CPU, on batches of observations in the form that agents see.

    Attributes:
        observations: converts the environment's observations to that form.
        actions: converts the policy's actions to the environment's own.
        takes_mask: whether an action mask is part of each observation.
        memory: the shape and the dtype of each array of the policy's carry.
        remembers: whether its actions depend on that carry.
        program: its `call` is the acting function, which takes `params` first.
        folder: where it is stored.
        description: its `policy.json`.
        env: the spaces and the rules that it was trained with.
        player: the one agent of a game that it acts for, if it comes from `for_player`.
        samples: whether it explores.
        has_64_bits: whether its functions need JAX's 64-bit mode, whichever mode the process is in.
        batch_size: how many episodes the carry now holds, or None if they have yet to start.
    """

    def __init__(self, path: Path, sample: bool, seed: int, agent: Any) -> None:
        self.folder = folder = find_folder(path)
        self.description = description = policy_files.read_description(folder)
        with policy_files.suggesting_cure(folder):
            try:
                self._read_spaces(description)
            except (LookupError, TypeError, ValueError, AssertionError) as error:
                raise file_io.Damaged(folder / description.FILE, one_line(error)) from error
        self.params = policy_files.read_params(folder, description)
        self.remembers = bool(self.memory) and (sample or not description.carry_is_noise)
        self.batch_size: int | None = None
        self.player: str | None = None
        self.samples = sample
        self._key, self._carry = seeds.random_key(seed, "policy"), self._blank_carry(0)
        self.has_64_bits = x64.is_needed_for([*self.params, *self._carry])
        with machine.accelerators_hidden():
            self._load_program(agent)

    def act(self, obs: Tree, first: np.ndarray, paused: np.ndarray | None = None) -> np.ndarray:
        """An action for each observation. The memory is reset where `first`, and unchanged where `paused`."""
        if self.batch_size != len(first):
            self.batch_size, self._carry = len(first), self._blank_carry(len(first))
        before = self._carry
        action, self._carry, key = self._step_for(len(first))(before, jax.tree.leaves(obs), first, self._key)
        if paused is not None:
            self._carry = [
                np.where(paused, np.transpose(old), np.transpose(new)).T
                for old, new in zip(before, self._carry, strict=True)
            ]
        self._key = np.asarray(key)
        return np.asarray(action)

    def for_player(self, player: Any) -> "SavedPolicy":
        """A game's policy as that of one of its agents, with that agent's own spaces and its own memory.

        For a policy that has only one agent, `player` must be None, and the result is the policy itself.
        """
        if (roster := self.env.roster) is None:
            if player is not None:
                raise UsageError(f"The policy is for an environment of one agent, so it has no {player!r}.")
            return self
        if (name := str(player)) not in roster.agents:
            problem = (
                "Name one of the game's agents." if player is None else f"The game has no agent {name!r}."
            )
            raise UsageError(f"{problem} {suggest('' if player is None else name, roster.agents)}")
        own, whole = copy.copy(self), self.program
        own.player, own._key = name, seeds.random_key(int(self._key[0]), name)
        own._set_spaces(roster.observation_spaces[name], roster.actions[name], name in roster.masked)

        def call(params: Any, carry: Any, fields: Any, first: Any, key: Any) -> Any:
            rows = roster.as_rows(name, own.observations.nest(fields), first.shape[0])
            action, carry = whole.call(params, carry, jax.tree.leaves(rows), first, key)
            return roster.own_actions(name, action), carry

        own._use(types.SimpleNamespace(call=call))
        return own

    def without_critic_keys(self) -> "SavedPolicy":
        """The policy of one agent as it is deployed, with an observation space that has no critic keys."""
        space = critic_keys.policy_space(self.observation_space, self.env.critic_keys)
        if space is self.observation_space or (self.env.roster and not self.player):
            return self
        own, whole = copy.copy(self), self.program
        own._set_spaces(space, self.actions, self.takes_mask)

        def call(params: Any, carry: Any, fields: Any, first: Any, key: Any) -> Any:
            return whole.call(params, carry, jax.tree.leaves(own.completed(fields)), first, key)

        own._trained_on = self.observations.seen
        own._use(types.SimpleNamespace(call=call))
        return own

    def part_of(self, space: Any) -> Any:
        """An environment's observation space, less any keys for critics that this policy does not take."""
        own: Any = self.observation_space["observation"] if self.takes_mask else self.observation_space
        ignored = {*self.env.critic_keys, *critic_keys.USUAL_KEYS} - set(getattr(own, "spaces", ()))
        return critic_keys.policy_space(space, ignored)

    def completed(self, fields: Sequence[Array]) -> Tree:
        """Under jit, the observations that the agent takes. Critic keys that it is not given are zeros."""
        given = dict(zip((path for path, _ in spaces.leaves(self.observation_space)), fields, strict=True))
        whole = (
            given[path] if path in given else jnp.zeros((fields[0].shape[0], *leaf.shape), leaf.dtype)
            for path, leaf in spaces.leaves(self._trained_on)
        )
        return spaces.nest(self._trained_on, whole)

    def traced_act(self, fields: Sequence[Array]) -> Array:
        """Does what `act` does under jit, for a greedy policy with no memory. No gradient passes through."""
        if self.samples or self.remembers:
            why = "has a memory" if self.remembers and not self.samples else "samples its actions"
            raise UsageError(
                f"The policy in {self.folder} {why}, so it cannot be called under jit. "
                "A file from `repertory export` can, and takes its memory as an argument."
            )

        def act(fields: Sequence[Array]) -> Array:
            count = fields[0].shape[0]
            carry = [jnp.zeros((count, *leaf["shape"]), leaf["dtype"]) for leaf in self.memory]
            return self.program.call(self.params, carry, list(fields), jnp.ones(count, bool), self._key)[0]

        return exported_program.over_rows(act)(fields)

    def as_seen(self, observation: Any, mask: Any) -> tuple[list[np.ndarray], bool]:
        """The fields of one observation or of several stacked, as a batch, and whether they were stacked."""
        self.check_mask(mask)
        if self.takes_mask:
            is_stack = self._without_mask.batch_shape(observation)
            flat = np.asarray(mask) != 0 if is_stack else masks.flatten(self.action_space, mask)
            observation = masks.fold(observation, flat)
        batch = self.observations.batch_shape(observation)
        return self.observations.convert(observation, batch), bool(batch)

    def check_mask(self, mask: Any) -> None:
        if self.takes_mask != (mask is not None):
            needed = 'needs mask=info["action_mask"], or mask=env.action_masks()'
            raise ValueError(f"This policy {needed if self.takes_mask else 'was trained with no mask'}.")

    def _read_spaces(self, description: PolicyDescription) -> None:
        self.env = EnvSpec(
            None,
            space_json.from_json(description.observation_space),
            space_json.from_json(description.action_space),
            masked=description.takes_mask,
            rules=EnvRules(**description.rules),
            joint_actions=description.joint_actions,
            goals=Goals(description.goal_functions),
            roster=Roster.from_json(description.roster) if description.roster else None,
        )
        self._set_spaces(self.env.observation_space, self.env.actions, description.takes_mask)
        self.memory: list[dict[str, Any]] = [
            {"shape": leaf.shape, "dtype": file_io.as_dtype(leaf.dtype)} for leaf in description.carry
        ]

    def _set_spaces(self, observation_space: Any, actions: Actions, takes_mask: bool) -> None:
        self.observation_space, self.action_space = observation_space, actions.own
        self.actions, self.takes_mask = actions, takes_mask
        # A space that was inferred from a dataset holds only what the data showed.
        self.observations = Observations(observation_space, checks_range=bool(self.description.has_env))
        self._trained_on = self.observations.seen
        if takes_mask:
            self._without_mask = Observations(observation_space["observation"])

    def _blank_carry(self, count: int) -> list[Any]:
        return [np.zeros((count, *leaf["shape"]), leaf["dtype"]) for leaf in self.memory]

    def _use(self, program: Any) -> None:
        self.program, self._step_for = program, functools.lru_cache(_BATCH_SIZES_KEPT)(self._compile)
        # An export can load and still fail when it is run, so it is tried once.
        key = self._key
        self.act(self.observations.empty(1), np.ones(1, bool))
        self._key, self.batch_size = key, None

    def _compile(self, count: int) -> Any:
        """Compiles ahead of the calls, since calling a jitted function would open any accelerator."""

        def step(params: Any, carry: Any, obs: Any, first: Any, key: Any) -> Any:
            key, step_key = jax.random.split(key)
            return *self.program.call(params, carry, obs, first, step_key), key

        inputs = self._blank_carry(count), self.observations.empty(count), np.ones(count, bool), self._key
        with machine.accelerators_hidden(), jax.disable_jit(False), x64.mode(self.has_64_bits):
            params, *examples = devices.on_host((self.params, *inputs))
            compiled = functools.partial(jax.jit(step).lower(params, *examples).compile(), params)
        return x64.mode(True)(compiled) if self.has_64_bits else compiled  # A call would narrow the carry.

    def _load_program(self, agent: Any) -> None:
        if error := self.description.why_not_exported:
            why = f"{self.folder} has only parameters, since JAX could not export the policy ({error})"
            call = policy_step.acting_function(*self._from_code(agent, why), vectorised=False)
            self._use(types.SimpleNamespace(call=call))
            return
        name = policy_files.EXPORTS["sample" if self.samples else "greedy"]
        try:
            program = exported_program.deserialize(
                policy_files.read_export(self.folder, self.description, name)
            )
            self.has_64_bits |= x64.is_needed_for(program.out_avals)
            self._use(program)
        except Exception as unreadable:
            why = f"JAX cannot read {self.folder / name} ({one_line(unreadable)})"
            with x64.mode(self.has_64_bits):
                self._use(policy_step.export_policy(*self._from_code(agent, why)))

    def _from_code(self, agent: Any, why: str) -> tuple[Any, Tree, Tree, Tree, bool]:
        """The arguments from which `export` makes the acting function again."""
        from repertory.store import from_code  # It imports the training libraries.

        built, _, task, params, carry, *_ = from_code.rebuild(self, agent, why)
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)
        return built.policy, shapes, carry, task.observation, not self.samples


def _act_under_jit(saved: SavedPolicy, observation: Any, mask: Any) -> Any:
    saved.check_mask(mask)
    observation = masks.fold(observation, mask != 0) if saved.takes_mask else observation
    batch = saved.observations.batch_shape(observation)
    stacked = (
        jnp.reshape(spaces.pick(observation, path), (*(batch or [1]), *leaf.shape))
        for path, leaf in spaces.leaves(saved.observation_space)
    )
    seen, _ = saved.observations.convert_traced(spaces.nest(saved.observation_space, stacked), True)
    actions = saved.actions.decode(saved.traced_act(jax.tree.leaves(seen)))
    return actions if batch else jax.tree.map(lambda leaf: leaf[0], actions)


def _act(saved: SavedPolicy, observation: Any, mask: Any) -> Any:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((observation, mask))):
        return _act_under_jit(saved, observation, mask)
    fields, is_stack = saved.as_seen(observation, mask)
    count = len(fields[0])
    if saved.remembers and saved.batch_size not in (None, count):
        raise ValueError(
            f"The policy remembers {saved.batch_size} episodes, not {count}. Call reset() first."
        )
    actions = saved.act(fields, np.full(count, saved.batch_size is None))
    return saved.actions.decode(actions) if is_stack else saved.actions.for_each_env(actions)[0]


class LoadedPolicy:
    """A trained policy. Call it with one observation as the environment gives it, or with several stacked.

    A greedy policy with no memory can also be called under `jax.jit` and `jax.vmap`, as in a loss.

    Attributes:
        observation_space: the observation space of the environment that it was trained on, without any critic
            keys, which it ignores. For a game of several agents, it is a dict of their spaces by name.
        action_space: likewise, that environment's action space.
    """

    def __init__(self, path: Path, sample: bool, seed: int, agent: Any) -> None:
        self._saved = saved = SavedPolicy(path, sample, seed, agent)
        self.observation_space: Any
        self.action_space: Any
        if roster := saved.env.roster:
            self._players: dict[str, SavedPolicy] = {}
            self.observation_space = {
                name: critic_keys.policy_space(space, saved.env.critic_keys)
                for name, space in roster.observation_spaces.items()
            }
            self.action_space = dict(roster.action_spaces)
        else:
            self._players = {str(None): (own := saved.without_critic_keys())}
            self.observation_space, self.action_space = own.observation_space, own.action_space

    def __call__(self, observation: Any, mask: Any = None, *, agent: Any = None) -> Any:
        """An action of the environment's own space, or a stack of them.

        `mask` is `info["action_mask"]` or `env.action_masks()`. For stacked observations, stack flat masks.

        In a game of several agents, name the `agent` whose observation it is. Or give a dict of observations
        by agent, and of any masks, for a dict of actions. Each agent has its own memory.
        """
        roster = self._saved.env.roster
        if (
            roster
            and agent is None
            and isinstance(observation, Mapping)
            and set(map(str, observation)) <= set(roster.agents)
        ):
            return {
                name: self(each, (mask or {}).get(name), agent=name) for name, each in observation.items()
            }
        if str(agent) not in self._players:
            self._players[str(agent)] = self._saved.for_player(agent).without_critic_keys()
        return _act(self._players[str(agent)], observation, mask)

    def reset(self) -> None:
        """Starts a new episode. A policy with memory needs this; for any other it does no harm."""
        for each in self._players.values():
            each.batch_size = None
