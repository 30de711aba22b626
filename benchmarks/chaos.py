"""Seeded random kills and freezes over every node of a run, which must still solve CartPole.

    python benchmarks/chaos.py dqn [--faults 50] [--seed 0]
    python benchmarks/chaos.py ppo

Faults are spread over the run's steps, so nodes may be hit while another is still coming back. One in
five is aimed at the learner or replay in the middle of a save. Exits 1 if any check fails.
"""

import argparse
import collections
import contextlib
import itertools
import json
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from runs import repertory

from repertory.core.storage import checkpoint
from repertory.launch.records import json_lines

STEPS = {"dqn": 100_000, "ppo": 300_000}
INTERVAL, STALL, PATIENCE = 1.0, 3.0, 120.0


class Run:
    """Watches a run from outside: its processes, its saves and its progress."""

    def __init__(self, agent: str, seed: int, out: Path) -> None:
        words = ["train", agent, "CartPole-v1", "--steps", STEPS[agent], "--seed", seed, "--out", out]
        words += ["--actors", 2, "--replay-process", "--checkpoint-every", INTERVAL, "--stall-timeout", STALL]
        command = [sys.executable, "-m", "repertory", *map(str, words), "--max-restarts", "1000"]
        with open(out.with_name("stderr"), "w") as log:
            self.launcher = psutil.Popen(command, stderr=log)
        self.out, self.family, self.hit = out, set(), set()
        self._verified: set[Path] = set()
        self.corrupt: list[str] = []
        self.longest_save, self._saving_since = 0.0, None

    def wait(self, condition: Callable[[], Any]) -> bool:
        """False if the run ends first."""
        deadline, swept = time.monotonic() + PATIENCE, 0.0
        while not condition():
            if self.launcher.poll() is not None:
                return False
            if time.monotonic() > deadline:
                self.launcher.kill()
                sys.exit(f"The run hung.\n{self.out.with_name('stderr').read_text()[-2000:]}")
            if time.monotonic() - swept > 0.3:
                swept = time.monotonic()
                self._sweep()
            self.is_saving()
            time.sleep(0.01)
        return True

    def is_saving(self) -> bool:
        """An old checkpoint that is being deleted has a temporary name too, and does not count."""
        newest = max((int(path.name) for path in checkpoint.folders(self.out / "checkpoints")), default=0)
        saving, now = (self.out / f"checkpoints/.partial-{newest + 1:06d}").exists(), time.monotonic()
        if not saving and self._saving_since and self._saving_since[1] < newest:
            self.longest_save = max(self.longest_save, now - self._saving_since[0])
        self._saving_since = (self._saving_since or (now, newest)) if saving else None
        return saving

    def env_steps(self) -> int:
        with (
            contextlib.suppress(OSError, ValueError, IndexError),
            open(self.out / "metrics.jsonl", "rb") as file,
        ):
            file.seek(max(0, file.seek(0, 2) - 2000))
            return json.loads(file.read().splitlines()[-1])["env_steps"]
        return 0

    def process(self, role: str, index: int) -> psutil.Process | None:
        """That node's process, unless it has been hit and is yet to be replaced."""
        listed = json.loads((self.out / "nodes.json").read_text())
        pid = next(node["pid"] for node in listed if (node["role"], node["index"]) == (role, index))
        found = [child for child in self.launcher.children() if child.pid == pid and child not in self.hit]
        return found[0] if found else None

    def _sweep(self) -> None:
        with contextlib.suppress(psutil.Error):
            self.family.update(self.launcher.children(recursive=True))
        for folder in set(checkpoint.folders(self.out / "checkpoints")) - self._verified:
            self._verified.add(folder)
            try:
                checkpoint.verify(folder)
            except checkpoint.Damaged as damage:
                if folder.exists():
                    self.corrupt.append(f"{folder.name}: {damage}")


def longest_loss(out: Path) -> float:
    """The most seconds of learning that one return to a checkpoint threw away."""
    restarts = [
        row["seconds"]
        for row in json_lines.read(out / "history.jsonl")
        if row["node"] in ("learner", "replay")
    ]
    lost = [row["seconds"] for row in json_lines.read(out / "logs/abandoned-metrics.jsonl")]
    stretches = [
        [each for each in lost if a < each <= b] for a, b in zip([0, *restarts], restarts, strict=False)
    ]
    return max((each[-1] - each[0] for each in stretches if each), default=0.0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("agent", choices=STEPS)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the run here")
    options = parser.parse_args()
    dice, dealt = random.Random(options.seed), collections.Counter()
    nodes = [("learner", 0), ("replay", 0), ("actor", 0), ("actor", 1), ("evaluator", 0)]
    with tempfile.TemporaryDirectory() as scratch:
        out = (options.out or Path(scratch)) / "run"
        out.parent.mkdir(parents=True, exist_ok=True)
        run, in_saves = Run(options.agent, options.seed, out), 0
        for fault in range(options.faults):
            aimed, freeze = fault % 5 == 2, dice.random() < 0.3
            node, mark = (
                dice.choice(nodes[:2] if aimed else nodes),
                0.85 * STEPS[options.agent] * (fault + 1) / options.faults,
            )
            if not run.wait(lambda mark=mark, node=node: run.env_steps() >= mark and run.process(*node)):
                break
            if aimed and not run.wait(run.is_saving):
                break
            while not (victim := run.process(*node)):
                run.wait(lambda node=node: run.process(*node))
            victim.send_signal(signal.SIGSTOP if freeze else signal.SIGKILL)
            in_saves += run.is_saving()
            run.hit.add(victim)
            dealt[f"{node[0]} {'frozen' if freeze else 'killed'}"] += 1
        run.wait(lambda: False)
        time.sleep(1)
        result, rows = (
            json.loads((out / "result.json").read_text()),
            list(json_lines.read(out / "metrics.jsonl")),
        )
        orphans = [each for each in run.family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
        score, lost = json.loads(repertory("eval", out, "--json"))["mean_return"], longest_loss(out)
    faults, allowed = sum(dealt.values()), INTERVAL + run.longest_save
    forwards = all(
        a[name] <= b[name] for a, b in itertools.pairwise(rows) for name in ("env_steps", "updates")
    )
    checks = {
        f"{faults} faults, {in_saves} in a save: {dict(sorted(dealt.items()))}": faults == options.faults,
        "{status} in {seconds:.0f} s, with {restarts} restarts".format(**result): run.launcher.wait() == 0,
        f"{len(orphans)} orphans of {len(run.family)} processes": not orphans,
        f"{len(run.corrupt)} corrupt checkpoints {run.corrupt}": not run.corrupt,
        f"at most {lost:.1f} s lost; an interval and the longest save are {allowed:.1f} s": lost <= allowed,
        "metrics never run backwards": forwards,
        f"return {score:.1f} over 100 episodes": score >= 475,
    }
    for line, passed in checks.items():
        print("ok    " if passed else "FAILED", line)
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
