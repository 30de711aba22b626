# lazy_loader reads these imports at run time, and needs them to be relative. Type checkers read `__all__`.
from . import (
    adversarial,
    config,
    deterministic,
    distributional,
    encoders,
    hindsight,
    memory,
    nets,
    networks,
    normalise,
    optimisers,
    q_learning,
    returns,
    unit_norm,
)
from .actor_critic import ActorCritic, ActorCriticConfig, FeedForward
from .agent import Agent, Context, Estimates, Policy, Report, datasets, main_source
from .chunk import Array, Chunk, Tree
from .config import about
from .errors import SpaceError, UsageError
from .maths import distrax, rlax
from .nets import Network, with_mode
from .networks import torso
from .normalise import Moments, normalise_observations, normalise_returns
from .returns import (
    Transition,
    first_obs,
    gae,
    n_step,
    n_step_returns,
    real_mean,
    regress,
    standardise,
    two_hot,
    vtrace,
)
from .sources import Dataset, Priority, Queue, Replay, Source
from .task import MixedActions, Task
from .trainer import Loss, Objective, Target, Trainer, TrainerState

__all__ = [
    "ActorCritic",
    "ActorCriticConfig",
    "Agent",
    "Array",
    "Chunk",
    "Context",
    "Dataset",
    "Estimates",
    "FeedForward",
    "Loss",
    "MixedActions",
    "Moments",
    "Network",
    "Objective",
    "Policy",
    "Priority",
    "Queue",
    "Replay",
    "Report",
    "Source",
    "SpaceError",
    "Target",
    "Task",
    "Trainer",
    "TrainerState",
    "Transition",
    "Tree",
    "UsageError",
    "about",
    "adversarial",
    "config",
    "datasets",
    "deterministic",
    "distrax",
    "distributional",
    "encoders",
    "first_obs",
    "gae",
    "hindsight",
    "main_source",
    "memory",
    "n_step",
    "n_step_returns",
    "nets",
    "networks",
    "normalise",
    "normalise_observations",
    "normalise_returns",
    "optimisers",
    "q_learning",
    "real_mean",
    "regress",
    "returns",
    "rlax",
    "standardise",
    "torso",
    "two_hot",
    "unit_norm",
    "vtrace",
    "with_mode",
]
