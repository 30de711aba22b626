"""Writes a run's `policy` and `best` folders."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math

import jax

from repertory.core.acting.export import export_policy
from repertory.core.errors import UsageError
from repertory.core.run.experiment import Experiment
from repertory.core.storage import file_io
from repertory.core.storage.trees import named_leaves
from repertory.launch.job.job import Job
from repertory.launch.policies.saved_policy import FORMAT


class PolicyWriter:
    """After the first save, only the file of parameters is replaced, so a folder is valid at every moment.

    Attributes:
        sha256: the SHA-256 of the parameters in `policy`, once they have been saved.
    """

    def __init__(self, job: Job, experiment: Experiment) -> None:
        self._job, self._experiment = job, experiment
        self._described: set[str] = set()
        self.sha256: str | None = None
        self._best = -math.inf
        with contextlib.suppress(UsageError, KeyError):
            self._best = file_io.read_json(job.out / "best/score.json", FORMAT)["eval_return"]

    def prepare(self) -> None:
        """Exports the policy ahead of the first save. If that fails, the save itself will raise the error."""
        with contextlib.suppress(Exception):
            _ = self._files

    def save(self, params_bytes: bytes) -> None:
        if (digest := hashlib.sha256(params_bytes).hexdigest()) != self.sha256:
            self._write("policy", params_bytes)
            self.sha256 = digest

    def offer_best(self, params_bytes: bytes, eval_return: float, env_steps: int, updates: int) -> None:
        """Saves to `best` if the score is the highest yet. A tie goes to the later, longer-trained policy."""
        if eval_return >= self._best:
            self._write("best", params_bytes)
            score = {"format": FORMAT, "eval_return": eval_return, "env_steps": env_steps, "updates": updates}
            file_io.write_json(self._job.out / "best/score.json", score)
            self._best = eval_return

    def _write(self, name: str, params_bytes: bytes) -> None:
        folder = self._job.out / name
        files = {} if name in self._described else self._files
        folder.mkdir(exist_ok=True)
        params = named_leaves(self._experiment.params.from_bytes(params_bytes))
        file_io.write_arrays(folder / "params.safetensors", params)
        for file, data in files.items():
            file_io.write(folder / file, data)
        self._described.add(name)

    @functools.cached_property
    def _files(self) -> dict[str, bytes]:
        """The files that never change. `policy.json` is last, since it marks a folder as a policy."""
        job, experiment, files = self._job, self._experiment, {}
        carry = experiment.carry_shapes
        for mode in ("greedy", "sample"):
            shapes = experiment.params.shapes, carry, experiment.task.observation
            program = export_policy(experiment.agent.policy, *shapes, greedy=mode == "greedy")
            files[f"{mode}.jaxexport"] = bytes(program.serialize())
        description = {
            "format": FORMAT,
            "agent": job.agent_name,
            "config": dataclasses.asdict(job.config),
            **job.env.describe_spaces(),
            "params": list(named_leaves(experiment.params.shapes)),
            "carry": [{"shape": leaf.shape[1:], "dtype": leaf.dtype.name} for leaf in jax.tree.leaves(carry)],
        }
        return {**files, "policy.json": json.dumps(description, indent=2, default=str).encode() + b"\n"}
