"""The compiled launcher: one XLA program in the caller's process, for one seed or for several at once."""

import contextlib
import functools
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from repertory.core.errors import UsageError
from repertory.core.sources import Replay
from repertory.envs.evaluation import Scores
from repertory.job.job import Job
from repertory.launch.nodes import messages
from repertory.launch.nodes.checkpointing import Checkpointing, mention_hardware
from repertory.launch.supervision import fork_server
from repertory.launch.supervision.run_supervisor import Launch
from repertory.launch.supervision.stalls import Stalled, Watchdog
from repertory.loops.compiled.driver import Driver, Evaluations
from repertory.loops.compiled.seed_learner import Seed
from repertory.runtime import machine, nodes, seeds, xla
from repertory.runtime.console import say
from repertory.runtime.devices import Devices
from repertory.runtime.nodes import Node
from repertory.store import curriculum_file
from repertory.store.result import RunFailed

_LEARNER = Node("learner")


def check(job: Job) -> None:
    """`workflows/defaults.py` has refused whatever this launcher cannot serve."""


def _check_fit(launch: Launch, seed_count: int, devices: Devices) -> None:
    """Only now is the device known. Each one holds all of every seed's replay."""
    experiment, envs, count = launch.experiment, launch.experiment.plan.envs_per_actor, len(devices.used)
    if envs % count:
        raise UsageError(
            f"{envs} environments do not divide among {count} devices. "
            f"Make --envs-per-actor a multiple of {count}, or use fewer with --devices."
        )
    if count > 1 and experiment.env.shares_state:
        raise UsageError(
            f"MuJoCo Warp cannot be split among {count} devices. "
            """Add --devices 1, or --env-kwargs '{"impl": "jax"}'."""
        )
    if not isinstance(experiment.plan.source, Replay):
        return
    if experiment.table.size < envs:
        raise UsageError(
            f"Replay must hold an item from each of the {envs:,} environments, which is "
            f"{envs * experiment.plan.advance:,} steps. Raise agent.capacity, or lower --envs-per-actor."
        )
    size = seed_count * experiment.replay_bytes
    # The CPU's devices share its memory, where a checkpoint needs room for one more copy.
    room = devices.memory_bytes or machine.memory_bytes() / (count + launch.job.run.checkpoint_replay)
    jobs = launch.job.runs_at_once
    room /= machine.runs_on_a_device(jobs) if devices.memory_bytes else jobs
    if launch.job.run.checkpoint_replay and size <= room:
        machine.require_memory(
            jobs * size, "A checkpoint's copy of replay", cure="Add --checkpoint-replay false."
        )
    if size > room:
        whose = f"The replay of {seed_count} seeds" if seed_count > 1 else "Replay"
        shared = f" for each of {jobs} jobs. Lower --jobs or" if jobs > 1 else ". Lower"
        raise UsageError(
            f"{whose} would take {size / 1e9:,.1f} GB on the device ({devices}), which has room for "
            f"{room / 1e9:,.1f} GB{shared} agent.capacity, or use --launcher processes with "
            "--replay-on host."
        )


def _log(launch: Launch, row: Mapping[str, object]) -> None:
    launch.state.hear(messages.Metrics(row))


class _Runs:
    """The runs that share a program, by their index. One that fails or stops leaves the others running."""

    def __init__(self, launches: Sequence[Launch], driver: Driver, watchdog: Watchdog) -> None:
        self._launches, self._driver, self._watchdog = launches, driver, watchdog
        self._is_evaluating = False
        self._workers = [
            Checkpointing(launch.job, launch.experiment, learner, launch.state.hear)
            for launch, learner in zip(launches, driver.learners, strict=True)
        ]
        self.running = list(range(len(launches)))
        self.failures: dict[int, RunFailed] = {}

    def step(self) -> None:
        """Makes one call. Once all seeds have paused, it evaluates them and ends those that are done."""
        learners, job = self._driver.learners, self._launches[0].job
        self._driver.advance(self.running)
        for index in list(self.running):
            nodes.note_progress()
            with self._guarded(index):
                self._workers[index].step()
        if self.running and all(learners[index].is_waiting for index in self.running):
            paused, budget = list(self.running), self._launches[0].experiment.plan.steps
            self._finish([each for each in paused if learners[each].run_metrics.env_steps >= budget])
            if job.run.eval_episodes:
                self._evaluate_or_save([index for index in paused if index not in self.failures])
        self._finish([index for index in self.running if self._launches[index].state.stop_requested])

    def failure(self, index: int) -> RunFailed | None:
        """Why a run that has ended failed, if it did. None of its saves is still under way after this."""
        self._workers[index].close()
        return self.failures.get(index)

    def save_if_evaluating(self) -> bool:
        """Ends and saves every run, and says whether it could. A call that trains has used up the state."""
        if self._is_evaluating:
            self._finish(list(self.running))
        return self._is_evaluating and not self.failures

    def close(self) -> None:
        """Waits for the saves that are under way, unless a second signal has come."""
        if not self._launches[0].state.signals.repeated:
            for worker in self._workers:
                worker.close()

    def _evaluate_or_save(self, wanted: list[int]) -> None:
        """An evaluation that fails or stalls ends its run, whose state is sound and is saved first."""
        try:
            self._is_evaluating = self._watchdog.may_interrupt = True
            try:
                all_scores = self._driver.evaluate(wanted, lambda: self._should_stop_evaluating(wanted))
            finally:
                self._is_evaluating = self._watchdog.may_interrupt = False
        except (Exception, Stalled) as error:
            self._finish(list(self.running))
            if not (isinstance(error, Stalled) and self._launches[0].state.signals.received):
                raise
        else:
            self._record(all_scores or {})

    def _should_stop_evaluating(self, wanted: list[int]) -> bool:
        nodes.note_progress()
        return all(self._launches[index].state.stop_requested for index in wanted)

    def _record(self, all_scores: Mapping[int, Scores]) -> None:
        for index, scores in all_scores.items():
            learner = self._driver.learners[index]
            counts = learner.run_metrics.env_steps, learner.run_metrics.updates
            with self._guarded(index):
                try:
                    row = scores.as_row(*counts)
                except FloatingPointError:
                    self._finish([index] if index in self.running else [])
                    raise
                self._launches[index].state.hear(messages.Evaluation(row, learner.payload))
                learner.run_metrics.record_score(scores.mean_return)
                learner.evaluated_at = counts[0]

    def _finish(self, indices: list[int]) -> None:
        for index in indices:  # All clocks stop before the first save.
            self._driver.learners[index].finish()
            self.running.remove(index)
        for index in indices:
            with self._guarded(index):
                self._workers[index].start_last_save()
        for index in indices:
            with self._guarded(index):
                if index not in self.failures:
                    self._workers[index].wait_for_last_save()

    @contextlib.contextmanager
    def _guarded(self, index: int) -> Iterator[None]:
        try:
            with _as_run_failure([self._launches[index]]):
                yield
        except RunFailed as failure:
            self.failures[index] = failure
            self.running = [each for each in self.running if each != index]


