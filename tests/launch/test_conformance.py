"""What every launcher must do. A new launcher joins with a line in `WAYS`."""

import json
import os
import signal
from typing import NamedTuple

import harness
import jax_envs
import launching
import privacy
import pytest
import robots

from repertory.launch.registry import LAUNCHERS
from repertory.store import run_folder


class Way(NamedTuple):
    """A launcher's settings, the marks that its tests need, and whether it takes only JAX environments."""

    settings: dict
    marks: tuple = ()
    needs_jax_env: bool = False

    @property
    def has_processes(self):
        return not LAUNCHERS[self.settings["launcher"]].in_process

    def env(self, *words):
        """The words for an environment, or for a JAX one if the launcher needs that."""
        return [f"{jax_envs.__file__}:Delayed"] if self.needs_jax_env else words


WAYS = {
    "inline": Way({"launcher": "inline"}),
    "processes": Way({"launcher": "processes"}),
    "inference": Way({"launcher": "processes", "inference": "learner"}, (pytest.mark.slow,)),
    "replay on the device": Way({"launcher": "processes", "replay_on": "device"}, (pytest.mark.slow,)),
    "compiled": Way({"launcher": "compiled"}, needs_jax_env=True),
    "launchpad": Way({"launcher": "launchpad"}, (pytest.mark.reverb,)),
    "ray": Way({"launcher": "ray"}, (pytest.mark.ray, pytest.mark.slow)),
}


def every_way(**more_marks):
    cases = [
        pytest.param(way, id=name, marks=[*way.marks, *more_marks.get(name, [])])
        for name, way in WAYS.items()
    ]
    return pytest.mark.parametrize("way", cases)


def test_every_launcher_is_here():
    assert {way.settings["launcher"] for way in WAYS.values()} == set(LAUNCHERS)


@every_way(inline=[pytest.mark.slow])
def test_it_learns_and_saves_what_it_has_learned(way, tmp_path):
    agent = {"hidden": [32], "warmup": 200, "learning_rate": 3e-3}
    options = {"steps": 3000, "actors": 1, "eval_episodes": 20, "config": {"agent": agent}, **way.settings}
    result = harness.train_from_a_bad_start(
        "dqn", *way.env(f"{launching.ENVS}:Delayed"), out=tmp_path, **options
    )
    assert (result.status, result.eval_return, result.restarts) == ("finished", 1, 0)
    assert result.env_steps >= 3000 and harness.final_state(tmp_path)[".count"] == result.updates
    assert way.settings.items() <= run_folder.settings(tmp_path).items()
    assert any(node["pid"] != os.getpid() for node in harness.nodes(tmp_path)) == way.has_processes
    assert not harness.survivors(tmp_path)
    harness.assert_never_backwards(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["auditor", "replay_auditor"])
@every_way()
def test_each_steps_info_reaches_the_loss_with_that_step(way, agent, tmp_path):
    env = f"{robots.__file__}:{'Jax' * way.needs_jax_env}Costly"
    robots.train(f"{robots.__file__}:{agent}", env, tmp_path, steps=560, actors=2, **way.settings)
    assert set(harness.series(tmp_path, "error")) == {0} and harness.last(tmp_path, "cost") > 0.2


@pytest.mark.slow
@every_way(processes=[pytest.mark.ci], launchpad=[pytest.mark.ci])
def test_it_recovers_from_faults_pauses_at_ctrl_z_and_saves_at_ctrl_c(way, tmp_path):
    out, expected = tmp_path / "run", []
    words = [harness.TICKER, *way.env(*launching.faulty_once("raise", tmp_path)), *launching.ENDLESS]
    words += [*harness.flags(way.settings), "--checkpoint-every", 0.5, "--out", out]
    with harness.background("train", *words) as run:
        if not way.needs_jax_env:
            harness.wait_until(lambda: launching.restarts(out))
            expected.append("actor 0 failed:")
        launching.await_checkpoint(out)
        launching.await_updates(out)
        if way.has_processes:
            harness.signal_and_await_replacement(out, "learner", signal.SIGKILL, grace=30)
            expected.append("learner ")
            run.send_signal(signal.SIGTSTP)
            launching.await_paused(out)
            run.send_signal(signal.SIGCONT)
            launching.await_updates(out)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(30) == 130
        said = run.stderr.read()
    causes = launching.restarts(out)
    assert len(causes) == len(expected) and all(map(str.startswith, causes, expected)), causes
    assert way.needs_jax_env or "the simulator broke" in (out / "logs/actor-0.log").read_text()
    assert said.count("Going on from checkpoint") == way.has_processes
    assert "Traceback" not in said and "refilled" not in said
    assert harness.result(out)["status"] == "stopped" and not harness.survivors(out)
    launching.assert_saved(out)
    harness.assert_never_backwards(out)


