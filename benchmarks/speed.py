"""Our speed beside that of SBX, Stable-Baselines3, Sample Factory, RLlib and rejax, on workloads/.

    python benchmarks/speed.py [--only GROUP...] [--rounds 5] [--launcher processes] [--out FILE.json]

It installs the peers into environments of their own, runs every case once in each round, and prints medians
and ratios. With --out, runs that are in that file are not repeated. Exits 1 if a target is missed.
"""

import argparse
import itertools
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measuring import COMPILING, FIRST, HERE, measure, peers_python
from runs import print_row

ENVS = {"sac": "Pendulum-v1", "dqn": "CartPole-v1", "ppo": "CartPole-v1", "impala": "CartPole-v1"}
# Each side is timed for up to about ten seconds, after its compilation.
STEPS = {"sac": 1_500, "dqn": 20_000, "ppo": 160_000, "impala": 200_000}
GOALS = {"ppo": (475, 5_000), "sac": (-200, 1_000)}
UPDATES, STEPS_A_SECOND = "updates_per_second", "steps_per_second"
WORKERS = 1, 2  # Each side counts at its best number of these. More do not pay on two cores.
# For the compiled launcher: each case's workload, environment, steps and seeds.
COMPILED = {
    "ppo": ("ppo", "CartPole-v1", 600_000, 1),
    "ppo-wide": ("ppo-wide", "CartPole-v1", 30 * 256 * 128, 1),
    "ppo-16-seeds": ("ppo", "CartPole-v1", 60 * 1024, 16),
    "dqn": ("dqn", "CartPole-v1", 16_000, 1),
    "sac": ("sac", "Pendulum-v1", 1_500, 1),
}
# Our cases, the figure, the cases that it is divided by, and the bound on that ratio. A name stands for the
# best of all cases that it begins, up to a comma.
TARGETS = [
    ("sac", UPDATES, ["sac SBX", "sac SB3"], ">=", 1.3),
    ("dqn", UPDATES, ["dqn SBX", "dqn SB3"], ">=", 2.3),
    ("ppo", STEPS_A_SECOND, ["ppo SBX", "ppo SB3"], ">=", 4),
    *((name, UPDATES, [f"{name} bare"], ">=", 0.95) for name in ("sac", "dqn")),
    ("halfcheetah", STEPS_A_SECOND, ["halfcheetah Sample Factory"], ">=", 3),
    ("wide batch", STEPS_A_SECOND, ["wide single envs"], ">=", 2),
    ("pong", STEPS_A_SECOND, ["pong bare"], ">=", 0.8),
    ("impala", STEPS_A_SECOND, ["impala RLlib"], ">=", 8),
    ("spread", STEPS_A_SECOND, ["spread RLlib"], ">=", 3),
    ("spread", "gigabytes", ["spread RLlib"], "<=", 0.5),
    *((name, FIRST, [f"{name} SB3"], "<=", 1.5) for name in ("sac", "dqn", "ppo")),
    *((f"{name} cached", FIRST, [f"{name} SB3"], "<=", 1) for name in ("sac", "dqn", "ppo")),
    *(
        (f"compiled {n}", STEPS_A_SECOND, [f"compiled {n} rejax"], ">=", 1.2 if "ppo" in n else 1)
        for n in COMPILED
    ),
    *((f"compiled {n}", COMPILING, [f"compiled {n} rejax"], "<=", 1) for n in ("ppo", "ppo-16-seeds")),
    ("sac", "gigabytes", [], "<=", 0.8),
    ("sac inference", "actor_gigabytes", [], "<=", 0.1),
    *((f"solve-{n} inline", "seconds", [f"solve-{n} SBX", f"solve-{n} SB3"], "<=", 2 / 3) for n in GOALS),
]
Cases = Iterator[tuple[str, list[object]]]


def train(agent: object, env: object, seed: int, *flags: object) -> list[object]:
    return [sys.executable, "-m", "repertory", "train", agent, env, "--seed", seed, "--out", "run", *flags]


