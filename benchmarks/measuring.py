"""Installs the peers, and measures the speed and memory of one command of ours or of theirs."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
FIRST, COMPILING = "first_update_seconds", "compile_seconds"
# Each environment's Python, and the file that lists its packages.
_PEERS = {
    "peers": ("3.12", "peers.txt"),
    "rejax": ("3.11", "peers_rejax.txt"),
    "sample-factory": ("3.11", "peers_sample_factory.txt"),
}


def peers_python(name: str) -> Path:
    """The interpreter of an environment that holds peers. It is installed on first use."""
    folder, (version, packages) = HERE.parent / f".venv-{name}", _PEERS[name]
    if not (folder / ".ready").exists():
        uv = str(shutil.which("uv") or HERE.parent / ".tools/bin/uv")
        subprocess.run(
            ["sh", HERE.parent / "scripts/make-venv", version, folder],
            env={**os.environ, "UV": uv},
            check=True,
        )
        install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", folder / "bin/python"]
        subprocess.run([*install, "-r", HERE / packages], check=True)
        (folder / ".ready").touch()
    return folder / "bin/python"


def resident_sizes(process: psutil.Process) -> dict[int, int]:
    """The resident bytes of a process and of all its descendants, by process id."""
    return {each.pid: each.memory_info().rss for each in [process, *process.children(recursive=True)]}


def _first_actor(nodes: Path) -> int | None:
    listed = json.loads(nodes.read_text()) if nodes.exists() else []
    return next((node["pid"] for node in listed if node["role"] == "actor"), None)


def _ours(results: list[Path], began: float) -> dict[str, float]:
    """The first run's result, with the rates of all the runs of a sweep added up."""
    found, *others = (json.loads(each.read_text()) for each in results)
    if found.get(FIRST):
        # Ours counts from the call of `train`, which is after Python's start and the imports.
        first_update = found[FIRST] + results[0].stat().st_mtime - found["seconds"]
        # run.json is written just before the launcher starts to trace and to compile.
        compiling = first_update - results[0].with_name("run.json").stat().st_mtime
        found.update({FIRST: first_update - began, COMPILING: compiling})
        for rate in ("steps_per_second", "updates_per_second"):
            found[rate] += sum(each[rate] for each in others)
    return found


def measure(command: list[object], cache: Path) -> dict[str, float]:
    """What the command reports, its seconds from start to exit, and its peak memory.

    Memory is the sum of its processes' resident sizes, which counts a page that they share once for each.
    `shared_gigabytes` counts such a page once in all, as Linux's PSS does.
    """
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w+") as output:
        began, peaks, env = time.time(), {}, {**os.environ, "XDG_CACHE_HOME": str(cache)}
        process = psutil.Popen(list(map(str, command)), cwd=folder, env=env, stdout=output, stderr=output)
        polls = itertools.count()
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes = resident_sizes(process)
                now = {
                    "gigabytes": sum(sizes.values()),
                    "actor_gigabytes": sizes.get(_first_actor(Path(folder, "run/nodes.json")), 0),
                }
                if next(polls) % 5 == 0:  # This takes long enough to slow the run down.
                    now["shared_gigabytes"] = sum(psutil.Process(pid).memory_full_info().pss for pid in sizes)
                peaks.update({name: max(size / 1e9, peaks.get(name, 0)) for name, size in now.items()})
                process.wait(1)
        seconds = time.time() - began
        output.seek(0)
        lines, results = output.readlines(), sorted(Path(folder).glob("run/**/result.json"))
        printed = [line for line in lines if line.startswith("{")]
        if not (printed or results):
            sys.exit(f"{command} failed:\n{''.join(lines[-20:])}")
        found = _ours(results, began) if results else json.loads(printed[-1])
    goal = command[command.index("--stop-at-return") + 1] if "--stop-at-return" in command else None
    if found.get("status", "finished") != "finished" or (goal is not None and found["eval_return"] < goal):
        sys.exit(f"{command} did not get there: {found}")
    if "first_update" in found:
        found[FIRST] = found.pop("first_update") - began
    return {**found, "seconds": seconds, **peaks}