EAGER_AGENT = """
import agents, jax.numpy as jnp
CONSTANT = jnp.ones(3)

def make(task):
    return agents.ticker(task)
"""


@pytest.mark.slow
@every_way(ray=[pytest.mark.reverb])  # Reverb brings gRPC, with which to try Ray's ports without the token.
def test_it_admits_nobody_else_keeps_the_accelerator_for_the_learner_and_leaves_nothing_when_killed(
    way, tmp_path
):
    out, helpers = tmp_path / "run", tmp_path / "helpers"
    (tmp_path / "eager.py").write_text(EAGER_AGENT)
    helpers.touch()
    env = way.env(
        f"{harness.SUPPORT / 'awkward_envs.py'}:LeavesAProcess",
        *("--env-kwargs", json.dumps({"pids": str(helpers)})),
    )
    words = ["train", "eager.py:make", *env, *launching.ENDLESS, *harness.flags(way.settings), "--out", out]
    with privacy.public_folder() as public:
        variables = launching.with_pretend_accelerator(tmp_path, TMPDIR=public)
        # With no umask, nothing is private by luck.
        with harness.background(*words, env=variables, umask=0, cwd=tmp_path) as run:
            launching.await_learning(out)
            sockets = privacy.assert_private(run, public, is_ray=way.settings["launcher"] == "ray")
            assert bool(sockets) == way.has_processes
            # Before the run, one short-lived process may have looked for the accelerator.
            *earlier, last = map(int, (tmp_path / "touched").read_text().split())
            assert (
                last == harness.pid(out, "learner")
                and len(earlier) <= 1
                and not any(map(harness.is_alive, earlier))
            )
            left = list(map(int, helpers.read_text().split()))
            assert way.needs_jax_env or sum(map(harness.is_alive, left)) > 2
            left += launching.descendants(run)
            run.kill()
            launching.await_gone(left)
        harness.wait_until(lambda: not any(path.parent.exists() for path in sockets), 30)


CALLER = """
import json, logging, pathlib, signal, sys, threading, psutil, repertory

def native_threads():
    # LLVM's pool grows whenever tracing happens to find its threads busy, up to one thread for each core.
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    return psutil.Process().num_threads() - sum(name.startswith("llvm-worker") for name in names)

def surroundings():
    handlers = [signal.getsignal(number) for number in range(1, 32)]
    logs = list(logging.root.handlers), logging.root.level
    return handlers, logs, list(sys.argv), psutil.Process().children()

signal.signal(signal.SIGTERM, lambda *_: None)
before, held = surroundings(), []
for out in "ab":
    repertory.train("a2c", sys.argv[1], out=out, **json.loads(sys.argv[2]))
    assert surroundings() == before, (surroundings(), before)
    held.append((threading.active_count(), native_threads(), psutil.Process().num_fds()))
assert "tensorflow" not in sys.modules
print(json.dumps(held))
"""


@pytest.mark.slow
@every_way()
def test_rounds_give_one_result_however_actors_are_delayed_and_a_script_is_left_as_it_was(way, tmp_path):
    options = {"steps": 1000, "actors": 2, "eval_episodes": 0, **harness.SMALL, **way.settings}
    arguments = *way.env(f"{launching.ENVS}:Jittery"), json.dumps(options), "-v", "--odd"
    done = launching.script(CALLER, tmp_path, *arguments)
    assert done.returncode == 0, done.stderr
    assert harness.trained_digest(tmp_path / "a") == harness.trained_digest(tmp_path / "b")
    first, second = json.loads(done.stdout)
    # Ray's client keeps a pool of threads, and a socket or two of each cluster.
    more_threads, more_files = (2, 4) if way.settings["launcher"] == "ray" else (0, 0)
    assert first[0] == second[0] == 1
    assert second[1] <= first[1] + more_threads and second[2] <= first[2] + more_files
