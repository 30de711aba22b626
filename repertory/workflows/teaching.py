"""`--teacher`: opens another run's policy, and checks that it can label this run's steps."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box
from jax import export

from repertory.acting import exported_program
from repertory.acting.teacher import Teacher
from repertory.core import spaces
from repertory.core.chunk import Array
from repertory.core.errors import UsageError
from repertory.envs.spec import EnvSpec
from repertory.runtime import x64
from repertory.settings.fields import spell
from repertory.store import policy_files
from repertory.store.saved_policy import SavedPolicy


def _check(teacher: SavedPolicy, student: EnvSpec) -> None:
    if student.roster or teacher.env.roster:
        raise UsageError("It serves only an environment of one agent, and not a game.")
    if teacher.remembers:
        raise UsageError("It has a memory. Train a teacher that sees the hidden state, and so needs none.")
    own = dict(spaces.leaves(student.observations.seen))
    for path, leaf in spaces.leaves(teacher.observations.seen):
        if path not in own or (own[path].shape, type(own[path])) != (leaf.shape, type(leaf)):
            has = spaces.describe(own[path]) if path in own else "no such part"
            raise UsageError(
                f"It takes {spaces.field_name(path)} as {spaces.describe(leaf)}, and this run has {has}."
            )
    if teacher.action_space != student.action_space:
        both = map(spaces.describe, (teacher.action_space, student.action_space))
        raise UsageError("Its actions are {}, and this run's are {}.".format(*both))
    for name in ("raw_observations", "action_unit"):
        if (theirs := getattr(teacher.env.rules_in_effect, name)) != getattr(student.rules_in_effect, name):
            is_off = name == "action_unit" and theirs is None
            flag = "--explore-near-zero false" if is_off else f"--{name.replace('_', '-')} {spell(theirs)}"
            raise UsageError(f"Its {name} is {spell(theirs)}, and this run's is not. Add {flag}.")
    if teacher.env.joint_actions != student.joint_actions:
        raise UsageError("Only one of the two agents takes its discrete choices as one combination.")


def load(folder: str, student: EnvSpec) -> Teacher:
    try:
        if error := policy_files.read_description(policy_files.find_folder(Path(folder))).why_not_exported:
            raise UsageError(f"JAX could not export its policy ({error}).")
        policy = SavedPolicy(Path(folder), False, 0, None).without_critic_keys()
        _check(policy, student)
    except UsageError as error:
        raise UsageError(f"{folder} cannot be this run's teacher. {error}") from error
    (count,), leaves = export.symbolic_shape("n"), dict(spaces.leaves(policy.observations.seen))

    def act(fields: list[Array]) -> Any:
        """A Gaussian's mean may lie beyond the bounds, at which the environment's action stopped."""
        action, space = policy.traced_act(fields), policy.actions.seen
        is_clipped = isinstance(space, Box) and not policy.actions.unit
        return jnp.minimum(jnp.maximum(action, space.low), space.high) if is_clipped else action

    shapes = [jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype) for leaf in leaves.values()]
    with x64.mode(policy.has_64_bits):
        return Teacher(bytes(exported_program.make(act, shapes).serialize()), tuple(leaves))
