"""Seeded random faults in a run, which must still solve CartPole.

    python benchmarks/chaos.py dqn [--faults 300] [--seed 0]
    python benchmarks/chaos.py ppo [--launcher launchpad|processes|inference]

Most faults kill or freeze a node. They are spread over the run's steps, so nodes may be hit while another
is still coming back, and one in five is aimed at the learner or replay in the middle of a save. Of every
twenty, one is SIGHUP, one fills the disk for a while, and one kills the launcher. After SIGHUP or that kill
the run is resumed. The disk is a small tmpfs in a mount namespace, so this needs Linux and `unshare`.
Exits 1 if any check fails.
"""

import argparse
import collections
import contextlib
import itertools
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from runs import repertory

from repertory.runtime import file_io
from repertory.store import checkpoint

# For each hundred faults, so that the run is long enough to take them all.
STEPS = {"dqn": 100_000, "ppo": 400_000}
INTERVAL, STALL, PATIENCE = 1.0, 3.0, 120.0
DISK_MEGABYTES, FULL_SECONDS = 200, 3.0
IN_NAMESPACE = "REPERTORY_CHAOS_NAMESPACE"
LAUNCHER_FLAGS = {
    "launchpad": ["--replay-process"],
    "processes": ["--launcher", "processes"],
    "inference": ["--launcher", "processes", "--inference", "learner"],
}
NODES = [("learner", 0), ("replay", 0), ("actor", 0), ("actor", 1), ("evaluator", 0)]


class Run:
    """Watches a run from outside: its processes, its saves and its progress."""

    def __init__(self, agent: str, steps: int, seed: int, out: Path, log: Path, flags: list[str]) -> None:
        words = ["train", agent, "CartPole-v1", "--steps", steps, "--seed", seed, "--out", out]
        words += ["--actors", 2, *flags, "--checkpoint-every", INTERVAL, "--stall-timeout", STALL]
        self.out, self.log, self.family, self.hit = out, log, set(), set()
        self.unsaved_hang_ups: list[str] = []
        self.start(*words, "--max-restarts", 1000)
        self._verified: set[Path] = set()
        self.corrupt: list[str] = []
        self.longest_save, self._saving_since = 0.0, None

    def start(self, *words: object) -> None:
        with open(self.log, "a") as log:
            self.launcher = psutil.Popen([sys.executable, "-m", "repertory", *map(str, words)], stderr=log)

    def hit_node(self, node: tuple[str, int], freeze: bool) -> None:
        while not (victim := self.process(*node)):
            if not self.wait(lambda: self.process(*node)):
                return
        victim.send_signal(signal.SIGSTOP if freeze else signal.SIGKILL)
        self.hit.add(victim)

    def end_launcher_and_resume(self, number: int) -> None:
        """SIGHUP must save all that was learned. It waits for a sound run, since a frozen learner cannot."""
        if number == signal.SIGHUP:
            self.wait(lambda: all(self.process(*node) for node in NODES))
            before = self.newest_checkpoint()
            self.wait(lambda: self.newest_checkpoint() > before + 1)
        if self.launcher.poll() is not None:
            return
        self._sweep()
        self.launcher.send_signal(number)
        self.wait(lambda: False)
        if number == signal.SIGHUP:
            saved = checkpoint.verify(checkpoint.folders(self.out / "checkpoints")[-1]).updates
            learned = json.loads((self.out / "result.json").read_text())["updates"]
            if (self.launcher.wait(), saved) != (128 + number, learned):
                self.unsaved_hang_ups.append(f"exit {self.launcher.wait()}, {saved} of {learned} updates")
        self.start("resume", self.out)

    def fill_disk(self) -> None:
        """Keeps the disk full, also of whatever room the run frees, for a few intervals between saves."""
        filler, until = self.out.with_name("filler"), time.monotonic() + FULL_SECONDS

        def fill() -> bool:
            with contextlib.suppress(OSError), open(filler, "ab", buffering=0) as file:
                while file.write(bytes(2**20)):
                    pass
            return time.monotonic() > until

        self.wait(fill)
        filler.unlink()

    def newest_checkpoint(self) -> int:
        return max((int(path.name) for path in checkpoint.folders(self.out / "checkpoints")), default=0)

    def wait(self, condition: Callable[[], Any]) -> bool:
        """False if the run ends first."""
        deadline, swept = time.monotonic() + PATIENCE, 0.0
        while not condition():
            if self.launcher.poll() is not None:
                return False
            if time.monotonic() > deadline:
                self.launcher.kill()
                sys.exit(f"The run hung.\n{self.log.read_text()[-2000:]}")
            if time.monotonic() - swept > 0.3:
                swept = time.monotonic()
                self._sweep()
            self.is_saving()
            time.sleep(0.01)
        return True

    def is_saving(self) -> bool:
        """An old checkpoint that is being deleted has a temporary name too, and does not count."""
        newest = self.newest_checkpoint()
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


