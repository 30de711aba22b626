"""A sweep's grid of settings, its batches of runs, and the checks before it resumes earlier runs."""

import dataclasses
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from repertory.core.errors import UsageError, one_line
from repertory.data.datasets import dataset_files
from repertory.data.datasets.columns import FIELDS
from repertory.envs.adapters import LibraryFactory
from repertory.envs.maker import takes_seed
from repertory.job import checksums
from repertory.job.job import Job
from repertory.job.resolve import OWN_DATASET
from repertory.runtime import seeds
from repertory.settings import fields
from repertory.store import curriculum_file, run_description, run_folder
from repertory.workflows import changes
from repertory.workflows.changes import ENV_ARGUMENT, MAY_CHANGE_IN_A_SWEEP

MOST_RUNS = 10_000
_LONGEST_VALUE = 32


class Point(NamedTuple):
    """One combination: its values as they were given, and the start of its runs' folder names."""

    values: dict[str, Any]
    label: str

    def folder_name(self, seed: int) -> str:
        return ",".join(filter(None, [self.label, f"seed={seed}"]))


def _split(text: str, verb: str) -> list[str]:
    """Splits at the commas that are outside all brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (token in ("[", "(", "{")) - (token in ("]", ")", "}"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    if depth:
        raise UsageError(f"--{verb} has brackets that do not match in {text!r}.")
    return [part.strip() for part in parts if part.strip()]


def _from_text(text: Any, verb: str) -> tuple[str, str]:
    if not (isinstance(text, str) and "=" in text):
        raise UsageError(f"--{verb} should be KEY=A,B, as in agent.learning-rate=1e-4,1e-3, not {text!r}.")
    key, _, values = text.partition("=")
    return key, values


def _as_argument(text: str) -> Any:
    """JSON, or Python's spelling of a flag or of None. Anything else is text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def axes(given: Any, flags: Iterable[str], verb: str) -> dict[str, list[Any]]:
    """Each setting's values, from a dict of lists, or from one or several texts of the form KEY=A,B.

    `verb` is the name of the flag that gave them. `flags` are the settings that have a value of their own.
    """
    if not isinstance(given, Iterable):
        raise UsageError(f"{verb} should be a dict from settings to lists of values, not {given!r}.")
    texts = [given] if isinstance(given, str) else given
    pairs = given.items() if isinstance(given, Mapping) else (_from_text(each, verb) for each in texts)
    found: dict[str, list[Any]] = {}
    for key, values in pairs:
        name = str(key).strip().removeprefix("--").replace("-", "_")
        if name.startswith(ENV_ARGUMENT) and not name.removeprefix(ENV_ARGUMENT).isidentifier():
            raise UsageError(f"{key} should name one argument of the environment, as in env-kwargs.gravity.")
        if name in found or name == "seed":
            why = "it is listed twice" if name in found else "--seeds and --seed choose the seeds"
            raise UsageError(f"Cannot {verb} {name}: {why}.")
        if name in (flag.replace("-", "_") for flag in flags):
            raise UsageError(
                f"{name} is both in --{verb} and given a value of its own. Leave one of them out."
            )
        if isinstance(values, Mapping) or not isinstance(values, Iterable):
            raise UsageError(f"{verb} needs a list of values for {name}, not {values!r}.")
        found[name] = _split(values, verb) if isinstance(values, str) else list(values)
        if name.startswith(ENV_ARGUMENT) and isinstance(values, str):
            found[name] = list(map(_as_argument, found[name]))
        if not found[name]:
            raise UsageError(f"--{verb} lists no values for {name}.")
    return dict(sorted(found.items()))


def _in_a_name(value: Any) -> str:
    """A value as part of a file's name. One that cannot stand there as it is also gets a checksum."""
    text = fields.spell(value).replace(",", "x") if isinstance(value, tuple) else fields.spell(value)
    safe = re.sub(r"[^a-z0-9_.+-]+", "-", text.lower())[-_LONGEST_VALUE:]
    return safe if safe == text else f"{safe.strip('-')}-{zlib.crc32(text.encode(errors='replace')):08x}"


def points(vary: Any, seeds: int, flags: Iterable[str], convert: Callable[[str, Any], Any]) -> list[Point]:
    """Every combination of the values. `convert` checks one setting's value, and returns it in its type."""
    varied, labelled = axes(vary or (), flags, "vary"), []
    if (count := seeds * math.prod(map(len, varied.values()))) > MOST_RUNS:
        raise UsageError(f"The sweep has {count:,} runs, and the limit is {MOST_RUNS:,}.")
    for name, values in varied.items():
        labels = [f"{name}={_in_a_name(convert(name, value))}" for value in values]
        if len(set(labels)) < len(labels):
            raise UsageError(
                f"--vary lists a value of {name} twice. A value that has commas of its own goes in "
                "brackets, as in agent.hidden=[64,64],[256,256]."
            )
        labelled.append(list(zip(values, labels, strict=True)))
    return [
        Point(
            dict(zip(varied, (value for value, _ in each), strict=True)), ",".join(label for _, label in each)
        )
        for each in itertools.product(*labelled)
    ]


