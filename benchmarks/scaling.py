"""How a run scales: with actors, with compiled seeds, with replay's size, and on one replay server.

python benchmarks/scaling.py [actors] [seeds] [size] [server]
"""

import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from measuring import resident_sizes
from runs import print_row, repertory

from repertory.data.replay import saved_replay
from repertory.data.replay.in_memory import MemoryClient, MemoryServer
from repertory.data.replay.service import Table
from repertory.job.experiment import Experiment
from repertory.launch.registry import LAUNCHERS
from repertory.loops.learner import Learner
from repertory.runtime import cleanup, file_io
from repertory.settings import settings_file
from repertory.store.checkpoint import StartPoint
from repertory.workflows import preflight

if LAUNCHERS["launchpad"].is_installed():  # `size` and `server` need Reverb.
    from repertory.data.replay import reverb_extension, reverb_service

HERE = Path(__file__).parent


def _rate(count: int, flags: list[object]) -> float:
    """The rate is that of the run's last two fifths, by when every actor has started."""
    with tempfile.TemporaryDirectory() as out:
        flags = [*flags, "--actors", count, "--steps", 3_000 * count, "--eval-episodes", 0]
        flags += ["--env-kwargs", '{"seconds": 0.005}']
        repertory("train", "impala", f"{HERE / 'tasks.py'}:paced_cartpole", "--out", out, *flags)
        logged = file_io.read_json_lines(Path(out, "metrics.jsonl"))
        rows = [row for row in logged if 1_800 <= row["env_steps"] / count < 3_000]
    return np.polyfit(*([row[name] for row in rows] for name in ("seconds", "env_steps")), 1)[0]


def actors() -> None:
    """Steps a second, and their share of that many times the rate of one actor."""
    ways = {
        "processes": ["--launcher", "processes", "--envs-per-actor", 2],
        "inference in the learner": ["--inference", "learner", "--envs-per-actor", 2],
        "the same with 8 environments an actor": ["--inference", "learner", "--envs-per-actor", 8],
    }
    if LAUNCHERS["launchpad"].is_installed():
        ways["launchpad"] = ["--launcher", "launchpad", "--envs-per-actor", 2]
    print_row("", "1 actor", "16 actors", "share of linear")
    for name, flags in ways.items():
        one, many = _rate(1, flags), _rate(16, flags)
        print_row(name, f"{one:,.0f}", f"{many:,.0f}", f"{many / one / 16:.1%}")


