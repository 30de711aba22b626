"""The params that curricula have set in the environments of a compiled program."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from repertory.core.errors import UsageError
from repertory.envs import curriculum
from repertory.envs.jax_env import JaxEnv


class EnvParams:
    """Follows each seed's changes. A seed that has not set a param keeps the environment's own value."""

    def __init__(self, env: JaxEnv, env_changes: Sequence[Callable[[], str]]) -> None:
        self._env, self._env_changes = env, env_changes
        self._texts: list[str] | None = None

    def now(self) -> dict[str, np.ndarray]:
        """Every param that any seed has set, with a leading dimension of seeds."""
        if (texts := [read() for read in self._env_changes]) != self._texts:
            self._arrays, self._texts = self._stacked(texts), texts
        return self._arrays

    def _stacked(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        known = self._env.params
        for change in (each for text in texts for each in curriculum.decode(text)):
            if change.args is not None or change.name not in known:
                raise UsageError(
                    f"The run's env-changes.json has a change to {change.name!r}, and the compiled "
                    "launcher can only set params. Use another --launcher."
                )
        by_seed = [curriculum.latest_values(text) for text in texts]
        stacks = {
            name: np.stack([self._env.as_param(name, own.get(name, known[name])) for own in by_seed])
            for name in set().union(*by_seed)
        }
        return {name: each.astype(jax.dtypes.canonicalize_dtype(each.dtype)) for name, each in stacks.items()}
