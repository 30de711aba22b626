"""The Optuna study of `tune`: what it searches, and its journal beside the trials' run folders."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import optuna
import tomlkit
from optuna import distributions
from optuna.storages import journal
from optuna.trial import FrozenTrial, Trial, TrialState

from repertory.core.errors import UsageError
from repertory.job import agent_lookup
from repertory.runtime import file_io, files, seeds, user_code
from repertory.runtime.user_code import as_usage_error
from repertory.settings import fields
from repertory.store import metrics_file, run_description, run_folder
from repertory.workflows.sweeps import batches

_NUMBER = r"\s*([-+]?[\d.]+(?:e[-+]?\d+)?)\s*"
_RANGE = re.compile(rf"{_NUMBER}:{_NUMBER}(?::\s*(.*?)\s*)?", re.IGNORECASE)
FILE_NAME, STUDY_NAME = "study.log", "repertory"
_CREATE_STUDY = b'{"op_code":0,'
# The first trials are drawn at random, and are not pruned. Nor is any trial in the first part of its run.
_RANDOM_TRIALS, _UNPRUNED_TRIALS, _UNPRUNED_SHARE = 5, 3, 1 / 3


class Dimension(NamedTuple):
    """One setting. Optuna knows a choice by its text, and `choices` has the value for each text."""

    distribution: distributions.BaseDistribution
    choices: dict[str, Any]

    def value(self, drawn: Any) -> Any:
        """A number is rounded to four digits, so that a person can read and retype it."""
        if self.choices:
            return self.choices[drawn]
        if isinstance(self.distribution, distributions.FloatDistribution):
            return min(max(float(f"{drawn:.4g}"), self.distribution.low), self.distribution.high)
        return drawn


def agents_search_space(factory: user_code.Factory, fixed: Collection[str]) -> dict[str, Any]:
    """The search space of the built-in agent whose settings a factory has, less those that are `fixed`."""
    owner = agent_lookup.preset_owner(factory)
    if owner is None:
        raise UsageError("An agent of your own has no search space. Give one with --search KEY=LOW:HIGH.")
    text = resources.files("repertory.agents").joinpath("search_spaces.toml").read_text()
    space = {f"agent.{name}": each for name, each in tomlkit.parse(text).unwrap()[owner[0]].items()}
    if not (left := {name: each for name, each in space.items() if name not in fixed}):
        raise UsageError(f"All of {', '.join(space)} have been given a value. Choose others with --search.")
    return left


def _range(name: str, parts: re.Match[str], convert: Callable[[Any], Any]) -> Dimension:
    low, high, is_log = convert(parts[1]), convert(parts[2]), (parts[3] or "").lower() == "log"
    if parts[3] is not None and not is_log:
        raise UsageError(f"The range of {name} may end in :log, and not in :{parts[3]}.")
    if not all(type(each) in (int, float) for each in (low, high)):
        raise UsageError(f"{name} is not one number, so it has no range. List its choices, as in {name}=A,B.")
    if not low < high:
        raise UsageError(f"The range of {name} should rise, and it goes from {low} to {high}.")
    if is_log and low <= 0:
        raise UsageError(f"A range with :log must be above 0, and that of {name} starts at {low}.")
    kind: Any = (
        distributions.IntDistribution if type(low) is type(high) is int else distributions.FloatDistribution
    )
    return Dimension(kind(low, high, log=is_log), {})


def _dimension(name: str, values: list[Any], convert: Callable[[Any], Any]) -> Dimension:
    if len(values) == 1 and isinstance(values[0], str) and (parts := _RANGE.fullmatch(values[0])):
        return _range(name, parts, convert)
    choices = {fields.spell(convert(each)): each for each in values}
    if len(choices) < len(values):
        raise UsageError(
            f"--search lists a value of {name} twice. A value with commas of its own goes in brackets."
        )
    return Dimension(distributions.CategoricalDistribution(list(choices)), choices)


def parse_search_space(
    search: Any, flags: Collection[str], convert: Callable[[str, Any], Any]
) -> Mapping[str, Dimension]:
    """`convert` checks one setting's value, and returns it in its type."""
    axes = batches.axes(search, flags, "search")
    if budget := axes.keys() & {"steps", "epochs", "eval_every", "eval_episodes"}:
        raise UsageError(f"Cannot search {budget.pop()}: trials are compared at the same evaluations.")
    return {name: _dimension(name, values, functools.partial(convert, name)) for name, values in axes.items()}


