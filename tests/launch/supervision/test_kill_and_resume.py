"""A run whose every process is killed at once, as by a power cut, goes on and still learns."""

import contextlib

import harness
import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.ci]


def test_a_killed_run_resumes_from_its_checkpoint_and_learns_its_task(any_launcher, tmp_path):
    words = [
        "train",
        "dqn",
        f"{harness.SUPPORT / 'envs.py'}:Delayed",
        "--launcher",
        any_launcher,
        "--actors",
        1,
    ]
    words += ["--steps", "1e8", "--checkpoint-every", 0.2, "--agent.hidden", 32, "--agent.warmup", 200]
    # The run that is killed cannot learn, so the return at the end is the resumed run's own work.
    words += ["--agent.learning-rate", 1e-12, "--agent.schedule", "constant", "--out", tmp_path]

    def saved_updates():
        with contextlib.suppress(IndexError, OSError):
            return harness.manifest(tmp_path)["updates"]
        return 0

    with harness.background(*words) as run:
        harness.wait_until(saved_updates)
        family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        for process in family:
            if process.pid == run.pid or process.pid in [node["pid"] for node in harness.nodes(tmp_path)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        harness.wait_until(lambda: not any(harness.is_alive(each.pid) for each in family), 15)
    updates, steps = saved_updates(), harness.steps_done(tmp_path) + 3000
    assert not (tmp_path / "result.json").exists()
    done = harness.python(
        "-m", "repertory", "resume", tmp_path, "--steps", steps, "--agent.learning-rate", 1e-3
    )
    assert done.returncode == 0, done.stderr
    assert f"and {updates:,} updates" in done.stderr and "refilled" not in done.stderr
    result = harness.result(tmp_path)
    assert (
        result["eval_return"] == 1 and harness.final_state(tmp_path)[".count"] == result["updates"] > updates
    )
    harness.assert_never_backwards(tmp_path)
