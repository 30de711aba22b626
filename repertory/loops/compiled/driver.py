"""Calls the compiled programs from the host, for about a second at a time."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from repertory.core.chunk import Tree
from repertory.core.errors import UsageError
from repertory.data.datasets.sampler import DatasetSampler
from repertory.envs import curriculum
from repertory.envs.evaluation import Scores
from repertory.envs.jax_env import JaxEnv
from repertory.job.experiment import Experiment
from repertory.loops import fused_update, metrics
from repertory.loops.compiled.device_actor import SeedAxis
from repertory.loops.compiled.evaluation import Evaluation
from repertory.loops.compiled.program import HostInputs, Limits, Program
from repertory.loops.compiled.seed_learner import OnHost, Seed, SeedLearner
from repertory.loops.device_updates import next_limit
from repertory.loops.progress import StepCount
from repertory.runtime import seeds, trees, xla
from repertory.runtime.devices import Devices
from repertory.runtime.nodes import Activity, doing
from repertory.runtime.xla import BackgroundCompile
from repertory.store import checkpoint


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


# A call takes about a second, or longer if the host needs over a tenth of that for its many seeds' metrics.
_CALL_SECONDS, _LONGEST_CALL_SECONDS, _HOSTS_SHARE = 1.0, 4.0, 0.1
_MOST_ROWS_OF_ALL_SEEDS, _LEAST_ROWS = 3_200, 20
_LONG_RESET = 10_000  # In operations. Some robots settle for hundreds of physics steps.


class Evaluations(NamedTuple):
    """A run's settings for evaluation. With no episodes, there is none."""

    episodes: int
    every: int
    max_steps: int | None
    env: JaxEnv


def _options_to_start(env: JaxEnv) -> dict[str, int] | None:
    """A program that only resets the environments is not worth optimising, unless a reset is long."""
    return None if env.operations[0] > _LONG_RESET else {"xla_backend_optimization_level": 0}


def _of_seed(tree: Tree, index: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index, ...], tree)


