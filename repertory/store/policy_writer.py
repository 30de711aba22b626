"""Writes a run's `policy` and `best` folders, and restores one that is missing or damaged."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
from pathlib import Path

import jax

from repertory.core.errors import UsageError, one_line
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.runtime import file_io, trees
from repertory.runtime.console import say
from repertory.runtime.trees import named_leaves
from repertory.store import checkpoint, metrics_file, policy_files, run_folder
from repertory.store.policy_files import BestScore, CarryArray, PolicyDescription, sha256
from repertory.store.result import Result, write_result


def _best_score(out: Path) -> float:
    """The score to reach to replace `best`. The metrics have it too, in case `score.json` is damaged."""
    if policy_files.read_params_if_intact(out / "best") is None:
        return -math.inf
    scores = [row["eval_return"] for row in metrics_file.evaluations(out)]
    with contextlib.suppress(UsageError):
        scores.append(BestScore.read(out / "best").eval_return)
    return max(filter(metrics_file.is_number, scores), default=-math.inf)


class PolicyWriter:
    """After the first save, only the file of parameters is replaced, so a folder is valid at every moment.

    A policy that JAX cannot export is saved as its parameters alone.

    Attributes:
        sha256: the SHA-256 of the parameters in `policy`, once they have been saved.
    """

    def __init__(self, job: Job, experiment: Experiment) -> None:
        self._job, self._experiment = job, experiment
        self._described: set[str] = set()
        self.sha256: str | None = None
        self._best = _best_score(job.out)

    def prepare(self) -> None:
        """Exports the policy ahead of the first save, which is left to raise any other error."""
        with contextlib.suppress(Exception):
            _ = self._fixed_files

    def save(self, params_bytes: bytes) -> None:
        if (digest := sha256(params_bytes)) != self.sha256:
            self._write("policy", params_bytes)
            self.sha256 = digest

    def fall_back_to_best(self) -> float | None:
        """Makes `best` the run's policy, and returns its score. It does nothing if `best` is damaged."""
        if (params := policy_files.read_params_if_intact(self._job.out / "best")) is None:
            return None
        self.save(params)
        return self._best

    def set_best_aside(self) -> str | None:
        """Starts the contest for `best` again. Returns the new name of the old folder, if there is one."""
        self._best, out = -math.inf, self._job.out
        if not (out / "best").exists():
            return None
        places = (out / f"best-{number}" for number in itertools.count(1))
        return (out / "best").rename(next(each for each in places if not os.path.lexists(each))).name

    def offer_best(self, params_bytes: bytes, eval_return: float, env_steps: int, updates: int) -> None:
        """Saves to `best` if the score is the highest yet. A tie goes to the later, longer-trained policy."""
        if eval_return >= self._best:
            self._write("best", params_bytes)
            BestScore(eval_return=eval_return, env_steps=env_steps, updates=updates).write(
                self._job.out / "best"
            )
            self._best = eval_return

    def _write(self, name: str, params_bytes: bytes) -> None:
        folder, (description, exports) = self._job.out / name, self._fixed_files
        folder.mkdir(exist_ok=True)
        policy_files.write_params(folder, named_leaves(self._experiment.params.from_bytes(params_bytes)))
        if name in self._described and (folder / description.FILE).exists():
            return
        for file, data in exports.items():
            file_io.write(folder / file, data)
        description.write(folder)  # It comes after the others, since it marks the folder as a policy.
        # Before a resume, the agent's code may have been one that could be exported.
        for stale in set(policy_files.EXPORTS.values()) - exports.keys():
            (folder / stale).unlink(missing_ok=True)
        self._described.add(name)

    def _export(self) -> tuple[dict[str, bytes], str | None]:
        """The exported functions by their files' names, or else the error that prevents them."""
        try:
            return {
                file: bytes(self._experiment.exported_policy(greedy=mode == "greedy").serialize())
                for mode, file in policy_files.EXPORTS.items()
            }, None
        except Exception as error:
            say(
                f"JAX cannot export this policy ({one_line(error)}). Its parameters are saved all the same. "
                "To use them, give the agent again, with --agent or agent=."
            )
            return {}, one_line(error)

    @functools.cached_property
    def _fixed_files(self) -> tuple[PolicyDescription, dict[str, bytes]]:
        """`policy.json` and the exported functions, which stay the same for the whole run."""
        job, experiment = self._job, self._experiment
        carry, (exports, error) = jax.tree.leaves(experiment.carry_shapes), self._export()
        description = PolicyDescription(
            agent=job.agent_name,
            config=json.loads(json.dumps(dataclasses.asdict(job.config), default=str)),
            **job.env.describe_spaces(),
            rules=job.env.rules_in_effect._asdict(),
            joint_actions=job.env.joint_actions,
            goal_functions=job.env.goals.functions,
            has_env=job.env.make_env is not None,
            has_dataset=job.has_dataset,
            add_normaliser=bool(job.run.add_normaliser),
            seed=job.run.seed,
            params=list(named_leaves(experiment.params.shapes)),
            carry=[CarryArray(shape=leaf.shape[1:], dtype=leaf.dtype.name) for leaf in carry],
            carry_is_noise=bool(experiment.agent.policy.carry_is_noise),
            export_error=error,
            files={name: sha256(data) for name, data in exports.items()},
        )
        return description, exports


def ensure_policy(job: Job, experiment: Experiment, saved: Path, result: Result) -> Result:
    """Returns the run's result, corrected if the policy that it described could not be had again."""
    if policy_files.read_params_if_intact(job.out / "policy") is not None:
        return result
    # A run that ended at `stop_at_return` kept the parameters that were evaluated, which `best` has too.
    params, source = policy_files.read_params_if_intact(job.out / "best"), "best"
    if params is None or sha256(params) != result.params_sha256:
        shapes = jax.eval_shape(trees.without_weak_types, experiment.state_shapes)
        published = jax.jit(experiment.agent.publish)(checkpoint.read_state(saved, shapes))
        params, source = experiment.params.to_bytes(published), f"checkpoint {saved.name}"
    writer = PolicyWriter(job, experiment)
    with run_folder.writing(job.out):
        writer.save(params)
        if writer.sha256 != result.params_sha256:
            result = dataclasses.replace(result, params_sha256=writer.sha256, eval_return=None)
            write_result(result)
    say(f"The policy was missing or damaged, and has been rebuilt from {source}.")
    return result
