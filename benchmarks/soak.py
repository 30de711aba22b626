"""Memory, threads, descriptors and disk over a long run of prioritised DQN, once its replay is full.

    python benchmarks/soak.py [--minutes 20]

Compares the medians of the second and the last fifth of the time. Exits 1 if anything has grown.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from runs import print_row

from repertory.runtime import file_io

ENV, CAPACITY = f"{Path(__file__).with_name('tasks.py')}:paced_cartpole", 20_000
SLACK = {"MB": 0.03, "threads": 0.1, "descriptors": 0.1, "disk MB": 0.1}  # gRPC's threads come and go.


def sample(launcher: int, out: Path) -> dict[tuple[str, str], float]:
    nodes = [node for node in json.loads((out / "nodes.json").read_text()) if node["role"] != "replay"]
    found = {}
    for name, pid in [
        ("launcher", launcher),
        *((f"{each['role']} {each['index']}", each["pid"]) for each in nodes),
    ]:
        process = psutil.Process(pid)
        found[name, "MB"] = process.memory_info().rss / 1e6
        found[name, "threads"], found[name, "descriptors"] = process.num_threads(), process.num_fds()
    disk = subprocess.run(["du", "-sk", out / "checkpoints"], capture_output=True, text=True).stdout
    return {**found, ("checkpoints", "disk MB"): int(disk.split()[0]) / 1e3}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    seconds, samples = 60 * parser.parse_args().minutes, []
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        words = ["dqn", ENV, "--steps", 10**9, "--agent.capacity", CAPACITY, "--out", out]
        words += ["--checkpoint-every", 15, "--eval-every", 50_000, "--agent.hidden", "64,64"]
        command = [sys.executable, "-m", "repertory", "train", *map(str, words)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
            try:
                while run.poll() is None and not any(
                    r["env_steps"] > CAPACITY for r in file_io.read_json_lines(out / "metrics.jsonl")
                ):
                    time.sleep(1)
                for _ in range(100):
                    time.sleep(seconds / 100)
                    samples.append(sample(run.pid, out))
            finally:
                run.terminate()
        result = json.loads((out / "result.json").read_text())
    print("{env_steps:,} steps, {updates:,} updates, {restarts} restarts\n".format(**result))
    print_row("process", "measure", "second fifth", "last fifth")
    print_row(*["---"] * 4)
    grown = result["restarts"] > 0
    for key in samples[0]:
        early, late = (
            statistics.median(each[key] for each in part) for part in (samples[20:40], samples[80:])
        )
        grown |= late > early * (1 + SLACK[key[1]])
        print_row(*key, f"{early:.4g}", f"{late:.4g}")
    return int(grown)


if __name__ == "__main__":
    sys.exit(main())
