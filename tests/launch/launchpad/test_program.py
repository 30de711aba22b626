"""What is particular to a local run on Reverb."""

import harness
import launching
import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.reverb]


def test_it_works_after_tensorflow_and_reverb_are_imported_and_many_envs_do_not_flood_the_log(tmp_path):
    (tmp_path / "theirs.py").write_text(
        "import tensorflow, reverb, gymnasium\ndef env():\n    return gymnasium.make('CartPole-v1')"
    )
    code = """
    import theirs, agents, repertory
    options = dict(actors=1, envs_per_actor=200, eval_episodes=0, launcher="launchpad", out="run")
    repertory.train(agents.ticker, theirs.env, steps=8000, **options)
    """
    done = launching.script(code, tmp_path)
    assert done.returncode == 0 and harness.result(tmp_path / "run")["updates"] > 1500, done.stderr
    assert "pending items" not in (tmp_path / "run/logs/actor-0.log").read_text()


def test_with_fast_actors_and_a_slow_learner_memory_levels_off(tmp_path):
    (tmp_path / "large.py").write_text(
        "import gymnasium, numpy as np\n"
        "def env():\n"
        "    space = gymnasium.spaces.Box(0, 1, (5000,))\n"
        "    make = lambda obs: np.random.rand(5000)\n"
        "    return gymnasium.wrappers.TransformObservation(gymnasium.make('CartPole-v1'), make, space)"
    )
    words = [f"{tmp_path}/large.py:env", *launching.ENDLESS, "--launcher", "launchpad"]
    words += ["--agent.source", "queue", "--agent.update-seconds", 0.15]
    out, sizes = tmp_path / "run", []
    with harness.background("train", harness.TICKER, *words, "--out", out):
        for _ in range(2):
            launching.await_updates(out, 15)
            pids = {node["pid"] for node in harness.nodes(out)}
            sizes.append(sum(psutil.Process(pid).memory_info().rss for pid in pids))
    assert sizes[1] - sizes[0] < 30e6, "actors that ran free would add some 100 MB a second"
