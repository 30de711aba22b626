"""All that a run needs to know about its environment, as one value."""

import dataclasses
from typing import Any, NamedTuple

from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.spaces import choice_sizes, is_float_image, is_masked
from repertory.core.task import Task
from repertory.envs import space_json
from repertory.envs.actions import Actions
from repertory.envs.maker import EnvMaker
from repertory.envs.observations import Observations
from repertory.envs.roster import Roster


class EnvRules(NamedTuple):
    """The run settings that decide what a network's weights mean. A run keeps those that it began with.

    None leaves a rule to be worked out from the environment.
    """

    scale_images: bool | None = None
    action_masks: bool | None = None
    explore_near_zero: bool | None = None

    @staticmethod
    def of_format_1(described: Any) -> "EnvRules":
        """The rules of a policy or a checkpoint that records none, from its description of the spaces."""
        observations, actions = (
            space_json.from_json(described[name]) for name in ("observation_space", "action_space")
        )
        has_mask = isinstance(actions, spaces.Discrete) and is_masked(observations, choice_sizes(actions))
        return EnvRules(scale_images=False, action_masks=has_mask, explore_near_zero=False)


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """An environment's spaces and how to make it, with the rules by which agents see it.

    Attributes:
        make_env: makes a copy in any process. It is None for a run that has only a dataset.
        observation_space: the environment's own, with its action mask added if it has one.
        action_space: the environment's own.
        time_limit: the most steps in an episode, if the environment says.
        stacked: whether observations are stacked frames, which replay then stores once each.
        masked: whether the environment gives action masks beside its observations.
        rules: how images are scaled, whether masks are honoured, and how wide bounds are explored.
        joint_actions: whether the agent picks among all combinations of a Dict's or a Tuple's choices.
        why_only_one: why a process can hold only one copy of the environment, if that is so.
        can_compile: whether the compiled launcher can run it.
        goal_functions: which of `compute_reward` and `compute_terminated` it has.
        has_params: whether it is a JAX environment, which a curriculum changes through its params.
        attributes: the names that a curriculum can set or call, or None if they are not known.
        roster: the agents of a game. The spaces are then those of the rows that it makes of their own.
        offers_state: whether this is one group of a game, whose observations could have the state too.
    """

    make_env: EnvMaker | None
    observation_space: spaces.Space
    action_space: spaces.Space
    time_limit: int | None = None
    stacked: bool = False
    masked: bool = False
    rules: EnvRules = EnvRules()  # noqa: RUF009 (it is immutable)
    joint_actions: bool = False
    why_only_one: str | None = None
    can_compile: bool = False
    goal_functions: tuple[str, ...] = ()
    has_params: bool = False
    attributes: frozenset[str] | None = None
    roster: Roster | None = None
    offers_state: bool = False

    def with_roster(self, roster: Roster) -> "EnvSpec":
        return dataclasses.replace(
            self, roster=roster, observation_space=roster.row_space, action_space=roster.row_action_space
        )

    def of_group(self, group: str) -> "EnvSpec":
        """The environment as one group of a game's agents sees it."""
        assert self.roster is not None
        own = self.roster.group_space(group), self.roster.action_spaces[self.roster.groups[group][0]]
        return EnvSpec(None, *own, rules=self.rules, offers_state=not self.roster.gives_state)

    @property
    def actions(self) -> Actions:
        return Actions(self.action_space, self.joint_actions)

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
        if self.roster:
            by_group = (self.of_group(group).rules_in_effect for group in self.roster.groups)
            return EnvRules(*map(any, zip(*by_group, strict=True)))
        has_mask = is_masked(self.observation_space, self.actions.choices)
        uses = bool(self.float_images), has_mask, bool(self.actions.unit_scale)
        return EnvRules(*(use and asked is not False for use, asked in zip(uses, self.rules, strict=True)))

    def task(self, has_dataset: bool = False) -> Task:
        """The environment as an agent's factory sees it."""
        actions, rules = self.actions, self.rules_in_effect
        return Task(
            observation_space=Observations(self.observation_space, bool(rules.scale_images)).seen,
            action_space=actions.seen,
            time_limit=self.time_limit,
            has_dataset=has_dataset,
            action_scale=actions.unit_scale if rules.explore_near_zero else (),
            action_masks=self.rules.action_masks is not False,
            combined_choices=actions.choices if self.joint_actions else (),
            goal_functions=self.goal_functions,
            offers_state=self.offers_state,
        )

    def describe_spaces(self) -> dict[str, Any]:
        """The spaces as plain data, as policies and checkpoints record them."""
        described = space_json.describe_spaces(self.observation_space, self.action_space, self.masked)
        return {**described, "roster": self.roster.to_json()} if self.roster else described