def workload(name: str, steps: int) -> list[object]:
    return ["--config", HERE / f"workloads/{name}.toml", "--steps", steps]


def baselines(*words: object) -> list[object]:
    return [peers_python("peers"), HERE / "peers_baselines.py", *words]


def rate_cases(name: str, seed: int, launcher: str) -> Cases:
    """A case whose name has "cached" finds what the case before it compiled."""
    ours = train(name, ENVS[name], seed, *workload(name, STEPS[name]), "--launcher", launcher)
    if name == "impala":
        yield name, ours
        for runners in range(3):
            yield (
                f"impala RLlib, {runners} runners",
                [peers_python("peers"), HERE / "peers_rllib.py", name, runners],
            )
        return
    yield f"{name} SBX", baselines("sbx", "rate", name, 1)
    if name == "sac":
        yield "sac SBX, in bursts", baselines("sbx", "rate", name, 16)
    yield f"{name}, 2 actors", [*ours, "--actors", 2]
    yield f"{name} cached, 2 actors", [*ours, "--actors", 2]
    if name == "ppo":
        yield "ppo, 1 actor", [*ours, "--actors", 1]
    else:
        yield f"{name} bare", [sys.executable, HERE / "bare.py", name]
    if name == "sac" and launcher == "processes":
        yield "sac inference", [*ours, "--actors", 2, "--inference", "learner", "--steps", 500]
    yield f"{name} SB3", baselines("sb3", "rate", name, 1)


def solve_cases(name: str, seed: int) -> Cases:
    goal = "--stop-at-return", GOALS[name][0], "--eval-every", GOALS[name][1]
    yield f"solve-{name} SBX", baselines("sbx", "solve", name, seed)
    for cache in ("", " cached"):
        yield f"solve-{name} inline{cache}", train(name, ENVS[name], seed, *goal, "--launcher", "inline")
    yield f"solve-{name} SB3", baselines("sb3", "solve", name, seed)


def batch_cases(group: str, seed: int, launcher: str) -> Cases:
    """The workloads that have many environments."""
    for workers in WORKERS:
        flags = "--launcher", launcher, "--actors", workers
        if group == "halfcheetah":
            yield (
                f"halfcheetah, {workers} actors",
                train("ppo", "HalfCheetah-v5", seed, *workload("ppo-halfcheetah", 100_000), *flags),
            )
            peer = [peers_python("sample-factory"), HERE / "peers_sample_factory.py", workers]
            yield f"halfcheetah Sample Factory, {workers} workers", peer
        elif group == "wide":
            yield (
                f"wide batch, {workers} actors",
                train("ppo", f"{HERE}/tasks.py:cartpole_batch", seed, *workload("ppo-wide", 600_000), *flags),
            )
            yield (
                f"wide single envs, {workers} actors",
                train("ppo", "CartPole-v1", seed, *workload("ppo-wide", 300_000), *flags),
            )
        else:
            flags += *workload("impala-pong", 12_000), "--envs-per-actor", 16 // workers
            yield (
                f"pong, {workers} actors",
                train(f"{HERE}/tiny_impala.py:make_agent", "ALE/Pong-v5", seed, *flags),
            )
    if group == "pong":
        yield "pong bare", [sys.executable, HERE / "bare.py", "pong"]


def spread_cases(seed: int, launcher: str) -> Cases:
    """A game of three agents, with PPO's workload."""
    flags = *workload("ppo", 30_000), "--launcher"
    yield "spread, inline", train("ppo", "mpe2.simple_spread_v3:parallel_env", seed, *flags, "inline")
    yield (
        "spread, 2 actors",
        train("ppo", "mpe2.simple_spread_v3:parallel_env", seed, *flags, launcher, "--actors", 2),
    )
    for runners in range(3):
        yield (
            f"spread RLlib, {runners} runners",
            [peers_python("peers"), HERE / "peers_rllib.py", "spread", runners],
        )


