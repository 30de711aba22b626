"""What each speed trick gains: the same `repertory train` with the trick and without it, in turn.

    python benchmarks/tricks.py [--only TRICK...] [--rounds 3]

A trick is turned off in a copy of the package, so the change reaches every process of a run. A trick is worth
its code if it gains a tenth. Run this on an idle machine, and again with each new JAX.
"""

import argparse
import compileall
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measuring import FIRST, HERE, measure
from runs import print_row
from speed import UPDATES, train, workload

UNITS = {FIRST: "seconds to the first update", UPDATES: "updates/s"}
ATARI_DQN = (
    "--eval-episodes 0 --agent.warmup 200 --agent.batch 32 --agent.replay-ratio 0.25 --agent.hidden 512 "
    "--agent.capacity 10000"
)


class Trick(NamedTuple):
    """Writing `off` for `on` in `module` turns the trick off. `command` is the run to time."""

    module: str
    on: str
    off: str
    command: list[object]
    figure: str
    cold_cache: bool = False


TRICKS = {
    "narrow-linear": Trick(
        "core/networks.py",
        "_NARROW = 4",
        "_NARROW = 0",
        train("sac", "Pendulum-v1", 0, *workload("sac", 700), "--launcher", "processes"),
        UPDATES,
    ),
    "convolutions": Trick(
        "runtime/cpu_kernels.py",
        "return rewriting",
        "return function",
        train("dqn", "ALE/Pong-v5", 0, "--steps", 320, "--launcher", "inline", *ATARI_DQN.split()),
        UPDATES,
    ),
    "patches": Trick(
        "runtime/cpu_kernels.py",
        "_SMALL_PATCH = 64",
        "_SMALL_PATCH = 0",
        train("dqn", "gymnax/Breakout-MinAtar", 0, "--steps", 20_000, "--eval-episodes", 0),
        UPDATES,
    ),
    "pooling": Trick(
        "runtime/cpu_kernels.py",
        "_SMALL_WINDOW = 4",
        "_SMALL_WINDOW = 0",
        train(
            "impala", "ALE/Pong-v5", 0, "--steps", 2_560, "--eval-episodes", 0, "--agent.encoder", "resnet"
        ),
        UPDATES,
    ),
    "fork-server": Trick(
        "launch/supervision/fork_server.py",
        'sys.platform == "linux"',
        "False",
        train("ppo", "CartPole-v1", 0, "--steps", 4096, "--launcher", "processes"),
        FIRST,
    ),
    "background-compile": Trick(
        "runtime/xla.py",
        "pool.shutdown(wait=False)",
        "pool.shutdown(wait=True)",
        train("ppo", "CartPole-v1", 0, "--steps", 4096, "--launcher", "inline"),
        FIRST,
        cold_cache=True,
    ),
}


def copy_package(folder: Path, module: str, old: str, new: str) -> None:
    package = shutil.copytree(HERE.parent / "repertory", folder / "repertory")
    source = (package / module).read_text()
    if source.count(old) != 1:
        sys.exit(f"{module} must contain {old!r} exactly once.")
    (package / module).write_text(source.replace(old, new))
    compileall.compile_dir(package, quiet=1)


def compare(trick: Trick, rounds: int, scratch: Path) -> dict[str, list[float]]:
    """Each round's figure with the trick on and off. The two take turns to go first."""
    cache, figures = scratch / "cache", {"on": [], "off": []}

    def run(side: str) -> float:
        if trick.cold_cache:
            shutil.rmtree(cache, ignore_errors=True)
        return measure(["env", f"PYTHONPATH={scratch / side}", *trick.command], cache)[trick.figure]

    for side in figures:
        copy_package(scratch / side, trick.module, trick.on, getattr(trick, side))
    if trick.figure == FIRST and not trick.cold_cache:
        run("on")  # This fills the compilation cache.
    for turn in range(rounds):
        for side in sorted(figures, reverse=turn % 2 == 0):
            figures[side].append(run(side))
    return figures


def spread(numbers: list[float]) -> str:
    middle, low, high = (
        f"{each:,.0f}" if each >= 100 else f"{each:.3g}"
        for each in (statistics.median(numbers), min(numbers), max(numbers))
    )
    return f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=TRICKS, default=TRICKS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_row("trick", "figure", "on", "off", "speed-up")
    print_row(*["---"] * 5)
    for name in options.only:
        trick = TRICKS[name]
        with tempfile.TemporaryDirectory() as scratch:
            on, off = compare(trick, options.rounds, Path(scratch)).values()
        gains = [a / b if trick.figure == UPDATES else b / a for a, b in zip(on, off, strict=True)]
        print_row(name, UNITS[trick.figure], *map(spread, (on, off, gains)))


if __name__ == "__main__":
    main()
