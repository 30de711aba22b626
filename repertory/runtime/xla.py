"""How XLA compiles: its options, the layout of convolutions on the CPU, and compiling in the background.

XLA has a fast CPU kernel only for channels-last convolutions. It transposes other layouts itself, but not
inside a loop. A convolution's gradient always has another layout, so inside a loop it would take ten times as
long. One with a small patch becomes a matrix product. See "Speed tricks" in docs/benchmarks.md.
"""

import functools
import math
import os
import re
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from repertory.core.chunk import Array, Tree
from repertory.runtime.nodes import COMPILER_THREAD, Activity, doing

# XLA's CPU kernel is slow for few channels. Up to this size of patch, a product is faster.
_SMALL_PATCH = 64


def _as_product(image: Array, kernel: Array, precision: Any) -> Array:
    """A channels-last convolution with no stride or padding, as the product of the patches and the kernel."""
    window = kernel.shape[:-2]
    sides = np.subtract(image.shape[1:-1], window) + 1
    boxes = ((slice(None), *map(slice, corner, corner + sides)) for corner in np.ndindex(window))
    patches = [image[box] for box in boxes]
    rows = jnp.concatenate(patches, axis=-1).reshape(-1, math.prod(kernel.shape[:-1]))
    return jnp.dot(rows, kernel.reshape(-1, kernel.shape[-1]), precision=precision).reshape(
        len(image), *sides, -1
    )


def _is_plain(params: Mapping[str, Any]) -> bool:
    """Whether a convolution has no stride, dilation, groups, padding or output type of its own."""
    steps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
    is_dense = {*steps, params["feature_group_count"], params["batch_group_count"]} == {1}
    return is_dense and not np.any(params["padding"]) and params["preferred_element_type"] is None


def _channels_last(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    (batch, channel, *lhs_space), (outputs, inputs, *rhs_space), out = dimension_numbers
    last = lhs.ndim - 1
    image = 0, last, *range(1, last)
    lhs, rhs = lhs.transpose(batch, *lhs_space, channel), rhs.transpose(*rhs_space, inputs, outputs)
    if math.prod(rhs.shape[:-1]) <= _SMALL_PATCH and _is_plain(params):
        result = _as_product(lhs, rhs, params["precision"])
    else:
        layouts = jax.lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
        result = core.primitives.conv_general_dilated_p.bind(lhs, rhs, dimension_numbers=layouts, **params)
    return result.transpose(np.argsort([out[0], *out[2:], out[1]]))


def _equation(old: Any) -> Any:
    """Rewrites one jaxpr equation: a convolution itself, or else any jaxprs nested in its parameters."""
    if old.primitive is not core.primitives.conv_general_dilated_p:
        return old.replace(params={name: _rewritten(value) for name, value in old.params.items()})
    shapes = [jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in old.invars]
    (call,) = jax.make_jaxpr(jax.jit(functools.partial(_channels_last, **old.params)))(*shapes).eqns
    return call.replace(invars=old.invars, outvars=old.outvars)


def _rewritten(value: Any) -> Any:
    """Rewrites the convolutions in a jaxpr or a tuple of them, such as a loop's body or a cond's branches.

    Any other parameter of an equation is returned unchanged.
    """
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_equation(each) for each in value.eqns])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewritten(value.jaxpr))
    return tuple(map(_rewritten, value)) if type(value) is tuple else value


def channels_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns an equivalent of `function` whose convolutions are all channels-last.

    The function is traced, so its arguments must be trees of arrays.
    """

    def transposing(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewritten(traced))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return transposing


# An update is small if the size of the learner's state times the steps in its batch is below this. DQN with
# two layers of 256 is below it, and SAC is far above.
SMALL_UPDATE = 64e6


def for_small_arrays(lowered: Any, optimisation: int) -> dict[str, Any]:
    """Compiler options for small arrays on one CPU device, where threading costs more than it saves.

    The options apply only to jax 0.6. They select its older runtime, which starts a call sooner and, unlike
    the newer one, vectorises in-place arithmetic. They turn off that runtime's oneDNN pass, which aborts the
    process on a matrix product whose weights are the output of a loop. Without that pass the runtime sums
    16-bit floats imprecisely and cannot convolve them, so a program that has them gets no options. An option
    that XLA_FLAGS sets is left as it is.
    """
    if jax.__version_info__[:2] != (0, 6) or re.search("[<x]b?f16>", lowered.as_text()):
        return {}
    options = {
        "xla_cpu_use_thunk_runtime": False,
        "xla_disable_hlo_passes": "onednn-contraction-rewriter,cpu-parallel-task-assigner",
        "xla_backend_optimization_level": optimisation,
    }
    return _unless_set(options)


def less_optimised(level: int) -> dict[str, Any]:
    """Compiler options for a program on which full optimisation would take more time than it saves."""
    return _unless_set({"xla_backend_optimization_level": level})


def repeatable(is_wanted: bool) -> dict[str, Any]:
    """Compiler options with which a GPU sums in a fixed order, and chooses the same kernels each time."""
    return _unless_set({"xla_gpu_deterministic_ops": True}) if is_wanted else {}


def _unless_set(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


@functools.cache
def _start_compiler() -> None:
    """Compiles a trivial function, since XLA's first use of LLVM in a process is not safe across threads.

    If one thread loads a function from the cache while another makes the first compilation, the first adds to
    LLVM's list of options while the second reads it, which can end in a segmentation fault.
    """
    jax.jit(lambda: 0).lower().compile()


_STARTED = weakref.WeakSet[Future[Any]]()
_SECONDS_FROM_CACHE = 0.7  # By then, a program that was in the compilation cache has usually loaded.


def while_compiling(*chores: Callable[[], Any]) -> None:
    """Starts each piece of work that will be needed later only if something is still being compiled."""
    awaited = list(_STARTED)
    wait(awaited, _SECONDS_FROM_CACHE)
    for chore in chores:
        if not all(each.done() for each in awaited):
            chore()


class BackgroundCompile:
    """Starts compiling a jitted function for arguments of the given shapes.

    The function is traced at once, in the calling thread, so the constructor raises any error in it.
    See "Speed tricks" in docs/benchmarks.md.
    """

    def __init__(self, jitted: Any, *shapes: Tree, small: int | None = None) -> None:
        """For a function of small arrays on one CPU device, `small` is XLA's optimisation level, 1 to 3."""
        self._jitted, self._future = jitted, None
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            _start_compiler()
            lowered, pool = jitted.lower(*shapes), ThreadPoolExecutor(1, COMPILER_THREAD)
            self._future = pool.submit(lowered.compile, for_small_arrays(lowered, small) if small else {})
            _STARTED.add(self._future)
            pool.shutdown(wait=False)

    def is_done(self, wait_seconds: float) -> bool:
        """Whether `ready` would return at once, after waiting up to `wait_seconds` for that."""
        return self._future is None or bool(wait([self._future], wait_seconds).done)

    def ready(self) -> Any:
        """Waits for the compilation to finish, and returns the compiled function."""
        if self._future is None:
            return self._jitted
        if self._future.done():  # To declare an activity would send a heartbeat, at every call.
            return self._future.result()
        with doing(Activity.COMPILING):
            return self._future.result()