def compiled_cases(seed: int) -> Cases:
    for case, (name, env, steps, seeds) in COMPILED.items():
        ours = train(name.partition("-")[0], f"gymnax/{env}", seed, *workload(name, steps))
        if seeds > 1:
            ours = [*("sweep" if word == "train" else word for word in ours), "--seeds", seeds]
        yield f"compiled {case}", ours
        yield f"compiled {case} rejax", [peers_python("rejax"), HERE / "peers_rejax.py", name, steps, seeds]


def cases(group: str, seed: int, launcher: str) -> Cases:
    if group == "launchers":
        for name, each in itertools.product(["ppo", "dqn"], ["processes", "launchpad", "ray"]):
            yield f"{name} on {each}", dict(rate_cases(name, seed, each))[f"{name}, 2 actors"]
    elif group == "spread":
        yield from spread_cases(seed, launcher)
    elif group == "compiled":
        yield from compiled_cases(seed)
    elif group.startswith("solve-"):
        yield from solve_cases(group.removeprefix("solve-"), seed)
    else:
        yield from (rate_cases if group in ENVS else batch_cases)(group, seed, launcher)


def report(results: dict[str, list[dict[str, float]]]) -> bool:
    """Prints the figures and the targets, and says whether all of those are met."""

    def median(case: str, figure: str) -> float:
        return statistics.median(each[figure] for each in results[case])

    def show(number: float) -> str:
        return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"

    print_row("case", "median", "each run", "seconds to the first update", "GB; counting shared pages once")
    print_row(*["---"] * 5)
    for case, runs in results.items():
        figure = "seconds" if "solve" in case else UPDATES if case[:3] in ("sac", "dqn") else STEPS_A_SECOND
        first = show(median(case, FIRST)) if FIRST in runs[0] else ""
        first += f"; {show(median(case, COMPILING))} compiling" if case.startswith("compiled") else ""
        unit, each = figure.replace("_per_second", "/s"), ", ".join(show(run[figure]) for run in runs)
        memory = "; ".join(show(median(case, name)) for name in ("gigabytes", "shared_gigabytes"))
        print_row(case, f"{show(median(case, figure))} {unit}", each, first, memory)
    print()
    print_row("ours", "figure", "over", "ratio", "target", "met")
    print_row(*["---"] * 6)
    all_met = True
    for name, figure, peers, sign, bound in TARGETS:

        def best(names: list[str], figure: str = figure, sign: str = sign) -> str | None:
            found = (case for case in results if case.partition(",")[0] in names)
            return (max if sign == ">=" else min)(found, key=lambda case: median(case, figure), default=None)

        if ours := best([name]):
            peer = best(peers)
            ratio = median(ours, figure) / (median(peer, figure) if peer else 1)
            met = ratio >= bound if sign == ">=" else ratio <= bound
            print_row(ours, figure, peer or "", f"{ratio:.3f}", f"{sign} {bound:.3g}", "yes" if met else "no")
            all_met &= met
    return all_met


def main() -> int:
    usual = [*ENVS, "halfcheetah", "wide", "pong", "spread", "compiled", *(f"solve-{name}" for name in GOALS)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", choices=[*usual, "launchers"], default=usual, help="launchers needs Python 3.10"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--launcher", default="processes")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    results = json.loads(options.out.read_text()) if options.out and options.out.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")
        for group in options.only:
            for seed in range(options.rounds):
                for case, command in cases(group, seed, options.launcher):
                    if len(results.get(case, [])) > seed:
                        continue
                    if "cached" not in case:
                        shutil.rmtree(cache, ignore_errors=True)
                    results.setdefault(case, []).append(measure(command, cache))
                    if options.out:
                        options.out.write_text(json.dumps(results))
    return int(not report(results))


if __name__ == "__main__":
    sys.exit(main())