class Driver:
    """The device's side of one or several seeds. The constructor starts to compile, and `start` follows it.

    Attributes:
        learners: one for each seed.
    """

    def __init__(
        self,
        experiment: Experiment,
        env: JaxEnv,
        seeds: Sequence[Seed],
        sampler: DatasetSampler | None,
        evaluations: Evaluations,
        devices: Devices,
    ) -> None:
        self._plan, self._seeds, self._evaluations, self._devices = (
            experiment.plan,
            seeds,
            evaluations,
            devices,
        )
        axis = SeedAxis(len(seeds))
        program = Program(experiment, env, axis, devices)
        self._fetched: dict[str, Tree] = {}
        self._on_device: dict[str, Tree] = {}
        self.learners = [
            SeedLearner(experiment, seed, program.replay, self._on_host(index))
            for index, seed in enumerate(seeds)
        ]
        self._keys = np.array([each.first_keys for each in self.learners])
        self._datasets = devices.place(sampler.for_device() if sampler else ())
        self._limits, self._evaluation_limit = Limits(1, 1), 1
        self._env_params = EnvParams(env, [seed.env_changes for seed in seeds])
        self._first_env_params = self._env_params.now()
        # A call is short enough for a row of metrics at every hundredth of the run, or fewer for many seeds.
        calls = np.clip(_MOST_ROWS_OF_ALL_SEEDS // len(seeds), _LEAST_ROWS, metrics.ROWS_PER_RUN).item()
        rows = self._plan.advance * (
            self._plan.batch if self._plan.synchronous else self._plan.envs_per_actor
        )
        self._most_gathers = max(1, round(self._plan.steps / calls / rows))
        self._returned_at, self._hosts_seconds = -math.inf, math.inf

        # On the CPU, a program of small arrays compiles a third sooner at this level, and runs about as fast.
        small = 1 if fused_update.optimisation_if_small(experiment, devices) else None
        options = xla.less_optimised(small) if small else None
        init = devices.jit(program.init, compiler_options=_options_to_start(env))
        self._compiles = {"init": BackgroundCompile(init, self._keys, self._first_env_params)}
        state = devices.shapes(init.eval_shape(self._keys, self._first_env_params))
        advance = devices.jit(program.advance, donate_argnums=0, compiler_options=options)
        self._compile_advance = functools.partial(BackgroundCompile, advance, state, small=small)
        self._env_param_types: Any = None
        self._advance_for(self._host_inputs([]))
        self._experiment, self._state_shapes, self._options, self._small = experiment, state, options, small
        self._evaluation: Evaluation | None = None

    def has_compiled(self, wait_seconds: float) -> bool:
        """Whether training can start. It does not wait for evaluation."""
        return all(self._compiles[name].is_done(wait_seconds) for name in ("init", "advance"))

    @doing(Activity.COMPILING)
    def prepare_evaluation(self) -> None:
        """Starts to compile evaluation, if the run has any, ahead of the first."""
        if self._evaluation or not self._evaluations.episodes:
            return
        (episodes, _, max_steps, env), devices, keys = self._evaluations, self._devices, self._keys[:, 0]
        with seeds.global_generators(self._experiment.seed, "evaluator"):  # It is traced at no fixed time.
            evaluation = Evaluation(self._experiment, env, SeedAxis(len(keys)), episodes, max_steps)
            start = devices.jit(evaluation.start, compiler_options=_options_to_start(env))
            self._compiles["start evaluation"] = BackgroundCompile(start, keys)
            params = jax.eval_shape(jax.vmap(self._experiment.agent.publish), self._state_shapes.agent)
            arguments: Tree = *devices.shapes((start.eval_shape(keys), params)), self._flags([]), np.int32(1)
            advance = devices.jit(evaluation.advance, compiler_options=self._options)
            self._compiles["evaluate"] = BackgroundCompile(advance, *arguments, small=self._small)
        self._evaluation = evaluation

    def start(self) -> dict[int, str]:
        """Makes the state, or restores it. For each seed whose saved envs cannot be used, it returns why."""
        self._on_device["state"] = self._compiles["init"].ready()(self._keys, self._first_env_params)
        unbounded = checkpoint.not_finite(self._on_device["state"].agent)
        why_new_envs = self._restore() if any(seed.start.checkpoint for seed in self._seeds) else {}
        self.advance([])  # This publishes the parameters, and does nothing else.
        for learner in self.learners:
            learner.begin(unbounded)
        return why_new_envs

    def advance(self, running: Sequence[int]) -> None:
        """Makes one call for the seeds with these indices. Their learners' `step` must follow."""
        host = self._host_inputs(running)
        program, began = self._advance_for(host).ready(), time.perf_counter()
        self._fetched.clear()
        state, results, params, used = program(
            self._on_device["state"], host, self._as_argument(self._limits), self._datasets
        )
        self._on_device = {"state": state, "params": params, "results": results}
        used, seconds = jax.device_get(used), time.perf_counter() - began
        # The shorter of two pauses counts, since one may have had an evaluation or a checkpoint in it.
        pause, self._returned_at = began - self._returned_at, time.perf_counter()
        wanted = min(pause, self._hosts_seconds) / _HOSTS_SHARE if len(self._seeds) > 1 else 0
        wanted, self._hosts_seconds = min(max(wanted, _CALL_SECONDS), _LONGEST_CALL_SECONDS), pause
        gathers, packs = (
            next_limit(*each, seconds, wanted) for each in zip(self._limits, map(int, used), strict=True)
        )
        self._limits = Limits(min(gathers, self._most_gathers), packs)

    def evaluate(self, wanted: Sequence[int], stopping: Callable[[], bool]) -> dict[int, Scores] | None:
        """Scores the seeds with these indices, or returns None if `stopping()` comes first."""
        self.prepare_evaluation()
        assert self._evaluation is not None
        keys = np.array([each.key_for_evaluation() for each in self.learners])
        state, is_wanted = self._compiles["start evaluation"].ready()(keys), self._flags(wanted)
        while not stopping():
            began, limit = time.perf_counter(), self._evaluation_limit
            state = self._compiles["evaluate"].ready()(
                state, self._on_device["params"], is_wanted, np.int32(limit)
            )
            totals = jax.device_get(state.totals)
            if not totals.left[is_wanted].any():
                sums = totals, jax.device_get(state.info)
                return {index: self._evaluation.scores(*_of_seed(sums, index)) for index in wanted}
            self._evaluation_limit = next_limit(limit, limit, time.perf_counter() - began, _CALL_SECONDS)
        return None

    def _advance_for(self, host: HostInputs) -> BackgroundCompile:
        """A param is a constant until a curriculum first sets it, so the program then compiles again."""
        if (types := {name: each.dtype for name, each in host.env_params.items()}) != self._env_param_types:
            self._env_param_types, limits = types, self._as_argument(self._limits)
            self._compiles["advance"] = self._compile_advance(host, limits, self._datasets)
        return self._compiles["advance"]

    def _restore(self) -> dict[int, str]:
        state, empty_items = self._on_device.pop("state"), None
        if state.ring and not any(seed.start.items for seed in self._seeds):
            state, empty_items = state.with_items(None), state.ring.items
        arrays, shapes = trees.to_host(state), self._devices.shapes(state)
        del state  # The device may have no room for two replays.
        why_new_envs = {
            index: why
            for index, (seed, learner) in enumerate(zip(self._seeds, self.learners, strict=True))
            if seed.start.checkpoint and (why := learner.restore(_of_seed(arrays, index)))
        }
        state = self._devices.put(trees.from_host(arrays, shapes))
        self._on_device["state"] = state.with_items(empty_items) if empty_items else state
        return why_new_envs

    def _host_inputs(self, running: Sequence[int]) -> HostInputs:
        every = self._evaluations.every if self._evaluations.episodes else self._plan.steps
        due = [min(self._plan.steps, (each.evaluated_at // every + 1) * every) for each in self.learners]
        return HostInputs(
            is_running=self._flags(running),
            pause_at=StepCount.of(due),
            evaluations=np.array([each.run_metrics.evaluations for each in self.learners], np.int32),
            score=np.array([each.run_metrics.score for each in self.learners], np.float32),
            env_params=self._env_params.now(),
        )

    def _flags(self, indices: Sequence[int]) -> np.ndarray:
        return np.isin(np.arange(len(self._seeds)), indices)

    def _as_argument(self, limits: Limits) -> Limits:
        return Limits(*map(np.int32, limits))

    def _on_host(self, index: int) -> OnHost:
        return OnHost(*(functools.partial(self._fetch, name, index) for name in OnHost._fields))

    def _fetch(self, name: str, index: int) -> Any:
        """All seeds' arrays are copied at once, and then serve until the next call."""
        if name not in self._fetched:
            state = self._on_device["state"]
            parts = {**self._on_device, "state": state.with_items(None), "ring": state.ring}
            self._fetched[name] = trees.to_host(parts[name])
        return _of_seed(self._fetched[name], index)
