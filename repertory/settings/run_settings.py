"""The settings of a run, as opposed to those of its agent."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

import pydantic

from repertory.core.config import about
from repertory.settings.flags import Listed

_TRAINING, _EVALUATION, _DATASETS = "Training", "Evaluation", "Datasets"
_RECOVERY, _HARDWARE, _DEBUGGING = "Checkpoints and restarts", "Processes and devices", "Debugging"
_SPACES, _GAMES = "Observations and actions", "Multi-agent environments"
MOST_ENVS = 100_000
DEFAULT_KEY = "~/.config/repertory/key, made at first use"


def _one_or_many(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if each is not None and str(each).lower() != "none"]


def _keys(value: Any) -> Any:
    """Keys, from a list, from text with commas or in JSON, or from None."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    keys = [each.strip() for each in value.split(",")] if isinstance(value, str) else _one_or_many(value)
    return value if value == "auto" else list(dict.fromkeys(filter(None, keys)))


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _flag_or_name(value: Any) -> Any:
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Each field is a flag, a keyword of `train` and a key of a settings file.

    Where a field's `Listed` gives a `default`, None means that the run derives the value, mostly in
    `workflows/defaults.py`. The help and the manual show that text in place of "none".
    """

    steps: Annotated[
        int | None,
        about("environment steps, summed over all actors; for an offline agent, updates", ge=1),
        Listed(_TRAINING, default="100000, or 10000 offline"),
    ] = None
    seed: Annotated[
        int, about("the seed from which all other seeds are derived", ge=0), Listed(_TRAINING)
    ] = 0
    launcher: Annotated[
        Literal["launchpad", "inline", "processes", "ray", "compiled"] | None,
        about("how the run is distributed; inline is one process, and compiled is one XLA program"),
        Listed(
            _HARDWARE,
            default="compiled for a JAX environment; else processes or inline, to suit the machine, "
            "or launchpad if it is installed and there is no accelerator",
        ),
    ] = None
    inference: Annotated[
        Literal["actors", "learner"] | None,
        about("where the policy runs; learner batches all actors on its device, under --launcher processes"),
        Listed(_HARDWARE, default="learner under processes with an accelerator and images, else actors"),
    ] = None
    replay_on: Annotated[
        Literal["host", "device"] | None,
        about("where the replay buffer is, when the environments run on the host"),
        Listed(
            _HARDWARE, default="device if the learner has an accelerator that it fits, except under Reverb"
        ),
    ] = None
    envs: Annotated[
        int | None,
        about("number of environments in all, which the actors share equally", ge=1, le=MOST_ENVS),
        Listed(
            _TRAINING, default="one for each rollout of an on-policy agent, else 8, unless --actors is given"
        ),
    ] = None
    actors: Annotated[
        int | None,
        about("number of actors", ge=0, le=10_000),
        Listed(_HARDWARE, default="as many as the cores and the environments allow; 1 inline; 0 offline"),
    ] = None
    envs_per_actor: Annotated[
        int | None,
        about("number of environments that each actor steps", ge=1, le=MOST_ENVS),
        Listed(_HARDWARE, default="the actor's share of --envs"),
    ] = None
    env_kwargs: Annotated[
        dict[str, Any], about("keyword arguments for the environment"), Listed(_TRAINING)
    ] = dataclasses.field(default_factory=dict)
    wrapper: Annotated[
        tuple[str | Callable[..., Any], ...],
        pydantic.BeforeValidator(_one_or_many),
        about("module:Class or file.py:callable, with any JSON arguments after an =; repeat it for several"),
        Listed(_TRAINING, "SPEC", repeats=True),
    ] = ()
    init_from: Annotated[
        str | None,
        pydantic.BeforeValidator(_path_as_text),
        about("start from the networks and normalisers of another run, or of its `best` folder"),
        Listed(_TRAINING, "DIR"),
    ] = None
    teacher: Annotated[
        str | None,
        pydantic.BeforeValidator(_path_as_text),
        about("a run, or its `best` folder, whose policy labels every step, as dagger needs"),
        Listed(_TRAINING, "DIR"),
    ] = None
    randomise: Annotated[
        bool | str | Callable[..., Any] | None,
        pydantic.BeforeValidator(_flag_or_name),
        about("domain randomisation for Brax and Playground; SPEC names a function of (model, keys)"),
        Listed(_TRAINING, "true|false|SPEC", default="the task's own, if Playground registers one"),
    ] = None
    clip_rewards: Annotated[
        bool,
        about("learn from rewards clipped to [-1, 1]; logged returns stay the environment's own"),
        Listed(_TRAINING),
    ] = False
    keep_info: Annotated[
        tuple[str, ...],
        pydantic.BeforeValidator(_keys),
        about("numbers or arrays of each step's info that reach the loss, as batch.info[KEY]"),
        Listed(_SPACES, "KEY,..."),
    ] = ()
    critic_keys: Annotated[
        Literal["auto"] | tuple[str, ...],
        pydantic.BeforeValidator(_keys),
        about("keys of a Dict observation that only critics see; auto is privileged_state and critic"),
        Listed(_SPACES, "KEY,...|none|auto"),
    ] = "auto"
    action_masks: Annotated[
        bool | None,
        about("apply the environment's action masks"),
        Listed(_SPACES, default="true if the first reset or step gives a mask"),
    ] = None
    scale_images: Annotated[
        bool | None,
        about("divide float images with bounds 0 and 255 by 255 in the built-in networks, as for uint8"),
        Listed(_SPACES, default="true, unless the first observations are already scaled"),
    ] = None
    explore_near_zero: Annotated[
        bool | None,
        about("take wide action bounds for placeholders, and explore near zero"),
        Listed(_SPACES, default="true if useful actions are far smaller than the bounds"),
    ] = None
    action_unit: Annotated[
        float | None,
        about("the size of useful actions, where their bounds are placeholders", gt=0),
        Listed(_SPACES, "SIZE", default="measured on the environment, or the dataset's largest action"),
    ] = None
    raw_observations: Annotated[
        bool | None,
        about("switch Gymnasium's NormalizeObservation off, and standardise observations in the agent"),
        Listed(_SPACES, default="true if the environment has that wrapper"),
    ] = None
    add_normaliser: Annotated[
        bool | None,
        about("standardise observations for an agent that does not do so itself"),
        Listed(_SPACES, default="true if the source run of --init-from standardised them"),
    ] = None
    groups: Annotated[
        Literal["spaces", "names", "each"] | dict[str, list[str | int]],
        about(
            "parameter sharing. spaces: agents with equal spaces; names: with an equal name prefix too; "
            "each: no sharing; JSON: explicit groups"
        ),
        Listed(_GAMES, "spaces|names|each|JSON"),
    ] = "spaces"
    self_play: Annotated[
        bool,
        about("in a two-player game, train against the current policy and its past versions"),
        Listed(_GAMES),
    ] = False
    self_play_pool: Annotated[
        int,
        about("number of past policies in the opponent pool, spread evenly over the run", ge=1, le=256),
        Listed(_GAMES),
    ] = 8
    self_play_latest: Annotated[
        float,
        about("fraction of games against the current policy; the rest are against the pool", ge=0, le=1),
        Listed(_GAMES, "FRACTION"),
    ] = 0.5
    stop_at_return: Annotated[
        float | None,
        about("finish once an evaluation's mean return reaches this value"),
        Listed(_EVALUATION, "RETURN"),
    ] = None
    eval_episodes: Annotated[
        int,
        about("episodes in each evaluation; 0 turns evaluation off", ge=0, le=1_000_000),
        Listed(_EVALUATION),
    ] = 10
    eval_every: Annotated[
        int | None,
        about("steps between evaluations", ge=1),
        Listed(_EVALUATION, default="1/20 of the run, and at most 5000 with --stop-at-return"),
    ] = None
    eval_max_steps: Annotated[
        int | None,
        about("truncate evaluation episodes after this many steps", ge=1),
        Listed(_EVALUATION, default="the environment's time limit, or 10000 if it has none"),
    ] = None
    eval_env: Annotated[
        str | Callable[..., Any] | None,
        about("evaluate on this environment, which must have the same spaces"),
        Listed(_EVALUATION, "ENV", default="the training environment"),
    ] = None
    eval_env_kwargs: Annotated[
        dict[str, Any] | None,
        about("keyword arguments for the evaluation's environment, in place of env_kwargs"),
        Listed(_EVALUATION, default="env_kwargs, unless eval_env is another environment"),
    ] = None
    dataset: Annotated[
        str | None,
        about("a .npz or HDF5 file, or the id or folder of a local Minari dataset"),
        Listed(_DATASETS, "FILE"),
    ] = None
    epochs: Annotated[
        float | None,
        about("for an offline agent: passes over the dataset, in place of steps", gt=0, le=1_000_000_000),
        Listed(_DATASETS, "NUMBER"),
    ] = None
    validation: Annotated[
        float,
        about("for an offline agent: the fraction of the dataset that is held out", ge=0, lt=1),
        Listed(_DATASETS, "FRACTION"),
    ] = 0.1
    checkpoint_every: Annotated[
        float, about("seconds between checkpoints", gt=0), Listed(_RECOVERY, "SECONDS")
    ] = 120.0
    checkpoint_replay: Annotated[
        bool, about("save the replay buffer in each checkpoint"), Listed(_RECOVERY)
    ] = True
    keep_checkpoints: Annotated[int, about("number of checkpoints to keep", ge=1), Listed(_RECOVERY)] = 3
    stall_timeout: Annotated[
        float | None,
        about("seconds without progress before a process counts as stalled; none sets no limit", gt=0),
        Listed(_RECOVERY, "SECONDS"),
    ] = 300.0
    max_restarts: Annotated[
        int, about("consecutive restarts of one process before the run fails", ge=0), Listed(_RECOVERY)
    ] = 5
    replay_process: Annotated[
        bool, about("run the replay buffer in its own process, not in the learner's"), Listed(_HARDWARE)
    ] = False
    devices: Annotated[
        int | None,
        about("number of devices that the learner uses", ge=1),
        Listed(_HARDWARE, default="all that the learner has"),
    ] = None
    precision: Annotated[
        Literal["float32", "bfloat16"],
        about("compute dtype of the learner's convolutions and wide linear layers"),
        Listed(_HARDWARE),
    ] = "float32"
    deterministic: Annotated[
        bool,
        about("have a GPU use only kernels whose results repeat exactly, which may be slower"),
        Listed(_HARDWARE),
    ] = False
    port: Annotated[
        int | None,
        about("the replay server's port, for remote actors that have the key", ge=1, le=65535),
        Listed(_HARDWARE, "PORT"),
    ] = None
    key: Annotated[
        str | None,
        pydantic.BeforeValidator(_path_as_text),
        about("the key file that authenticates hosts, each of which needs a copy; requires --port"),
        Listed(_HARDWARE, "FILE", default=DEFAULT_KEY),
    ] = None
    replay_host: Annotated[
        str | None,
        about("a host that runs `repertory replay` and holds the replay buffer; requires --port"),
        Listed(_HARDWARE, "HOST"),
    ] = None
    ray_address: Annotated[
        str | None,
        about("the address of a Ray cluster, or auto"),
        Listed(_HARDWARE, "HOST:PORT", default="the ray launcher starts a local Ray"),
    ] = None
    profile: Annotated[
        bool, about("write a JAX profiler trace of ten of the learner's jitted calls"), Listed(_DEBUGGING)
    ] = False
    debug: Annotated[
        bool, about("run in one process and without jit, so that a debugger works"), Listed(_DEBUGGING)
    ] = False

    @property
    def acts_in_learner(self) -> bool:
        """Whether the learner's process runs the policy for the actors."""
        return self.inference == "learner" and bool(self.actors)
