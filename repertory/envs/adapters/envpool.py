"""EnvPool's batches, which are Gymnasium vector environments already."""

from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper

from repertory.core.errors import UsageError
from repertory.envs.adapters import Adapter, Library


class _SeededAlready(VectorWrapper):
    """EnvPool takes its seed when it is made, and warns if `reset` gets one."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self.env.reset(options=options)


def _make(name: str, /, num_envs: int, seed: int, render_mode: str | None = None, **kwargs: Any) -> VectorEnv:
    import envpool

    if "batch_size" in kwargs:
        raise UsageError("EnvPool's batch_size cannot be set, since an actor steps all of a batch together.")
    if render_mode:
        kwargs["render_mode"] = render_mode
    # EnvPool counts up from the seed in 32 bits.
    return _SeededAlready(
        envpool.make(name, env_type="gymnasium", num_envs=num_envs, seed=seed % 2**30, **kwargs)
    )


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
