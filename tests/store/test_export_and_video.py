"""`export` and `eval --video`."""

import functools
import json

import envs
import harness
import jax
import numpy as np
import pytest
from gymnasium import spaces
from jax import export

import repertory
from repertory import cli

FIXTURE = harness.FIXTURES / "launchpad-dqn-1"
ALONE = """
import sys
sys.modules.update(dict.fromkeys(["repertory", "haiku", "gymnasium", "distrax"]))
import numpy as np
from jax import export
policy = export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
print(policy.call(np.array([[0, 0, 0.1, 1], [0, 0, -0.1, -1], [0, 0, 0.1, 1]])).tolist())
"""


def exported(out, file):
    assert cli.main(["export", str(out), "--out", str(file)]) == 0
    return export.deserialize(bytearray(file.read_bytes()))


@pytest.mark.oldest
def test_an_export_runs_with_jax_alone_and_lowers_for_a_gpu(tmp_path):
    program = exported(FIXTURE, tmp_path / "policy.jax")
    assert json.loads(harness.python("-c", ALONE, tmp_path / "policy.jax").stdout) == [1, 0, 1]
    assert jax.jit(program.call).trace(np.zeros((1, 4))).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
def test_an_export_matches_the_policy_with_normalisation_scaling_and_memory(tmp_path):
    space = spaces.Dict(
        place=spaces.Box(90, 110, (2,), np.float64), rest=spaces.Tuple([spaces.Discrete(3, start=5)])
    )
    env = functools.partial(envs.Random, space, envs.Aim.action_space)
    options = {
        "agent.memory": "transformer",
        "agent.learning_rate": 0.003,
        "eval_episodes": 0,
        **harness.SMALL,
    }
    repertory.train("a2c", env, steps=600, launcher="inline", out=tmp_path / "run", **options)
    live, program = (
        repertory.load_policy(tmp_path / "run"),
        exported(tmp_path / "run", tmp_path / "policy.jax"),
    )
    space.seed(0)
    for count in (1, 5):
        live.reset()
        state = np.zeros((count, program.in_avals[-1].shape[1]), np.uint32)
        for _ in range(3):
            obs = jax.tree.map(lambda *rows: np.stack(rows), *(space.sample() for _ in range(count)))
            action, state = program.call(obs, state)
            np.testing.assert_allclose(action, live(obs), rtol=1e-4, atol=1e-5)
        afresh, _ = program.call(obs, 0 * state)
        assert not np.allclose(action, afresh, rtol=1e-4, atol=1e-5), "the memory must matter"


@pytest.mark.slow
def test_an_export_takes_masks(tmp_path):
    repertory.train("dqn", envs.Masked, steps=100, launcher="inline", out=tmp_path / "run", **harness.SMALL)
    program = exported(tmp_path / "run", tmp_path / "policy.jax")
    assert program.call(np.zeros(3, int), np.eye(3, dtype=np.int8)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", ["gif", "mp4"])
def test_a_video_has_the_first_episodes_frames(kind, tmp_path, monkeypatch):
    import av

    monkeypatch.delenv("DISPLAY", raising=False)
    file = tmp_path / f"film.{kind}"
    assert cli.main(["eval", str(FIXTURE), "--episodes", "2", "--max-steps", "8", "--video", str(file)]) == 0
    with av.open(file) as film:
        frames = [frame.to_ndarray(format="rgb24") for frame in film.decode()]
    assert len(frames) == {"gif": 5, "mp4": 9}[kind] and frames[0].shape == (400, 600, 3)
    assert (frames[0] != frames[-1]).any()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval", FIXTURE, "--video", "film.avi"], "should end in .gif or .mp4"),
        (["export", FIXTURE, "--out", "."], "is a folder"),
        (["export", "nowhere", "--out", "policy.jax"], "There is no folder"),
        (["report", "."], "is not a run folder"),
    ],
)
def test_bad_input_is_named(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(list(map(str, words))) == 2 and message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