class _NoLock:
    """The folder's own lock keeps other studies out. Optuna's would outlive a process that is killed."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def _drop_torn_line(file: Path) -> None:
    """A crash can leave half a line at the journal's end, which would spoil the next line written.

    If later starts have failed on it, only their own requests to create the study come after it.
    """
    lines = file.read_bytes().splitlines() if file.exists() else []
    whole = list(itertools.takewhile(_is_json, lines))
    if lines and not (whole or lines[0].startswith(_CREATE_STUDY[: len(lines[0])])):
        raise ValueError("It is not a study's journal.")
    if all(line.startswith(_CREATE_STUDY) or not _is_json(line) for line in lines[len(whole) :]):
        file_io.keep_first_lines(file, len(whole))


def _is_json(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


class Study:
    """It draws settings by TPE, and prunes a trial whose best evaluation is below the others' median."""

    def __init__(
        self, out: Path, space: Mapping[str, Dimension], metric: str, seed: int, identity: Mapping[str, Any]
    ) -> None:
        """`identity` has whatever must stay the same for the study to go on."""
        self._space, self.metric, self._seed = space, metric, seed
        file, out = out / FILE_NAME, files.live_location(out)
        if file.is_symlink():
            raise UsageError(
                f"{out / FILE_NAME} is a link, through which the study would write to another file."
            )
        if not file.exists() and run_description.runs_in(out):
            raise UsageError(f"{out} has runs, and no {FILE_NAME}. Choose another --out.")
        with as_usage_error(f"Cannot open the study {out / FILE_NAME}"), _quietly():
            _drop_torn_line(file)
            storage = journal.JournalStorage(journal.JournalFileBackend(str(file), _NoLock()))  # type: ignore[arg-type]
            self._study = optuna.create_study(
                storage=storage,
                study_name=STUDY_NAME,
                direction="minimize" if metric == "validation_loss" else "maximize",
                pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIALS),
                load_if_exists=True,
            )
        ranges = {f"the search of {name}": repr(each.distribution) for name, each in space.items()}
        self._check_same(out, json.loads(json.dumps({**identity, **ranges, "metric": metric}, default=str)))

    @property
    def ended(self) -> int:
        return sum(each.state.is_finished() for each in self._study.trials)

    def left_to_run(self, total: int) -> Iterator[tuple[Trial, dict[str, Any]]]:
        """The trials that were cut short, and then new ones, each with its settings."""
        for cut_short in self._study.get_trials(states=[TrialState.RUNNING]):
            if cut_short.params.keys() == self._space.keys():
                yield self._with_values(Trial(self._study, cut_short._trial_id))
            else:
                self._study.tell(cut_short.number, state=TrialState.FAIL)
        while (number := len(self._study.trials)) < total:
            # With a seed for each trial, a study that has been stopped does not draw the same settings again.
            seed = seeds.derive(self._seed, "trial", number)
            self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
            yield self._with_values(
                self._study.ask({name: each.distribution for name, each in self._space.items()})
            )

    def score_in(self, row: Mapping[str, Any]) -> Any:
        return metrics_file.value_in(row, self.metric)

    def should_prune(self, trial: Trial, row: Mapping[str, Any], evaluation: int, progress: float) -> bool:
        if evaluation not in self._study.trials[trial.number].intermediate_values:
            trial.report(self.score_in(row), evaluation)
        return _UNPRUNED_SHARE <= progress < 1 and trial.should_prune()

    def complete(self, trial: Trial, score: float) -> None:
        self._tell(trial, values=score)

    def prune(self, trial: Trial) -> None:
        self._tell(trial, state=TrialState.PRUNED)

    def fail(self, trial: Trial) -> None:
        self._tell(trial, state=TrialState.FAIL)

    def best(self) -> FrozenTrial | None:
        """With no success at all, the environment may well have no flag, and no trial is the best."""
        best = self._study.best_trial if self._study.get_trials(states=[TrialState.COMPLETE]) else None
        return None if best and self.metric == "eval_success" and not best.value else best

    def values_of(self, trial: Trial | FrozenTrial) -> dict[str, Any]:
        """The searched settings of a trial."""
        return {name: each.value(trial.params[name]) for name, each in self._space.items()}

    def _tell(self, trial: Trial, **outcome: Any) -> None:
        with _quietly():
            self._study.tell(trial, **outcome)

    def _with_values(self, trial: Trial) -> tuple[Trial, dict[str, Any]]:
        return trial, self.values_of(trial)

    def _check_same(self, out: Path, identity: dict[str, Any]) -> None:
        before = self._study.user_attrs.get("identity")
        if before is None:
            return self._study.set_user_attr("identity", identity)
        added = run_folder.with_added_settings({})
        before = {name: added[name] for name in added.keys() & identity.keys()} | before
        if changed := [name for name in {**before, **identity} if before.get(name) != identity.get(name)]:
            raise UsageError(
                f"{out} has another study, which differs in {', '.join(changed)}. "
                "Give its settings, or choose another --out."
            )
