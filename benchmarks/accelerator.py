"""Repertory beside its peers on whatever device JAX finds, and against the limits of its own parts.

    python benchmarks/accelerator.py [--only TABLE...] [--long] [--seconds 3] [--toy]

It is sized for one large GPU with 16 cores, and prints each row as it comes. It installs nothing: the peers,
rejax and Brax, run on this Python and its JAX. `--toy` runs the same commands at tiny sizes, to rehearse them
on a CPU. `--long` adds the races to a return, which take minutes each. A case that fails is reported in its
row, and the script then exits 1.
"""

import argparse
import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runs import print_row
from stopwatch import READY

from repertory.runtime.machine import usable_cores

HERE = Path(__file__).parent
_SECONDS_TO_START, _SECONDS_TO_ANSWER, _SECONDS_TO_RACE = 420, 90, 3_600
_RACES = ["robots", "games"]
_ENDLESS = {"steps": 10**12, "eval_episodes": 0}
_TOY_BTR = {"envs": 2, "agent.batch": 2, "agent.stream_width": 8, "agent.capacity": 500, "agent.warmup": 100}
Command = list[object]


class Row(NamedTuple):
    """Our command and the one that it is divided by, in "steps" or "updates" a second."""

    name: str
    unit: str
    ours: Command
    other_name: str
    other: Command


class Race(NamedTuple):
    """Commands that end when an evaluation reaches `goal`. `other_name` may be a published figure."""

    name: str
    goal: float
    ours: Command
    other_name: str
    other: Command | None = None


def words(settings: dict[str, Any]) -> Command:
    spelled = (value if isinstance(value, str | Path) else json.dumps(value) for value in settings.values())
    return [each for pair in zip((f"--{name}" for name in settings), spelled, strict=True) for each in pair]


def ours(agent: str, env: str, settings: dict[str, Any], seeds: int = 1) -> Command:
    """It has no flag for processes or devices, so that those are the defaults."""
    verb = ["sweep", "--seeds", seeds] if seeds > 1 else ["train"]
    timing = {
        "stall_timeout": "none",
        "checkpoint_every": 1e6,
        "callback": f"{HERE / 'stopwatch.py'}:callback",
    }
    return ["-m", "repertory", *verb, agent, env, "--out", "run", *words({**_ENDLESS, **timing, **settings})]


