"""Changes a Brax or Playground environment while it is traced: for a curriculum, and domain randomisation.

Neither library has params. Their environments read their own attributes, their config and their physics
model, so a copy of the environment is given other values for those.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from repertory.core.chunk import Array
from repertory.core.errors import UsageError
from repertory.runtime import seeds
from repertory.runtime.user_code import as_usage_error

MODELS = 4_096  # How many a randomising function is asked for.
_MODEL_NAMES = ("_mjx_model", "sys")  # Playground's, and Brax's.
_MODEL_PREFIX = "model."


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if hasattr(inner := vars(env).get("env"), "step"):
        yield from _layers(inner)


def model_of(env: Any) -> Any:
    """The environment's physics model, or None if it has none."""
    *_, innermost = _layers(env)
    return next((vars(innermost)[name] for name in _MODEL_NAMES if name in vars(innermost)), None)


def _dotted(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if hasattr(value, "items"):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _model_fields(model: Any) -> dict[str, Any]:
    """Its arrays in order, under names such as `model.opt.gravity`."""
    return {
        _MODEL_PREFIX + jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.flatten_with_path(model)[0]
    }


def params_of(env: Any) -> dict[str, Any]:
    """The numbers that a curriculum may set. An attribute goes by its name without a leading underscore."""
    found = _model_fields(model_of(env))
    for layer in reversed(list(_layers(env))):
        found |= dict(_dotted(vars(layer).get("_config", {})))
        found |= {name.lstrip("_"): value for name, value in vars(layer).items()}
    return {name: np.array(value) if _is_vector(value) else value for name, value in found.items()}


def _is_vector(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(x, int | float) for x in value)


def with_params(env: Any, changed: Mapping[str, Array], model: Any) -> Any:
    """A copy of the environment and its wrappers, with this physics model and these values of `params_of`."""
    other = object.__new__(type(env))  # `copy.copy` would recurse in a wrapper's `__getattr__`.
    own = vars(other)
    own.update({name: changed.get(name.lstrip("_"), value) for name, value in vars(env).items()})
    if in_config := changed.keys() & dict(_dotted(own.get("_config", {}))).keys():
        config = own["_config"] = copy.deepcopy(own["_config"])
        with config.ignore_type():
            for name in in_config:
                config[name] = changed[name]
    if hasattr(own.get("env"), "step"):
        own["env"] = with_params(own["env"], changed, model)
    elif model is not None:
        fields = [changed.get(name, leaf) for name, leaf in _model_fields(model).items()]
        name = next(name for name in _MODEL_NAMES if name in own)
        own[name] = jax.tree.unflatten(jax.tree.structure(model), fields)
    return other


class Models(NamedTuple):
    """Randomised physics. `varied` has the model's fields that differ, with a row for each variant."""

    model: Any
    varied: dict[str, np.ndarray]

    @staticmethod
    def of(batched: Any, in_axes: Any) -> "Models":
        """From the two results of a function with Brax's contract."""
        axes = jax.api_util.flatten_axes("the randomisation's in_axes", jax.tree.structure(batched), in_axes)
        fields = zip(_model_fields(batched).items(), axes, strict=True)
        varied = {
            name: np.moveaxis(np.asarray(leaf), axis, 0) for (name, leaf), axis in fields if axis is not None
        }
        if len(counts := set(map(len, varied.values()))) != 1:
            raise UsageError(
                "The randomisation must give every field that it varies one row for each key, and a 0 for "
                f"it in `in_axes`. The numbers of rows are {sorted(counts) or 'none'}."
            )
        return Models(batched, varied)

    @staticmethod
    def drawn(randomiser: Callable[..., Any], model: Any) -> "Models":
        """They are the same in every process. A run's seed decides only which one an episode gets."""
        if model is None:
            raise UsageError("The environment has no physics model to randomise, as `sys` or `_mjx_model`.")
        with as_usage_error("The function of --randomise, (model, keys) -> (models, in_axes), fails"):
            with seeds.global_generators(0):
                batched, in_axes = randomiser(model, jax.random.split(jax.random.PRNGKey(0), MODELS))
            return Models.of(batched, in_axes)

    @property
    def size(self) -> int:
        return len(next(iter(self.varied.values())))

    def fields(self, variant: Array) -> dict[str, Array]:
        """One variant's values, as changes for `with_params`."""
        return {name: jax.numpy.asarray(rows)[variant] for name, rows in self.varied.items()}
