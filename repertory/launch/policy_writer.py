"""Writes a run's `policy` folder."""

import dataclasses
import hashlib
import json

import jax

from repertory.core import spaces, storage
from repertory.core.experiment import Experiment
from repertory.core.export import export_policy
from repertory.core.messages import named_leaves
from repertory.launch.job import Job
from repertory.launch.policy import FORMAT


class PolicyWriter:
    """Only the parameters' file changes during a run, so the folder is whole at every moment."""

    def __init__(self, job: Job, experiment: Experiment) -> None:
        self._job, self._experiment, self._folder = job, experiment, job.out / "policy"
        self.sha256: str | None = None

    def save(self, payload: bytes) -> None:
        digest = hashlib.sha256(payload).hexdigest()
        if digest == self.sha256:
            return
        self._folder.mkdir(exist_ok=True)
        params = named_leaves(self._experiment.params.from_bytes(payload))
        storage.write_arrays(self._folder / "params.safetensors", params)
        if self.sha256 is None:
            self._describe(list(params))
        self.sha256 = digest

    def _describe(self, names: list[str]) -> None:
        job, experiment = self._job, self._experiment
        carry = experiment.blank_carry(1)
        for mode in ("greedy", "sample"):
            shapes = experiment.params.shapes, carry, experiment.task.observation
            program = export_policy(experiment.agent.policy, *shapes, greedy=mode == "greedy")
            storage.write(self._folder / f"{mode}.jaxexport", bytes(program.serialize()))
        description = {
            "format": FORMAT,
            "agent": job.agent_name,
            "config": json.loads(json.dumps(dataclasses.asdict(job.config), default=str)),
            "observation_space": spaces.to_json(job.env.observation_space),
            "action_space": spaces.to_json(job.env.action_space),
            "takes_mask": job.env.make_env.masked,
            "params": names,
            "carry": [{"shape": leaf.shape[1:], "dtype": leaf.dtype.name} for leaf in jax.tree.leaves(carry)],
        }
        storage.write_json(self._folder / "policy.json", description)
