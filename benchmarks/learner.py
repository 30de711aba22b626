"""The learner against its bare update, on whatever devices JAX finds. It needs no Reverb.

    python benchmarks/learner.py [--precision bfloat16] [--devices N] [--seconds 5]
    python benchmarks/learner.py --end-to-end [--only AGENT...]

The first times the real learner's loop on a full prioritised replay in memory: it samples, transfers,
updates, returns priorities and publishes. The bare update is the same call on a batch that stays on the
device. The second checks whole runs of every agent: see end_to_end.py.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import end_to_end
import jax
from runs import print_row
from tasks import noise_frames

from repertory.data.replay.in_memory import MemoryClient, MemoryServer
from repertory.job.experiment import Experiment
from repertory.loops import fused_update
from repertory.loops.actor import Rollout
from repertory.loops.learner import Learner
from repertory.runtime.devices import Devices
from repertory.runtime.nodes import Node
from repertory.store.checkpoint import StartPoint
from repertory.workflows import preflight

CASES = {
    "MLP: sac, 2x256, batch 256": ("sac", "Pendulum-v1", {"hidden": [256, 256], "batch": 256}),
    "CNN: dqn, Nature, 4x84x84, batch 32": ("dqn", noise_frames, {"hidden": [512], "batch": 32, "pack": 8}),
}


def learner_on_full_replay(experiment: Experiment) -> Learner:
    client, learner = (
        MemoryClient(MemoryServer(experiment.table, 0)),
        Learner(experiment, lambda row: None, StartPoint()),
    )
    rollout, params = Rollout(experiment.actor_setup, Node("actor")), experiment.params.zeros()
    while client.status().inserted < experiment.table.size:
        client.insert(rollout.gather(params, 0), 1.0)
    learner.connect(client)
    return learner


def rates(experiment: Experiment, seconds: float) -> tuple[float, float]:
    """Medians of three turns each."""
    learner, devices = learner_on_full_replay(experiment), Devices(experiment.devices, experiment.batches)
    state = jax.tree.map(jax.numpy.copy, learner.state)
    inputs = jax.device_put(fused_update.blank_inputs(experiment, {}).on(devices))
    update = fused_update.compile_updates(experiment, devices, state, inputs, donate=True).ready()

    def bare() -> Any:
        nonlocal state
        state, outputs = update(state, inputs)
        return outputs

    def whole() -> Any:
        learner.step()
        return learner.state

    def rate(call: Any) -> float:
        jax.block_until_ready([call(), call()][-1])
        calls, began, results = 0, time.perf_counter(), [None]
        while time.perf_counter() - began < seconds:
            calls, results = calls + 1, [results[-1], call()]
            if call is bare:  # As in the learner, one call waits behind the one that runs.
                jax.block_until_ready(results[0])
        jax.block_until_ready(results[-1])
        return calls * experiment.plan.pack / (time.perf_counter() - began)

    turns = [(rate(whole), rate(bare)) for _ in range(3)]
    return statistics.median(each[0] for each in turns), statistics.median(each[1] for each in turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--devices", type=int)
    parser.add_argument("--seconds", type=float, default=5.0)
    parser.add_argument("--end-to-end", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="AGENT", help="with --end-to-end, the agents to check")
    options = parser.parse_args()
    if options.end_to_end:
        flags = ["--precision", options.precision, *["--devices", options.devices] * bool(options.devices)]
        sys.exit(not end_to_end.check_all(options.only, flags, options.seconds))
    used = jax.local_devices()[: options.devices]
    print(f"jax {jax.__version__}, {len(used)} x {used[0].device_kind}, {options.precision}\n")
    print_row("network", "the learner's loop, updates/s", "bare", "share")
    print_row(*["---"] * 4)
    for name, (agent, env, own) in CASES.items():
        config = {"prioritised": True, "replay_ratio": None, "capacity": 4_096, **own}
        flags = {
            "launcher": "inline",
            "steps": 10**9,
            "precision": options.precision,
            "devices": options.devices,
        }
        _, experiment, _ = preflight.prepare(agent, env, Path(), [({**flags, "agent": config}, "")], print)
        whole, bare = rates(experiment, options.seconds)
        print_row(name, f"{whole:,.1f}", f"{bare:,.1f}", f"{whole / bare:.0%}")


if __name__ == "__main__":
    main()
