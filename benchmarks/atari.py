"""Rate and memory on ALE/Pong-v5, with the Nature CNN. Run it on an idle machine.

python benchmarks/atari.py
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from measuring import resident_sizes
from runs import print_row

RUNS = {
    "dqn": "--steps 2200 --agent.batch 32 --agent.replay-ratio 0.25 --agent.capacity 100000",
    "impala": "--steps 1000",
}


def main() -> None:
    print_row("agent", "steps/s", "updates/s", "peak memory of all processes")
    print_row(*["---"] * 4)
    for agent, flags in RUNS.items():
        with tempfile.TemporaryDirectory() as out:
            words = [agent, "ALE/Pong-v5", *flags.split(), "--agent.hidden", "512", "--envs-per-actor", "4"]
            command = [
                sys.executable,
                "-m",
                "repertory",
                "train",
                *words,
                "--eval-episodes",
                "0",
                "--out",
                out,
            ]
            run, peak = psutil.Popen(command, stderr=subprocess.PIPE, text=True), 0
            while run.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(resident_sizes(run).values()))
                time.sleep(0.5)
            if run.returncode:
                sys.exit(run.stderr.read())
            result = json.loads(Path(out, "result.json").read_text())
        rates = f"{result['steps_per_second']:.0f}", f"{result['updates_per_second']:.2g}"
        print_row(agent, *rates, f"{peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
