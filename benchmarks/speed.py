"""Our speed beside SBX's, Stable-Baselines3's and RLlib's, on the workloads in workloads/.

    python benchmarks/speed.py [--only GROUP...] [--rounds 3] [--out FILE.json]

It installs the peers into .venv-peers, runs every case once in each round, and prints medians and ratios.
With --out, runs that are in that file are not repeated. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from runs import print_row

HERE = Path(__file__).parent
PEERS = HERE.parent / ".venv-peers"
ENVS = {"sac": "Pendulum-v1", "dqn": "CartPole-v1", "ppo": "CartPole-v1", "impala": "CartPole-v1"}
# Each side is timed for up to about ten seconds, after its compilation.
STEPS = {"sac": 2_000, "dqn": 24_000, "ppo": 160_000, "impala": 200_000}
GOALS = {"ppo": (475, 5_000), "sac": (-200, 1_000)}
UPDATES, STEPS_A_SECOND, FIRST = "updates_per_second", "steps_per_second", "first_update_seconds"
ACME_GIGABYTES = 3.7  # For sac with two actors. Acme is not run here, since it no longer installs.
# Our case, the figure, the cases whose best it is divided by, and the bound on that ratio.
TARGETS = [
    ("sac", UPDATES, ["sac SBX", "sac SBX in bursts"], ">=", 1.15),
    ("dqn", UPDATES, ["dqn SBX"], ">=", 1.6),
    ("dqn prioritised", UPDATES, ["dqn SBX"], ">=", 1.4),
    ("ppo", STEPS_A_SECOND, ["ppo SBX", "ppo SB3"], ">=", 2.5),
    ("ppo inline", STEPS_A_SECOND, ["ppo SBX", "ppo SB3"], ">=", 3.5),
    ("impala", STEPS_A_SECOND, [f"impala RLlib {runners} runners" for runners in range(3)], ">=", 8),
    ("sac", UPDATES, ["sac bare"], ">=", 0.9),
    ("dqn", UPDATES, ["dqn bare"], ">=", 0.8),
    *((name, FIRST, [f"{name} SBX"], "<=", 1) for name in ("sac", "dqn")),
    *((f"solve-{n} inline", "seconds", [f"solve-{n} SBX", f"solve-{n} SB3"], "<=", 2 / 3) for n in GOALS),
]


def install_peers() -> None:
    if (PEERS / ".ready").exists():
        return
    uv = shutil.which("uv") or HERE.parent / ".tools/bin/uv"
    make = ["sh", HERE.parent / "scripts/make-venv", "3.11", PEERS]
    subprocess.run(make, env={**os.environ, "UV": str(uv)}, check=True)
    for words in (["ensurepip"], ["pip", "install", "--quiet", "-r", HERE / "peers.txt"]):
        subprocess.run([PEERS / "bin/python", "-m", *words], check=True)
    (PEERS / ".ready").touch()


def cases(group: str, seed: int) -> Iterator[tuple[str, list[object]]]:
    """A case whose name ends in "cached" finds what the case before it compiled."""
    if group == "ray":
        for name, launcher in itertools.product(["ppo", "dqn"], ["launchpad", "ray"]):
            yield f"{name} on {launcher}", [*dict(cases(name, seed))[name], "--launcher", launcher]
        return
    name = group.removeprefix("solve-")
    ours = [sys.executable, "-m", "repertory", "train", name, ENVS[name], "--seed", seed, "--out", "run"]
    baselines, rllib = ([PEERS / "bin/python", HERE / f"peers_{each}.py"] for each in ("baselines", "rllib"))
    if group != name:
        ours += ["--stop-at-return", GOALS[name][0], "--eval-every", GOALS[name][1]]
        yield f"{group} SBX", [*baselines, "sbx", "solve", name, seed]
        for cache in ("", " cached"):
            yield f"{group} inline{cache}", [*ours, "--launcher", "inline"]
        yield f"{group} SB3", [*baselines, "sb3", "solve", name, seed]
        return
    ours += ["--config", HERE / f"workloads/{name}.toml", "--steps", STEPS[name]]
    if name == "impala":
        yield name, ours
        for runners in range(3):
            yield f"impala RLlib {runners} runners", [*rllib, name, runners]
        return
    yield f"{name} SBX", [*baselines, "sbx", "rate", name, 1]
    yield name, [*ours, "--actors", 2]
    if name == "sac":
        yield "sac SBX in bursts", [*baselines, "sbx", "rate", name, 16]
    if name == "dqn":
        yield "dqn prioritised", [*ours, "--actors", 2, "--agent.prioritised"]
    if name == "ppo":
        yield "ppo inline", [*ours, "--launcher", "inline"]
    yield f"{name} bare", [sys.executable, HERE / "bare.py", name]
    yield f"{name} SB3", [*baselines, "sb3", "rate", name, 1]
    if name == "ppo":
        yield "ppo RLlib 2 runners", [*rllib, name, 2]


def measure(command: list[object], cache: Path) -> dict[str, float]:
    """What the command reports, its seconds from start to exit, and the peak memory of all its processes."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w+") as output:
        began, peak, env = time.time(), 0, {**os.environ, "XDG_CACHE_HOME": str(cache)}
        process = psutil.Popen(list(map(str, command)), cwd=folder, env=env, stdout=output, stderr=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(True)]))
                process.wait(1)
        seconds = time.time() - began
        output.seek(0)
        lines, result = output.readlines(), Path(folder, "run/result.json")
        printed = [line for line in lines if line.startswith("{")]
        if not (printed or result.exists()):
            sys.exit(f"{command} failed:\n{''.join(lines[-20:])}")
        found = json.loads(result.read_text() if result.exists() else printed[-1])
        if found.get(
            FIRST
        ):  # Ours counts from the call of `train`, which is after Python's start and the imports.
            found[FIRST] += result.stat().st_mtime - began - found["seconds"]
    goal = command[command.index("--stop-at-return") + 1] if "--stop-at-return" in command else None
    if found.get("status", "finished") != "finished" or (goal is not None and found["eval_return"] < goal):
        sys.exit(f"{command} did not get there: {found}")
    if "first_update" in found:
        found[FIRST] = found.pop("first_update") - began
    return {**found, "seconds": seconds, "gigabytes": peak / 1e9}