def _memory_while_training(agent: str, steps: int, count: int) -> list[float]:
    """Gigabytes that a compiled sweep's processes hold, five times a second from its first metrics on."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "repertory", "sweep", agent, "gymnax/CartPole-v1", "--out", out]
        command += ["--seeds", str(count), "--steps", str(steps), "--eval-episodes", "0"]
        process, sizes = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), []
        while process.poll() is None:
            has_begun = any(file.stat().st_size for file in Path(out).glob("*/metrics.jsonl"))
            if has_begun and not any(Path(out).glob("*/result.json")):
                with contextlib.suppress(psutil.Error):
                    sizes.append(sum(resident_sizes(process).values()))
            time.sleep(0.2)
        if process.returncode:
            sys.exit(f"{command} failed.")
    return [size / 1e9 for size in sizes]


def seeds() -> None:
    """The memory of a compiled sweep: the median of each third of its run."""
    print_row("agent", "seeds", "GB in the first third", "the second", "the last")
    for agent, steps, count in [("ppo", 2_000_000, 1), *(("dqn", 30_000, count) for count in (1, 4, 16))]:
        thirds = np.array_split(_memory_while_training(agent, steps, count), 3)
        print_row(agent, count, *(f"{np.median(third):.2f}" for third in thirds))


def _experiment(agent: str, env: str, capacity: int, **flags: Any) -> Experiment:
    flags = {"steps": 10**9, "agent.capacity": capacity, "agent.replay_ratio": None, **flags}
    layers = [settings_file.as_layer(HERE / f"workloads/{agent}.toml"), (flags, "")]
    return preflight.prepare(agent, env, Path(), layers, lambda notice: None)[1]


def _fill(client: Any, experiment: Experiment, count: int) -> None:
    """With random numbers, which Reverb cannot compress."""
    random, rounds_of = np.random.default_rng(0), saved_replay.block_size(experiment.items.item_bytes)
    for start in range(0, count, rounds_of):
        items = experiment.items.empty(min(rounds_of, count - start))
        for field in experiment.items.chunk(items)[:4]:
            if field.dtype.kind == "f":
                field[...] = random.normal(size=field.shape)
        client.insert(items, 1.0)
        assert client.flush(60)


def _serve(table: Table, folder: str) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(reverb_service.serve(table, folder, f"{folder}/scratch").stop)
        time.sleep(3600)


@contextlib.contextmanager
def _server_in_own_process(table: Table) -> Iterator[tuple[Any, psutil.Process]]:
    """A client, and the process that serves it."""
    with cleanup.private_folder() as folder:
        path = reverb_extension.path_in(folder)
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(table, folder))
        process.start()
        try:
            while not Path(path).exists():
                time.sleep(0.1)
            with contextlib.closing(reverb_service.ReverbClient(path)) as client:
                yield client, psutil.Process(process.pid)
        finally:
            process.kill()


def size() -> None:
    """The prioritised DQN workload's learner, on a full replay. The sizes take turns, a second at a time."""
    print_row("replay", "updates/s at 100,000 steps", "at 1,000,000", "ratio")
    for kind in "Reverb", "memory":
        with contextlib.ExitStack() as stack:
            learners = []
            for capacity in 100_000, 1_000_000:
                experiment = _experiment("dqn", "CartPole-v1", capacity, **{"agent.prioritised": True})
                client: Any = MemoryClient(MemoryServer(experiment.table, 0))
                if kind == "Reverb":
                    folder = stack.enter_context(cleanup.private_folder())
                    stack.callback(reverb_service.serve(experiment.table, folder, f"{folder}/scratch").stop)
                    client = stack.enter_context(
                        contextlib.closing(reverb_service.ReverbClient(reverb_extension.path_in(folder)))
                    )
                _fill(client, experiment, experiment.table.size)
                learners.append(Learner(experiment, lambda row: None, StartPoint()))
                learners[-1].connect(client)
            turns = [[_update_rate(learner) for learner in learners] for _ in range(7)]
        small, large = map(statistics.median, zip(*turns, strict=True))
        print_row(kind, f"{small:,.0f}", f"{large:,.0f}", f"{statistics.median(b / a for a, b in turns):.2f}")


def _update_rate(learner: Learner) -> float:
    for _ in range(3):
        learner.step()
    began, before = time.perf_counter(), learner.run_metrics.updates
    while time.perf_counter() - began < 1:
        learner.step()
    return (learner.run_metrics.updates - before) / (time.perf_counter() - began)


def server() -> None:
    """What the server's process spends on HalfCheetah's transitions of 168 bytes, at the default pack."""
    experiment = _experiment("sac", "HalfCheetah-v5", 500_000)
    steps, items = experiment.plan.advance, experiment.table.size
    with _server_in_own_process(experiment.table) as (client, process):

        def cost(work: Callable[[], Any], times: int) -> float:
            before = sum(process.cpu_times()[:2])
            for _ in range(times):
                work()
            return (sum(process.cpu_times()[:2]) - before) / times

        def actor_write() -> None:
            client.status()
            client.post(bytes(200))
            _fill(client, experiment, 8)

        empty = process.memory_info().rss
        _fill(client, experiment, items)
        print(f"Memory: {(process.memory_info().rss - empty) / items / steps:.0f} bytes a transition.")
        write, read = cost(actor_write, 1_000) / 8, cost(lambda: client.sample(256), 50) / 256
        client.publish(experiment.params.to_bytes(experiment.params.zeros()))
        fetch = cost(client.latest, 500)
    print(f"CPU: {1e6 * write:.0f} us to write an item, its share of the actor's other calls included;")
    print(f"{1e6 * read:.0f} us to read one over gRPC; {1e6 * fetch:.0f} us to send the parameters.")
    for rate in 200, 10_000:
        # At worst, an actor finds new parameters before each write.
        actors = 1 / (rate / steps * (write + fetch / 8))
        print(f"One core feeds {actors:,.0f} actors of 8 environments at {rate:,} steps/s each.")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["actors", "seeds", "size", "server"]:
        {"actors": actors, "seeds": seeds, "size": size, "server": server}[name]()
