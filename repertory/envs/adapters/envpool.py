"""EnvPool's batches, which are Gymnasium vector environments already."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from repertory.core.errors import UsageError
from repertory.envs.adapters import Adapter, Library
from repertory.envs.episodes import SUCCESS_KEYS, TOTALS_KEY


class _SeededAlready(VectorWrapper):
    """EnvPool takes its seed when it is made, and warns if `reset` gets one."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self.env.reset(options=options)


class _SummedTerms(VectorWrapper):
    """Has the reward terms of Playground's tasks logged as sums over the episode, as they are under JAX."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._totals: Any = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        names = [name for name in info if name.startswith("reward_") or name in SUCCESS_KEYS]
        terms = np.array([info[name] for name in names], float).reshape(len(names), self.num_envs)
        self._totals = np.where(info["elapsed_step"] > 0, self._totals + terms, 0)
        totals = dict(zip(names, self._totals, strict=True))
        return observations, rewards, terminated, truncated, {**info, TOTALS_KEY: totals}


def _make(name: str, /, num_envs: int, seed: int, render_mode: str | None = None, **kwargs: Any) -> VectorEnv:
    import envpool

    if "batch_size" in kwargs:
        raise UsageError("EnvPool's batch_size cannot be set, since an actor steps all of a batch together.")
    if render_mode:
        kwargs["render_mode"] = render_mode
    # EnvPool counts up from the seed in 32 bits.
    batch = _SeededAlready(
        envpool.make(name, env_type="gymnasium", num_envs=num_envs, seed=seed % 2**30, **kwargs)
    )
    is_playgrounds = f"MuJoCoPlayground/{name.rpartition('/')[2]}" in envpool.list_all_envs()
    return _SummedTerms(batch) if is_playgrounds else batch


ADAPTER = Adapter(
    recognises=lambda made: (
        isinstance(made, VectorEnv)
        and any(kind.__module__.startswith("envpool") for kind in type(made).__mro__)
    ),
    adapt=lambda batch: batch,
    libraries={
        "envpool": Library(
            "envpool", "envpool", lambda module: module.list_all_envs(), _make, "Python 3.11 or later"
        )
    },
    seeded_when_made=("EnvPool batch", "all actors may see the same episodes"),
)