def report(results: dict[str, list[dict[str, float]]]) -> bool:
    """Prints the figures and the targets, and says whether all of those are met."""

    def median(case: str, figure: str) -> float:
        return statistics.median(each[figure] for each in results[case])

    def show(number: float) -> str:
        return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"

    print_row("case", "median", "each run", "seconds to the first update", "GB")
    print_row(*["---"] * 5)
    for case, runs in results.items():
        figure = "seconds" if "solve" in case else UPDATES if case[:3] in ("sac", "dqn") else STEPS_A_SECOND
        figure = UPDATES if case.endswith("bare") else figure
        first = show(median(case, FIRST)) if case.split()[0] in ("sac", "dqn") and FIRST in runs[0] else ""
        unit, each = figure.replace("_per_second", "/s"), ", ".join(show(run[figure]) for run in runs)
        print_row(case, f"{show(median(case, figure))} {unit}", each, first, show(median(case, "gigabytes")))
    if "ppo bare" in results:
        print(f"\nCartPole-v1 alone takes {show(median('ppo bare', STEPS_A_SECOND))} steps a second.")
    print()
    print_row("ours", "figure", "over", "ratio", "target", "met")
    print_row(*["---"] * 6)
    all_met = True
    for case, figure, peers, sign, bound in TARGETS:
        if case in results:
            best = (max if sign == ">=" else min)(peers, key=lambda peer, figure=figure: median(peer, figure))
            ratio = median(case, figure) / median(best, figure)
            met = ratio >= bound if sign == ">=" else ratio <= bound
            print_row(case, figure, best, f"{ratio:.3f}", f"{sign} {bound:.3g}", "yes" if met else "no")
            all_met &= met
    if "sac" in results:
        share = median("sac", "gigabytes") / ACME_GIGABYTES
        print_row(
            "sac",
            "gigabytes",
            f"Acme's {ACME_GIGABYTES}",
            f"{share:.2f}",
            "<= 0.5",
            "yes" if share <= 0.5 else "no",
        )
        all_met &= share <= 0.5
    return all_met


def main() -> int:
    groups = [*ENVS, *(f"solve-{name}" for name in GOALS), "ray"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    install_peers()
    results = json.loads(options.out.read_text()) if options.out and options.out.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")
        for group in options.only:
            for seed in range(options.rounds):
                for case, command in cases(group, seed):
                    if len(results.get(case, [])) > seed:
                        continue
                    if not case.endswith("cached"):
                        shutil.rmtree(cache, ignore_errors=True)
                    results.setdefault(case, []).append(measure(command, cache))
                    if options.out:
                        options.out.write_text(json.dumps(results))
    return int(not report(results))


if __name__ == "__main__":
    sys.exit(main())
