"""The settings of a run, as opposed to those of its agent."""

import dataclasses
from typing import Annotated, Any, Literal

from repertory.core.config import about


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Each field is a flag, a keyword of `train` and a key of a settings file. None is worked out."""

    steps: Annotated[
        int | None,
        about("environment steps over all actors, or offline, updates; none is 100000, or 10000", ge=1),
    ] = None
    seed: Annotated[int, about("the source of every other seed", ge=0)] = 0
    launcher: Annotated[
        Literal["launchpad", "inline", "ray"] | None,
        about("launchpad, inline or ray; none is launchpad where installed"),
    ] = None
    actors: Annotated[
        int | None, about("actors; none follows the cores, or is 1 inline, or 0 offline", ge=0)
    ] = None
    envs_per_actor: Annotated[
        int | None, about("environments that an actor steps; none is up to 8, or its share of a round", ge=1)
    ] = None
    env_kwargs: Annotated[dict[str, Any], about("arguments for the environment, as JSON")] = (
        dataclasses.field(default_factory=dict)
    )
    stop_at_return: Annotated[float | None, about("finish once an evaluation reaches this")] = None
    eval_episodes: Annotated[int, about("episodes in an evaluation; 0 runs no evaluator", ge=0)] = 10
    eval_every: Annotated[int | None, about("steps between evaluations; none is 1/20 of the run", ge=1)] = (
        None
    )
    eval_max_steps: Annotated[
        int | None, about("cut evaluation episodes here; none is the time limit, or 10000", ge=1)
    ] = None
    dataset: Annotated[str | None, about("a .npz or HDF5 file, or a local Minari dataset")] = None
    epochs: Annotated[float | None, about("offline: passes over the dataset, in place of steps", gt=0)] = None
    validation: Annotated[float, about("offline: the share of the dataset that is held out", ge=0, lt=1)] = (
        0.1
    )
    checkpoint_every: Annotated[float, about("seconds between checkpoints", gt=0)] = 120.0
    checkpoint_replay: Annotated[bool, about("keep replay in each checkpoint")] = True
    keep_checkpoints: Annotated[int, about("checkpoints kept", ge=1)] = 3
    stall_timeout: Annotated[
        float | None, about("seconds that a node may be stuck; none waits for ever", gt=0)
    ] = 300.0
    max_restarts: Annotated[int, about("restarts of one node in a row, before the run fails", ge=0)] = 5
    replay_process: Annotated[bool, about("give replay a process apart from the learner's")] = False
    devices: Annotated[int | None, about("the learner's devices; none is all that it has", ge=1)] = None
    precision: Annotated[
        Literal["float32", "bfloat16"], about("of the learner's wide layers: float32 or bfloat16")
    ] = "float32"
    port: Annotated[int | None, about("replay's port, which actors can then join", ge=1, le=65535)] = None
    replay_host: Annotated[str | None, about("with a port: a host that runs `repertory replay`")] = None
    ray_address: Annotated[
        str | None, about("a Ray cluster's HOST:PORT, or auto; none starts a local Ray")
    ] = None
    profile: Annotated[bool, about("write a JAX profiler trace of ten of the learner's calls")] = False
    debug: Annotated[bool, about("run inline and without jit, for a debugger")] = False
