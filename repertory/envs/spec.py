"""All that a run needs to know about its environment, as one value. `inspect_env.py` makes it."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gymnasium import spaces

from repertory.core import critic_keys
from repertory.core import spaces as nested
from repertory.core.errors import UsageError, suggest
from repertory.core.sources import Queue, Source
from repertory.core.spaces import MASK_KEY, choice_sizes, is_float_image, is_masked
from repertory.core.task import Task
from repertory.envs import space_json
from repertory.envs.actions import Actions
from repertory.envs.episodes import ALONE
from repertory.envs.goals import Goals
from repertory.envs.maker import EnvMaker
from repertory.envs.masks import MaskInObservation
from repertory.envs.observations import Observations
from repertory.envs.roster import Roster


class EnvRules(NamedTuple):
    """The run settings that decide what a network's weights mean. A run keeps those that it began with.

    None leaves a rule to be worked out from the environment.
    """

    scale_images: bool | None = None
    action_masks: bool | None = None
    explore_near_zero: bool | None = None
    raw_observations: bool | None = None
    action_unit: float | None = None
    critic_keys: tuple[str, ...] | None = None

    @staticmethod
    def of_format_1(described: Any) -> "EnvRules":
        """The rules of a policy or a checkpoint that records none, from its description of the spaces."""
        observations, actions = (
            space_json.from_json(described[name]) for name in ("observation_space", "action_space")
        )
        has_mask = isinstance(actions, spaces.Discrete) and is_masked(observations, choice_sizes(actions))
        off = dict.fromkeys(["scale_images", "explore_near_zero", "raw_observations"], False)
        return EnvRules(**off, action_masks=has_mask, critic_keys=())  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """An environment's spaces, how to make it, and what its trial has found.

    Attributes:
        make_env: makes a copy in any process. It is None for a run that has only a dataset.
        observation_space: the environment's own, with its action mask added if it is `masked`.
        action_space: the environment's own.
        time_limit: the most steps in an episode, if the environment says.
        masked: whether the environment gives action masks beside its observations.
        unmasked_agents: those with discrete choices, if the trial saw no mask. A later one fails the run.
        info_shapes: the shape of each number or array that the trial has seen in an `info`, by its key.
        kept_info: the keys of each step's `info` that are stored with it.
        goals: its functions of achieved and desired goals, for hindsight.
        roster: the agents of a game. The spaces are then its `row_space` and `row_action_space`.
        has_raw_returns: whether its returns are reported from before `NormalizeReward` or `ClipReward`.
        stacked: whether observations are stacked frames, which replay then stores once each.
        rules: how images are scaled, whether masks are honoured, which keys only critics see, and so on.
        joint_actions: whether the agent picks among all combinations of a Dict's or a Tuple's choices.
        why_only_one: why a process can hold only one copy of the environment, if that is so.
        is_jax: whether it is a JAX environment, whose batches are jitted calls.
        can_compile: whether the compiled launcher can run it.
        has_params: whether there is a JAX environment in it, which a curriculum changes through its params.
        shares_state: whether the copies of a JAX environment share arrays, as MuJoCo Warp's do its contacts.
        attributes: the names that a curriculum can set or call, or None if they are not known.
    """

    make_env: EnvMaker | None
    observation_space: spaces.Space
    action_space: spaces.Space
    time_limit: int | None = None
    masked: bool = False
    unmasked_agents: tuple[str, ...] = ()
    info_shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    kept_info: tuple[str, ...] = ()
    goals: Goals = Goals()  # noqa: RUF009 (it is immutable)
    roster: Roster | None = None
    has_raw_returns: bool = False
    stacked: bool = False
    rules: EnvRules = EnvRules()  # noqa: RUF009
    joint_actions: bool = False
    why_only_one: str | None = None
    is_jax: bool = False
    can_compile: bool = False
    has_params: bool = False
    shares_state: bool = False
    attributes: frozenset[str] | None = None

    def __post_init__(self) -> None:
        if self.roster and self.roster.action_unit != (unit := self.rules.action_unit):
            object.__setattr__(self, "roster", dataclasses.replace(self.roster, action_unit=unit))

    @staticmethod
    def of_game(make_env: EnvMaker | None, roster: Roster, **others: Any) -> "EnvSpec":
        return EnvSpec(make_env, roster.row_space, roster.row_action_space, roster=roster, **others)

    @property
    def maker(self) -> EnvMaker:
        """`make_env`, in a run that has an environment."""
        assert self.make_env is not None
        return self.make_env

    def make(self, seed: int) -> Any:
        """One copy, whose observations are those of `observation_space`, or one Game."""
        return self.with_mask(self.maker(seed))

    def with_mask(self, env: Any) -> Any:
        """A copy as the maker gives it, with its mask in its observations if the spec is `masked`."""
        return MaskInObservation(env) if self.masked else env

    def steps_batches(self, source: Source) -> bool:
        """Whether actors step the environment's own batches. Whole episodes suit single copies best."""
        if self.make_env and isinstance(source, Queue) and source.episodes:
            return self.make_env.may_mix_tasks
        return bool(self.make_env and self.make_env.batched)

    @property
    def agents(self) -> list[str]:
        """The agents' names. Each has a stream in every copy, and an env that is not a game has one."""
        return self.roster.agents if self.roster else [ALONE]

    @property
    def kept_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one step's value, for each of `kept_info`."""
        return {key: self.info_shapes[key] for key in self.kept_info}

    @functools.cached_property
    def observations(self) -> Observations:
        return Observations(self.observation_space)

    @functools.cached_property
    def actions(self) -> Actions:
        return Actions(self.action_space, self.joint_actions, self.rules.action_unit)

    @property
    def wide_bounds(self) -> list[float]:
        """The sizes of the action bounds that may be placeholders, in order, over all of a game's agents."""
        each = self.roster.actions.values() if self.roster else [self.actions]
        return sorted({bound for actions in each for bound in actions.wide_bounds.tolist() if bound})

    @property
    def lacks_action_unit(self) -> bool:
        """Whether the bounds may be placeholders, and the rules do not yet say how to take them."""
        rules = self.rules
        return rules.explore_near_zero is None and rules.action_unit is None and bool(self.wide_bounds)

    def with_action_unit(self, unit: float | None) -> "EnvSpec":
        return dataclasses.replace(self, rules=self.rules._replace(action_unit=unit))

    def of_group(self, group: str) -> "EnvSpec":
        """The environment as one group of a game's agents sees it."""
        roster = self.roster
        assert roster is not None
        own = roster.group_space(group), roster.action_spaces[roster.groups[group][0]]
        return EnvSpec(None, *own, rules=self.rules._replace(critic_keys=self.critic_keys))

    @property
    def unmasked_spaces(self) -> list[Any]:
        """Each agent's observation space as the environment has it, without any mask from `info`."""
        space: Any = self.observation_space
        own = space["observation"] if self.masked else space
        return list(self.roster.unmasked_spaces.values()) if self.roster else [own]

    @property
    def critic_keys(self) -> tuple[str, ...]:
        """The keys of a Dict observation that only critics see, beside any state of a game."""
        if self.rules.critic_keys is not None:
            return self.rules.critic_keys
        return tuple(sorted(set().union(*map(critic_keys.usual, self.unmasked_spaces))))

    def check_critic_keys(self) -> None:
        """Refuses keys that the observations lack, or that would leave a policy with nothing to see."""
        dicts = [
            set(each.keys()) - {MASK_KEY} for each in self.unmasked_spaces if isinstance(each, spaces.Dict)
        ]
        for key in set(self.critic_keys).difference(*dicts):
            hint = suggest(key, set().union(*dicts)) if dicts else "They are not a Dict."
            raise UsageError(f"critic_keys names {key!r}, which is no key of the observations. {hint}")
        if self.critic_keys and any(keys <= set(self.critic_keys) for keys in dicts):
            raise UsageError("critic_keys names every key of the observations, and the policy needs one.")

    def without_keys(self, keys: Collection[str]) -> "EnvSpec":
        """The spec of a run that ignores these keys of the environment's observations."""
        left = self.rules.critic_keys and tuple(key for key in self.rules.critic_keys if key not in keys)
        space = critic_keys.policy_space(self.observation_space, keys)
        return dataclasses.replace(self, observation_space=space, rules=self.rules._replace(critic_keys=left))

    @property
    def float_images(self) -> list[nested.Path]:
        """The fields of the observation that are declared as images of floats from 0 to 255."""
        return [path for path, leaf in nested.leaves(self.observation_space) if is_float_image(leaf)]

    @property
    def has_images(self) -> bool:
        leaves = [leaf for _, leaf in nested.leaves(self.observation_space) if isinstance(leaf, spaces.Box)]
        return bool(self.float_images) or any(
            len(leaf.shape) + (leaf.dtype == "uint8") > 2 for leaf in leaves
        )

    @property
    def rules_in_effect(self) -> EnvRules:
        """Each rule is on if the environment has a use for it, unless it was turned off."""
        parts = [self.of_group(group) for group in self.roster.groups] if self.roster else [self]
        uses = {
            "scale_images": any(each.float_images for each in parts),
            "action_masks": any(is_masked(each.observation_space, each.actions.choices) for each in parts),
            "explore_near_zero": any(each.actions.unit_scale for each in parts),
            "raw_observations": bool(self.rules.raw_observations),
        }
        on = {name: use and getattr(self.rules, name) is not False for name, use in uses.items()}
        unit = self.rules.action_unit if on["explore_near_zero"] else None
        return EnvRules(**on, action_unit=unit, critic_keys=self.critic_keys)

    def task(self, has_dataset: bool = False, group: str | None = None) -> Task:
        """The environment as an agent's factory sees it, or as the factory for one group of a game does."""
        own = self if group is None else self.of_group(group)
        actions, rules = own.actions, own.rules_in_effect
        has_only_choices = actions.is_nested and isinstance(actions.seen, spaces.MultiDiscrete)

        def with_state() -> spaces.Space:
            return self.granting({"state"}).task(has_dataset, group).observation_space

        seen = Observations(own.observation_space, bool(rules.scale_images)).seen
        has_no_state = group is not None and self.roster is not None and not self.roster.gives_state
        return Task(
            observation_space=critic_keys.mark(seen, own.critic_keys),
            action_space=actions.seen,
            time_limit=own.time_limit,
            has_dataset=has_dataset,
            action_scale=actions.unit_scale if rules.explore_near_zero else (),
            action_masks=own.rules.action_masks is not False,
            combined_choices=actions.choices if own.joint_actions else (),
            goal_functions=own.goals.functions,
            with_state=with_state if has_no_state else None,
            can_combine=has_only_choices and not self.roster,
        )

    def granting(self, requests: set[str]) -> "EnvSpec":
        """The spec after a factory's `Task.requests`: with a game's state, or with joint discrete actions."""
        if "state" in requests and self.roster:
            roster = dataclasses.replace(self.roster, gives_state=True)
            return dataclasses.replace(self, roster=roster, observation_space=roster.row_space)
        return dataclasses.replace(self, joint_actions=True) if "combinations" in requests else self

    def describe_spaces(self) -> dict[str, Any]:
        """The spaces as plain data, as policies and checkpoints record them."""
        described = space_json.describe_spaces(self.observation_space, self.action_space, self.masked)
        return {**described, "roster": self.roster.to_json()} if self.roster else described