@contextlib.contextmanager
def _as_run_failure(launches: Sequence[Launch]) -> Iterator[None]:
    try:
        yield
    except (RunFailed, UsageError):
        raise
    except Stalled as stall:
        raise RunFailed(f"The compiled program {stall}.") from stall
    except Exception as error:
        report = traceback.format_exc()
        for launch in launches:
            with contextlib.suppress(OSError), open(launch.job.log_file(_LEARNER), "a") as log:
                log.write(report)
        raise RunFailed(f"The compiled program failed:\n{report.rstrip()}") from error


def _compile(launches: Sequence[Launch]) -> Driver:
    first, run = launches[0], launches[0].job.run
    devices, make_env = first.experiment.open_devices(), first.experiment.env.maker
    _check_fit(first, len(launches), devices)
    mention_hardware(devices, first.state.hear)
    assert run.eval_every is not None
    # The checks before the run made the environment in the same way, and that one may be used again here.
    with seeds.global_generators(env_seed := seeds.derive(run.seed, "preflight")):
        env = make_env.jax_env(env_seed)
        make_eval_env = first.experiment.eval_env.maker
        eval_env = env if make_eval_env is make_env else make_eval_env.jax_env(env_seed)
    with seeds.global_generators(run.seed, "learner"):
        return Driver(
            first.experiment,
            env,
            [
                Seed(
                    each.job.run.seed,
                    each.start,
                    functools.partial(_log, each),
                    curriculum_file.Reader(each.job),
                )
                for each in launches
            ],
            first.sampler,
            Evaluations(run.eval_episodes, run.eval_every, run.eval_max_steps, eval_env),
            devices,
        )


def _compile_unless_stopped(launches: Sequence[Launch], watchdog: Watchdog) -> Driver | None:
    """A physics engine takes a minute to trace and compile, and a signal does not wait for that."""
    signals = launches[0].state.signals
    try:
        with watchdog.watching(may_interrupt=True), nodes.doing(nodes.Activity.COMPILING):
            driver = _compile(launches)
            xla.while_compiling(driver.prepare_evaluation, launches[0].state.policy_writer.prepare)
    except Stalled:
        if signals.received:
            return None
        raise
    while not signals.received:
        nodes.note_progress()
        if driver.has_compiled(wait_seconds=0.1):
            return driver
    return None


def run_together(launches: Sequence[Launch]) -> Iterator[tuple[int, RunFailed | None]]:
    """Runs jobs that differ only in their seeds and folders.

    As each one ends, this yields its index, and why it failed if it did.
    """
    fork_server.close()
    for launch in launches:
        launch.use_this_process([_LEARNER])
    first, run = launches[0], launches[0].job.run
    runs: _Runs | None = None

    def abandon(stall: str) -> NoReturn:
        is_saved = runs is None or runs.save_if_evaluating()
        first.abandon(f"The compiled program {stall}", not (is_saved and first.state.signals.received))

    with _as_run_failure(launches), Watchdog(run.stall_timeout, abandon) as watchdog:
        if (driver := _compile_unless_stopped(launches, watchdog)) is None:
            yield from ((index, None) for index in range(len(launches)))
            return
        for why in set(driver.start().values()):
            say(f"New episodes start, since {why}.")
        with contextlib.closing(_Runs(launches, driver, watchdog)) as runs:
            while before := list(runs.running):
                with watchdog.watching(may_interrupt=False):
                    runs.step()
                yield from ((index, runs.failure(index)) for index in before if index not in runs.running)


def run(launch: Launch) -> None:
    ((_, failure),) = run_together([launch])
    if failure:
        raise failure