class Batch(NamedTuple):
    """The runs of one process.

    Attributes:
        job: their job, for any seed.
        folders: the folder of each seed.
        arrays: a dataset that is in no file yet.
        fault: what ended their previous process, if this one replaces it.
    """

    job: Job
    folders: dict[int, Path]
    arrays: Any
    fault: str = ""

    def job_for(self, seed: int) -> Job:
        out, run = self.folders[seed], dataclasses.replace(self.job.run, seed=seed)
        if self.arrays is not None:
            run = dataclasses.replace(run, dataset=str(out / OWN_DATASET))
        has_curriculum = self.job.has_curriculum or curriculum_file.exists(out)
        return dataclasses.replace(self.job, out=out, run=run, has_curriculum=has_curriculum)

    def under(self, out: Path) -> "Batch":
        """The same runs, with their folders in `out`."""
        return self._replace(folders={seed: out / each.name for seed, each in self.folders.items()})

    def serialise(self) -> bytes:
        try:
            return cloudpickle.dumps(self)
        except Exception as error:
            raise UsageError(
                f"Each run of a sweep has a process of its own, to which the agent, the environment or the "
                f"dataset cannot be sent. {one_line(error)}. Create such objects inside the factory."
            ) from error


def dataset_digest(dataset: Any) -> str:
    """A digest of the fields that a run uses, which is the same for arrays and for a run's copy of them."""
    with dataset_files.opened(dataset) as columns:
        arrays = {name: np.ascontiguousarray(each.read()) for name, each in columns.under(*FIELDS).items()}
    return repr([(name, array.shape, zlib.crc32(array.data)) for name, array in sorted(arrays.items())])


def check_same_files(job: Job, folders: Iterable[Path]) -> None:
    """Refuses runs that began before the job's code or data changed, since results would be mixed."""
    for out in folders:
        edited = checksums.differing(job.checksums, run_description.read(out).checksums)
        if edited and run_folder.has_run_to_keep(out):
            raise UsageError(
                f"{out} has a run from before a change to {', '.join(map(str, edited))}, and its results "
                "would be mixed with the new ones. Undo the change, or choose another --out."
            )


def _unshortened(settings: Mapping[str, Any], shortened: Mapping[str, tuple[int, int]]) -> dict[str, Any]:
    """Stored settings, with the defaults that shrank to fit a budget as they were."""
    return {**settings, "agent": {**settings["agent"], **{name: old for name, (old, _) in shortened.items()}}}


def check_same_experiment(job: Job, arrays_digest: str | None) -> str:
    """Refuses a run folder from another sweep, whose results would pass for this one's.

    Returns the changes of settings that it allows, as a phrase. `arrays_digest` is for a dataset of arrays.
    """
    if not run_folder.has_run_to_keep(job.out):
        run_folder.check_free(job.out)
        return ""
    settings, own_dataset = run_folder.settings_in_effect(job.out), job.out / OWN_DATASET

    def refuse(why: str) -> UsageError:
        return UsageError(f"{job.out} has a run {why}. Choose another --out.")

    description, now = run_description.read(job.out), run_folder.settings_to_store(job)
    if description.identity != run_description.identity(job):
        raise refuse("of another agent or environment, or of a factory whose code has changed since")
    if arrays_digest:
        if not own_dataset.exists() or dataset_digest(own_dataset) != arrays_digest:
            raise refuse("on another dataset")
        del settings["dataset"]  # Its path moves with the folder.
    if isinstance(steps := settings.get("steps"), int) and steps > (job.run.steps or 0):
        raise refuse(f"of {steps:,} steps, and a sweep can only raise --steps")
    essential = {name: value for name, value in settings.items() if name not in MAY_CHANGE_IN_A_SWEEP}
    asked = _unshortened(now, job.shortened)
    if changed := changes.in_settings(_unshortened(essential, description.shortened), asked):
        raise UsageError(
            f"{job.out} has a run with other settings: this sweep changes {', '.join(changed.values())}. "
            "Give the run's own values, or choose another --out."
        )
    return ", ".join(changes.in_settings(settings, now).values())


def study_identity(job: Job, searched: Collection[str], arrays: Any) -> dict[str, Any]:
    """What must stay the same for the trials of a study to be comparable."""
    flat = run_folder.flattened(_unshortened(run_folder.settings_to_store(job), job.shortened))
    if arrays is not None:
        flat["dataset"] = dataset_digest(arrays)
    ignored = {*searched, *MAY_CHANGE_IN_A_SWEEP} - {"steps", "eval_every", "stop_at_return"}
    return {
        **run_description.identity(job),
        **{name: value for name, value in flat.items() if name not in ignored},
    }


def why_seeds_differ(job: Job) -> str | None:
    """Why the seeds of a compiled job cannot share one program, if they cannot."""
    make_env: Any = job.env.make_env
    if job.run.profile:
        return "each has a profile of its own"
    if job.env.shares_state:
        return "MuJoCo Warp steps one batch at a time"
    if callable(make_env.source) and takes_seed(make_env.source) and "seed" not in make_env.kwargs:
        return "the environment's factory takes a seed"
    with seeds.global_generators(job.run.seed) as has_drawn:
        if callable(make_env.source) and not isinstance(make_env.source, LibraryFactory):
            make_env.source(**make_env.kwargs)
        is_random = job.agent_is_random or has_drawn()
    return "a factory draws from Python's or NumPy's random numbers" if is_random else None