class Workloads:
    """The commands of each table, at full size or at toy size."""

    def __init__(self, is_toy: bool) -> None:
        self._is_toy = is_toy

    def size(self, full: Any, toy: Any) -> Any:
        return toy if self._is_toy else full

    def ppo(self, envs: int, minibatches: int, seeds: int, rounds: int) -> tuple[Command, Command]:
        """Ours and rejax's, which runs that many `rounds` in each call."""
        own = {"agent.rollouts": envs, "agent.minibatch": envs * 128 // minibatches}
        peer = ["ppo", self.size(rounds, 2) * envs * 128, seeds, envs, minibatches]
        settings = {"config": HERE / "workloads/ppo.toml", **own}
        return ours("ppo", "gymnax/CartPole-v1", settings, seeds), [HERE / "peers_rejax.py", *peer]

    def compiled(self) -> Iterator[Row]:
        for name, sizes in {
            "8 envs": (8, 4, 1, 300),
            "4,096 envs": (self.size(4_096, 16), 8, 1, 100),
            "8 envs, 256 seeds": (8, 4, self.size(256, 2), 150),
        }.items():
            own, peer = self.ppo(*sizes)
            yield Row(f"compiled ppo on CartPole, {name}", "steps", own, "rejax", peer)
        envs, updates = self.size((128, 8), (16, 1))
        settings = {"config": HERE / "workloads/sac.toml", "envs": envs, "agent.replay_ratio": updates / envs}
        peer = [HERE / "peers_rejax.py", "sac", self.size(150_000, 400), 1, envs, updates]
        yield Row(
            "compiled sac on Pendulum", "steps", ours("sac", "gymnax/Pendulum-v1", settings), "rejax", peer
        )

    def physics(self) -> Iterator[Row]:
        for env, toy, rollouts, kwargs in (
            ("brax/ant", "brax/inverted_pendulum", 4_096, {"backend": "positional"}),
            ("playground/CheetahRun", "playground/CartpoleBalance", 2_048, {}),
        ):
            rollouts, length = self.size((rollouts, 32), (4, 2))
            agent = {
                "rollouts": rollouts,
                "length": length,
                "minibatch": rollouts * length // self.size(16, 1),
            }
            agent |= {"epochs": 4, "hidden": self.size([256, 256], [8]), "activation": "relu"}
            agent |= {"schedule": "constant", "learning_rate": 3e-4}
            settings = {"env_kwargs": kwargs, **{f"agent.{name}": value for name, value in agent.items()}}
            peer = [HERE / "peers_brax.py", self.size(env, toy), json.dumps(settings)]
            yield Row(f"ppo on {env}", "steps", ours("ppo", self.size(env, toy), settings), "Brax", peer)

    def race(
        self, agent: str, env: str, goal: float, every: int, toy: dict[str, Any]
    ) -> tuple[float, Command]:
        """The goal, and the command with no flags but those that stop it there."""
        goal = self.size(goal, -(10**9))
        settings = {"stop_at_return": goal, **self.size({"eval_every": every}, {"eval_max_steps": 5, **toy})}
        return goal, ["-m", "repertory", "train", agent, env, "--out", "run", *words(settings)]

    def robots(self) -> Iterator[Race]:
        """Brax's PPO has its own settings, and a race counts all the time from the command on."""
        toy = {"steps": 1_000, "agent.warmup": 100, "agent.blocks": 0, "agent.batch": 4}
        for env, small, goal, kwargs in (
            ("playground/CheetahRun", "playground/CartpoleBalance", 600, {}),
            ("brax/ant", "brax/inverted_pendulum", 5_000, {"backend": "positional"}),
        ):
            name, env = f"flash-sac to {goal:,} on {env}", self.size(env, small)
            goal, own = self.race("flash-sac", env, goal, 200_000, toy)
            settings = {"env_kwargs": kwargs, "goal": goal, "is_toy": self._is_toy}
            peer = [HERE / "peers_brax.py", env, json.dumps(settings)]
            yield Race(name, goal, [*own, *words({"env_kwargs": kwargs})], "Brax's PPO", peer)

    def dqn_on_pong(self) -> dict[str, Any]:
        agent = {
            "agent.batch": self.size(32, 2),
            "agent.hidden": [self.size(512, 8)],
            "agent.replay_ratio": 0.25,
        }
        return {
            **agent,
            "envs": self.size(64, 2),
            "agent.capacity": self.size(200_000, 500),
            "agent.warmup": 200,
        }

    def replay(self) -> Iterator[Row]:
        small = self.size({}, {"agent.batch": 4, "agent.capacity": 1_000})
        flash = self.size({}, {"agent.critic_width": 8, "agent.actor_width": 8, "agent.blocks": 0})
        for agent, env, settings in (
            ("dqn", "ALE/Pong-v5", self.dqn_on_pong()),
            ("sac", "HalfCheetah-v5", {"agent.batch": 256, "agent.warmup": 200, **small}),
            ("flash-sac", "Humanoid-v5", {"agent.size": "paper", "agent.warmup": 200, **small, **flash}),
        ):
            bare = [HERE / "bare.py", "update", agent, env, json.dumps(settings)]
            yield Row(f"{agent} on {env}", "updates", ours(agent, env, settings), "the bare update", bare)

    def atari(self) -> Iterator[Row]:
        rollouts, length, width = self.size((128, 32, 512), (2, 4, 8))
        both = {
            "rollouts": rollouts,
            "length": length,
            "shared": True,
            "activation": "relu",
            "hidden": [width],
        }
        ppo = {"minibatch": 512, "epochs": 4, "normalise_pixels": False}
        for agent, own in {"impala": {}, "ppo": ppo}.items():
            settings = {
                f"agent.{name}": value for name, value in {**both, **own, "learning_rate": 6e-4}.items()
            }
            bare = [HERE / "bare.py", "games", self.size(256, 2)]
            yield Row(f"{agent} on Pong", "steps", ours(agent, "ALE/Pong-v5", settings), "ale-py alone", bare)
        own = ours("btr", "ALE/Pong-v5", self.size({"agent.warmup": 2_000}, _TOY_BTR))
        yield Row("btr on Pong, at the paper's size", "steps", own, "ale-py alone", bare)

    def games(self) -> Iterator[Race]:
        toy = {"steps": 16, "agent.rollouts": 2, "agent.length": 4, "agent.hidden": [8], "eval_episodes": 1}
        yield Race(
            "ppo to 19 on Pong", *self.race("ppo", "ALE/Pong-v5", 19, 100_000, toy), "rl_games: 120 s, to 20"
        )
        toy = {"steps": 300, "eval_episodes": 1, **_TOY_BTR}
        own = self.race("btr", "ALE/Breakout-v5", 170, 250_000, toy)
        yield Race("btr to 170 on Breakout", *own, "its authors: 2,500,000 steps")

    def pqn(self, **flags: Any) -> Command:
        """It has a convolution, whose gradient a GPU sums in no fixed order."""
        small = self.size({}, {"agent.rollouts": 2, "agent.length": 4, "agent.hidden": [8]})
        return ours("pqn", "gymnax/Breakout-MinAtar", {**small, **flags})

    def deterministic(self) -> Iterator[Row]:
        yield Row(
            "pqn on MinAtar, --deterministic", "steps", self.pqn(deterministic=True), "without", self.pqn()
        )
        # By itself, the flag would choose `inline`. This row is only about what its kernels cost.
        flags = {"deterministic": True, "inference": "learner"}
        on, off = (ours("dqn", "ALE/Pong-v5", self.dqn_on_pong() | each) for each in (flags, {}))
        yield Row("dqn on Pong, --deterministic", "updates", on, "without", off)


class Failed(Exception):
    pass


class Case:
    """A command under a Stopwatch, in a folder of its own. It starts at once."""

    def __init__(self, command: Command, cache: Path | None = None) -> None:
        self._stack = contextlib.ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        # Many share the device, so none may claim most of its memory.
        variables = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        variables |= {"JAX_COMPILATION_CACHE_DIR": str(cache)} if cache else {}
        self._began, self._lines = time.monotonic(), queue.SimpleQueue[str]()
        self.process = subprocess.Popen(
            [sys.executable, *map(str, command)],
            cwd=self.folder,
            env=variables,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stack.enter_context(open(self.folder / "errors", "w")),  # noqa: SIM115
        )
        self._ready_after: float | None = None
        threading.Thread(target=self._read, daemon=True).start()

    def seconds_to_start(self) -> float:
        if self._ready_after is None:
            self._next_line(self._began + _SECONDS_TO_START - time.monotonic())
            self._ready_after = time.monotonic() - self._began
        return self._ready_after

    def rates(self, seconds: float) -> dict[str, float]:
        self.seconds_to_start()
        print(seconds, file=self.process.stdin, flush=True)
        return json.loads(self._next_line(2 * seconds + _SECONDS_TO_ANSWER))

    def seconds_to_finish(self, limit: float) -> float:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(limit)
        if self.process.returncode != 0:
            raise self.failure("did not finish")
        return time.monotonic() - self._began

    def result(self) -> dict[str, Any]:
        return json.loads((self.folder / "run/result.json").read_text())

    def close(self) -> None:
        self.process.kill()  # A run's other processes end with it.
        self.process.wait()
        self._stack.close()

    def failure(self, how: str) -> Failed:
        return Failed(f"{how}: {' '.join((self.folder / 'errors').read_text().splitlines()[-3:])}")

    def _read(self) -> None:
        for line in self.process.stdout or ():
            if line.startswith((READY, '{"steps"')):
                self._lines.put(line)
        self._lines.put("")

    def _next_line(self, seconds: float) -> str:
        try:
            if line := self._lines.get(timeout=max(seconds, 1)):
                return line
        except queue.Empty:
            raise self.failure("took too long") from None
        self._lines.put("")
        raise self.failure("ended")


class Table:
    """Prints rows, and keeps the measurements of commands that more than one row has."""

    def __init__(self, seconds: float, stack: contextlib.ExitStack) -> None:
        self._seconds, self._stack, self.has_failed = seconds, stack, False
        self._started, self._rates = dict[str, Case](), dict[str, dict[str, float]]()

    @contextlib.contextmanager
    def row(self, name: str) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            self.has_failed = True
            print_row(name, f"FAILED, {failure}", "", "")

    def start(self, command: Command, cache: Path | None = None) -> Case:
        return self._stack.enter_context(contextlib.closing(Case(command, cache)))

    def compile_ahead(self, commands: Sequence[Command]) -> None:
        for each in commands:
            if str(each) not in self._started | self._rates:
                self._started[str(each)] = self.start(each)
        for case in self._started.values():
            with contextlib.suppress(Failed):  # Its row will say so.
                case.seconds_to_start()

    def compare(self, row: Row) -> None:
        with self.row(row.name):
            own, other = (self._measure(each)[row.unit] for each in (row.ours, row.other))
            print_row(
                row.name, f"{own:,.0f} {row.unit}/s", f"{row.other_name}: {other:,.0f}", f"{own / other:.2f}"
            )

    def starts(self, name: str, own: Command, peer: Command) -> None:
        """Ours starts twice, with an empty compilation cache and then with what that has left."""
        with self.row(name), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            seconds = []
            for command, cache in (own, "ours"), (own, "ours"), (peer, "peer"):
                with contextlib.closing(Case(command, Path(folder, cache))) as case:
                    seconds.append(case.seconds_to_start())
            cold, warm, other = seconds
            print_row(
                name,
                f"{cold:.1f} s; {warm:.1f} cached",
                f"rejax: {other:.1f}",
                f"{cold / other:.2f}; {warm / other:.2f}",
            )

    def race(self, race: Race) -> None:
        """Each side starts with an empty compilation cache, and has the machine to itself."""
        with self.row(race.name), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            with contextlib.closing(Case(race.ours, Path(folder, "ours"))) as case:
                seconds, result = case.seconds_to_finish(_SECONDS_TO_RACE), case.result()
            if (reached := result["eval_return"]) is None or reached < race.goal:
                raise Failed(f"it ended at {reached} after {result['env_steps']:,} steps")
            own = f"{seconds:.0f} s, {result['env_steps']:,} steps"
            if race.other is None:
                return print_row(race.name, own, race.other_name, "")
            with contextlib.closing(Case(race.other, Path(folder, "peer"))) as case:
                other = case.seconds_to_finish(_SECONDS_TO_RACE)
            print_row(race.name, own, f"{race.other_name}: {other:.0f} s", f"{seconds / other:.2f}")

    def start_twice(self, command: Command) -> list[Case]:
        """The two share no compilation cache, since a GPU's kernels are chosen by timing."""
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        return [self.start(command, Path(folder, name)) for name in "ab"]

    def repeats(self, name: str, cases: Sequence[Case]) -> None:
        with self.row(name):
            digests = set()
            for case in cases:
                case.seconds_to_finish(_SECONDS_TO_START)
                digests.add(case.result()["params_sha256"])
            print_row(name, f"{len(digests)} different result(s)", f"{len(cases)} runs", "")

    def _measure(self, command: Command) -> dict[str, float]:
        if (key := str(command)) not in self._rates:
            with contextlib.closing(self._started.pop(key, None) or Case(command)) as case:
                self._rates[key] = case.rates(self._seconds)
        return self._rates[key]


def can_wait(command: Command) -> bool:
    """A run with actors would go on while it waited for its turn, so it starts only when that has come."""
    return "repertory" not in command or any(
        str(word).startswith(("gymnax/", "brax/", "playground/")) for word in command
    )


def without_stopwatch(command: Command) -> Command:
    place = command.index("--callback")
    return [*command[:place], *command[place + 2 :]]


def main() -> int:
    tables = ["start", "compiled", "physics", "replay", "atari", "deterministic"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    every = [*tables, *_RACES]
    parser.add_argument(
        "--only", nargs="+", choices=every, default=tables, metavar="TABLE", help=", ".join(every)
    )
    parser.add_argument("--long", action="store_true", help=f"also {' and '.join(_RACES)}")
    parser.add_argument("--seconds", type=float, default=3.0, help="for how long each case is timed")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    look = "import jax; print('jax', jax.__version__, 'on', jax.devices()[0].device_kind, end=', ')"
    subprocess.run([sys.executable, "-c", look], check=True)
    print(f"with {usable_cores()} cores\n")
    print_row("work", "Repertory", "compared with", "ratio")
    print_row(*["---"] * 4)
    work = Workloads(options.toy)
    with contextlib.ExitStack() as stack:
        table = Table(options.seconds, stack)
        if "start" in options.only:
            for name, seeds in {"one seed": 1, "256 seeds": work.size(256, 2)}.items():
                table.starts(f"to the first update on gymnax, {name}", *work.ppo(8, 4, seeds, 1))
        rows = [row for name in options.only if name in tables[1:] for row in getattr(work, name)()]
        at_once = max(1, usable_cores() // 2)  # Each of a row's two commands compiles on a core of its own.
        for start in range(0, len(rows), at_once):
            wave, twice = rows[start : start + at_once], []
            if "deterministic" in options.only and wave[-1] is rows[-1]:
                short = work.pqn(deterministic=True, steps=work.size(200_000, 40))
                twice = table.start_twice(without_stopwatch(short))
            table.compile_ahead([each for row in wave for each in (row.ours, row.other) if can_wait(each)])
            if twice:
                table.repeats("pqn on MinAtar, --deterministic, one seed", twice)
            for row in wave:
                table.compare(row)
        for name in (each for each in _RACES if options.long or each in options.only):
            for race in getattr(work, name)():
                table.race(race)
    return int(table.has_failed)


if __name__ == "__main__":
    sys.exit(main())
