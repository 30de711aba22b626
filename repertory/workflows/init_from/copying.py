"""Copies a source run's networks and normalisers into a new learner's state, wherever they fit."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from repertory.core import normalise
from repertory.core.chunk import Tree
from repertory.core.errors import UsageError
from repertory.core.normalise import Normalised
from repertory.core.trainer import TrainerState, parts_of
from repertory.job.fine_tuning import PolicyArrays
from repertory.runtime import x64
from repertory.runtime.trees import is_key, named_leaves
from repertory.workflows.init_from.source_run import Arrays, SourceRun

OBSERVATIONS, REWARDS = "the observations' normaliser", "the rewards' normaliser"
# The optimisers, the counts of updates, and a running return for each rollout.
_STARTS_ANEW = r"\.optimisers\[|\.count$|\.statistics\[1\]$"
# SAC's usual first temperature, 1, suits a random policy. It would push a trained one back toward that.
_TEMPERATURE, _LOW_TEMPERATURE = "log_alpha", 0.01
LEAST_STD = 0.1  # A policy that was cloned from a deterministic one would otherwise not explore.


def _fits(tree: Tree, arrays: Mapping[str, Any]) -> bool:
    def shapes(leaves: Mapping[str, Any]) -> dict[str, Any]:
        return {name: (leaf.shape, x64.narrowed(leaf.dtype)) for name, leaf in leaves.items()}

    return bool(arrays) and shapes(named_leaves(tree)) == shapes(arrays)


def _filled(tree: Tree, arrays: Arrays) -> Tree:
    """Takes each array that has the name and the shape of one of the tree's."""
    leaves = [
        x64.with_width(arrays[name], leaf.dtype)
        if name in arrays and arrays[name].shape == leaf.shape
        else leaf
        for name, leaf in named_leaves(tree).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def map_networks(change: Callable[[str, Any], Any], state: Tree) -> Tree:
    """Replaces every network's Variables by `change(name, variables)`. Its target network becomes a copy."""

    def one(part: Any) -> Any:
        if not isinstance(part, TrainerState):
            return part
        nets = {name: change(name, variables) for name, variables in part.nets.items()}
        return part._replace(nets=nets, targets={name: nets[name] for name in part.targets})

    return jax.tree.map(one, state, is_leaf=lambda part: isinstance(part, TrainerState))


def trained_networks(state: Tree) -> set[str]:
    """The names of the networks that have an optimiser."""
    trainers = parts_of(state, TrainerState)
    return {name for each in trainers for by_network in each.optimisers.values() for name in by_network}


def map_statistics(change: Callable[[Normalised], Tree], state: Tree) -> Tree:
    def one(part: Any) -> Any:
        is_normaliser = isinstance(part, Normalised)
        return Normalised(map_statistics(change, part.inner), change(part)) if is_normaliser else part

    return jax.tree.map(one, state, is_leaf=lambda part: isinstance(part, Normalised))


class Copy:
    """A new state with what it could take from the source.

    Attributes:
        taken: what was copied, by names for people.
        left: for each thing of the source's that was not, why.
        new: the state's networks that have their initial weights.
    """

    def __init__(self, state: Tree, source: SourceRun, why_no_networks: str | None) -> None:
        """`why_no_networks` is a reason for which even networks of the right shapes would not serve."""
        self._source, self._networks, self._why_not = source, source.networks, why_no_networks
        self._trained = trained_networks(state)
        self.taken: list[str] = []
        self.new: list[str] = []
        self.left = dict.fromkeys(map(repr, self._networks), "this agent has no such network")
        if _fits(state, source.state) and not self._networks:  # An agent with no Trainer is copied whole.
            self.state, self.taken = _filled(state, source.state), ["the learner's whole state"]
            return
        state = map_statistics(self._observation_statistics, state)
        has_own = any(
            each.statistics for each in filter(normalise.is_for_observations, normalise.normalisers(state))
        )
        if OBSERVATIONS not in self.taken and (has_own or source.observation_statistics):
            self._why_not = self._why_not or "only one of the two agents standardises observations"
            self.left |= {OBSERVATIONS: "this agent has none"} if source.observation_statistics else {}
        self.state = map_statistics(self._reward_statistics, map_networks(self._network, state))

    def _network(self, name: str, variables: Any) -> Any:
        arrays = self._networks.get(name, {})
        if _fits(variables, arrays) and not self._why_not:
            del self.left[repr(name)]
            self.taken.append(repr(name))
            return _filled(variables, arrays)
        if arrays:
            self.left[repr(name)] = self._why_not or "its shapes differ"
        self.new.append(repr(name))
        if name == _TEMPERATURE and name in self._trained:
            return jax.tree.map(lambda log: log.clip(max=math.log(_LOW_TEMPERATURE)), variables)
        return variables

    def _observation_statistics(self, part: Normalised) -> Tree:
        arrays = self._source.observation_statistics
        if not (normalise.is_for_observations(part) and _fits(part.statistics, arrays)):
            return part.statistics
        self.taken.append(OBSERVATIONS)
        return _filled(part.statistics, arrays)

    def _reward_statistics(self, part: Normalised) -> Tree:
        """They give the unit of the values that were learned, and so go only with networks."""
        if not normalise.is_for_observations(part) and set(self.taken) - {OBSERVATIONS}:
            for arrays in self._source.all_statistics:
                if arrays.keys() == named_leaves(part.statistics).keys():
                    self.taken.append(REWARDS)
                    return _filled(part.statistics, arrays)
        return part.statistics


def layer_by_layer(state: Tree, policy: PolicyArrays, source: SourceRun) -> Tree | None:
    """The state with the source's layers in its policy's, or None unless their shapes match in order.

    Their names may differ. So `bc`'s actor goes into `ppo`'s network, which holds a value function too.
    """
    in_networks = set(map(id, jax.tree.leaves([each.nets for each in parts_of(state, TrainerState)])))
    arrays = policy.of(state)
    places = [index for index, each in enumerate(arrays) if id(each) in in_networks]
    theirs = [each for network in source.policy_networks.values() for each in network.items()]
    if not places or [arrays[index].shape for index in places] != [array.shape for _, array in theirs]:
        return None
    for index, (name, array) in zip(places, theirs, strict=True):
        floored = np.maximum(array, math.log(LEAST_STD)) if name.endswith("['log_std']") else array
        arrays[index] = floored.astype(arrays[index].dtype)
    return map_networks(lambda name, variables: variables, policy.replace(state, arrays))


def of_game(state: Tree, source: SourceRun, why_not: str | None) -> Tree:
    """For a game, the agent must be of the source's own form. Its arrays are then copied by their paths."""
    wanted = {name: leaf for name, leaf in named_leaves(state).items() if not re.search(_STARTS_ANEW, name)}
    if why_not or not _fits_by_name(wanted, source.state):
        why = why_not or ("its networks differ" if source.state else "it has no checkpoint beside it")
        raise UsageError(
            f"Nothing in {source.path} fits this run, since {why}. In a game, weights can only be copied."
        )
    return _filled(state, {name: source.state[name] for name in wanted})


def as_saved_policy(state: Tree, publish: Callable[[Tree], Tree], source: SourceRun) -> Tree:
    """Gives a game's state the source's saved policy, which may be older than the checkpoint it came from."""
    state = jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.array(leaf), state)
    names = {id(leaf): name for name, leaf in named_leaves(state).items()}
    saved = {}
    for published, leaf in named_leaves(publish(state)).items():
        if id(leaf) in names:
            saved[names[id(leaf)]] = source.published[published]
        elif not np.allclose(leaf, source.published[published]):
            raise UsageError(f"The policy's {published} is not the checkpoint's, and cannot be put back.")
    return _filled(state, {name: each for name, each in saved.items() if not re.search(_STARTS_ANEW, name)})


def _fits_by_name(wanted: Mapping[str, Any], arrays: Arrays) -> bool:
    return all(name in arrays and arrays[name].shape == leaf.shape for name, leaf in wanted.items())
