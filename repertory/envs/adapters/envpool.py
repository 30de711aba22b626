"""EnvPool's batches, as a factory of vector environments."""

import dataclasses
from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper

from repertory.core.errors import UsageError


class _SeededAlready(VectorWrapper):
    """EnvPool takes its seed when it is made, and warns if `reset` gets one."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self.env.reset(options=options)


@dataclasses.dataclass(frozen=True)
class EnvPoolFactory:
    """Makes batches of the EnvPool task with this id."""

    task_id: str

    def __call__(self, num_envs: int, seed: int, **kwargs: Any) -> VectorEnv:
        import envpool

        if "batch_size" in kwargs:
            raise UsageError(
                "EnvPool's batch_size cannot be set, since an actor steps all of a batch together."
            )
        # EnvPool counts up from the seed in 32 bits.
        batch = envpool.make(
            self.task_id, env_type="gymnasium", num_envs=num_envs, seed=seed % 2**30, **kwargs
        )
        return _SeededAlready(batch)
