"""The seconds and the peak memory of `repertory report`, for runs with many lines of metrics.

python benchmarks/report_load.py
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import print_row, repertory

from repertory.runtime import file_io


def lengthen(out: Path, rows: list[dict[str, float]], lines: int) -> None:
    """Repeats a real run's rows, with counts that rise and values that differ."""
    dice = random.Random(0)
    with open(out / "metrics.jsonl", "w") as file:
        for line in range(lines):
            row = {name: value * dice.random() for name, value in rows[line % len(rows)].items()}
            row.update(env_steps=1000 * line, updates=line, seconds=line / 2)
            row.update({"eval_env_steps": 1000 * line, "eval_updates": line} if "eval_return" in row else {})
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    print_row("lines", "file", "seconds", "peak memory")
    print_row(*["---"] * 4)
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch)
        repertory("train", "ppo", "CartPole-v1", "--steps", 50_000, "--launcher", "inline", "--out", run)
        real_rows = list(file_io.read_json_lines(run / "metrics.jsonl"))
        for count in (100_000, 1_000_000):
            lengthen(run, real_rows, count)
            began = time.perf_counter()
            command = [sys.executable, "-m", "repertory", "report", run]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                sys.exit("The report failed.")
            size, seconds = (run / "metrics.jsonl").stat().st_size / 1e6, time.perf_counter() - began
            print_row(f"{count:,}", f"{size:.0f} MB", f"{seconds:.1f}", f"{usage.ru_maxrss / 1e3:.0f} MB")