def losses(out: Path) -> list[tuple[float, float]]:
    """For each return to a checkpoint that threw learning away, when that learning began and ended."""
    returns = [
        row["seconds"]
        for row in file_io.read_json_lines(out / "history.jsonl")
        if row["event"] == "resume" or row["node"] in ("learner", "replay")
    ]
    lost = [row["seconds"] for row in file_io.read_json_lines(out / "logs/abandoned-metrics.jsonl")]
    stretches = [[each for each in lost if a < each <= b] for a, b in itertools.pairwise([0, *returns])]
    return [(each[0], each[-1]) for each in stretches if each]


def deal(run: Run, steps: int, faults: int, dice: random.Random) -> tuple[collections.Counter[str], int]:
    """Returns how many faults of each kind were dealt, and how many of them fell in a save."""
    dealt, in_saves = collections.Counter(), 0
    for fault in range(faults):
        aimed, freeze, mark = fault % 5 == 2, dice.random() < 0.3, 0.7 * steps * (fault + 1) / faults
        node = dice.choice(NODES[:2] if aimed else NODES)
        if not run.wait(lambda mark=mark, node=node: run.env_steps() >= mark and run.process(*node)):
            break
        if aimed and not run.wait(run.is_saving):
            break
        if fault % 20 == 9:
            run.end_launcher_and_resume(signal.SIGHUP)
            dealt["SIGHUP"] += 1
        elif fault % 20 == 19:
            run.end_launcher_and_resume(signal.SIGKILL)
            dealt["launcher killed"] += 1
        elif fault % 20 == 4:
            run.fill_disk()
            dealt["disk full"] += 1
        else:
            run.hit_node(node, freeze)
            in_saves += run.is_saving()
            dealt[f"{node[0]} {'frozen' if freeze else 'killed'}"] += 1
    return dealt, in_saves


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_MEGABYTES}m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("agent", choices=STEPS)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--launcher", choices=LAUNCHER_FLAGS, default="launchpad")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the run and its messages here")
    options = parser.parse_args()
    if not os.environ.get(IN_NAMESPACE):
        os.execvpe("unshare", ["unshare", "-rm", *sys.orig_argv], {**os.environ, IN_NAMESPACE: "1"})
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the run would inherit an ignored SIGHUP.
    with tempfile.TemporaryDirectory() as scratch, small_disk(Path(scratch, "disk")) as disk:
        out, kept = disk / "run", options.out or Path(scratch)
        kept.mkdir(parents=True, exist_ok=True)
        steps = STEPS[options.agent] * math.ceil(options.faults / 100)
        run = Run(options.agent, steps, options.seed, out, kept / "stderr", LAUNCHER_FLAGS[options.launcher])
        dealt, in_saves = deal(run, steps, options.faults, random.Random(options.seed))
        run.wait(lambda: False)
        time.sleep(1)
        out = shutil.copytree(out, kept / "run")
        result = json.loads((out / "result.json").read_text())
        rows = list(file_io.read_json_lines(out / "metrics.jsonl"))
        orphans = [each for each in run.family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
        score = json.loads(repertory("eval", out, "--json"))["mean_return"]
        lost = max((end - start for start, end in losses(out)), default=0.0)
        refusals = run.log.read_text().count("No space left on device")
    # Nothing can be saved while the disk is full.
    faults, allowed = (
        sum(dealt.values()),
        INTERVAL + run.longest_save + FULL_SECONDS * bool(dealt["disk full"]),
    )
    forwards = all(
        a[name] <= b[name] for a, b in itertools.pairwise(rows) for name in ("env_steps", "updates")
    )
    checks = {
        f"{faults} faults, {in_saves} in a save: {dict(sorted(dealt.items()))}": faults == options.faults,
        "{status} in {seconds:.0f} s, with {restarts} restarts".format(**result): run.launcher.wait() == 0,
        f"{len(orphans)} orphans of {len(run.family)} processes": not orphans,
        f"{len(run.corrupt)} corrupt checkpoints {run.corrupt}": not run.corrupt,
        f"{len(run.unsaved_hang_ups)} SIGHUPs lost work {run.unsaved_hang_ups}": not run.unsaved_hang_ups,
        f"the run reported a full disk {refusals} times": bool(refusals) == bool(dealt["disk full"]),
        f"at most {lost:.1f} s lost, where {allowed:.1f} s can pass between two saves": lost <= allowed,
        "metrics never run backwards": forwards,
        f"return {score:.1f} over 100 episodes": score >= 475,
    }
    for line, passed in checks.items():
        print("ok    " if passed else "FAILED", line)
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
