import contextlib
import functools
import itertools
import json

import envs
import gymnasium
import harness
import numpy as np
import pytest
from gymnasium import spaces
from harness import batch_of, rows_of

import repertory
from repertory import cli
from repertory.envs.batch import FIRST, LAST, MID
from repertory.envs.episodes import InfoAverager
from repertory.envs.evaluation import STEP_CAP, Cap, Scores, play
from repertory.job import agent_lookup
from repertory.loops.actor import Rollout
from repertory.runtime.nodes import Node


def evaluate(batch, episodes, max_steps=None):
    """The lengths of an idle policy's episodes, and how many of them were capped."""
    cap = Cap.of(max_steps, batch.time_limit)
    finished = play(batch, lambda batch: np.zeros(len(batch), int), episodes, cap)
    return sorted(each.length for each in finished), Scores.of(finished, cap, InfoAverager()).capped


@pytest.mark.parametrize(
    ("terminated", "truncated", "discount"), [(True, False, 0), (False, True, 1), (True, True, 0)]
)
def test_only_a_termination_has_discount_zero(terminated, truncated, discount):
    batch = batch_of(envs.Constant, length=2, terminated=terminated, truncated=truncated)
    steps = rows_of(batch, 3)
    assert [step.step_type[0] for step in steps] == [FIRST, MID, LAST, FIRST]
    assert [step.discount[0] for step in steps] == [1, 1, discount, 1]
    assert (batch.steps, [each[:3] for each in batch.episodes.take()]) == (2, [(2.0, 2, {})])


def test_dm_env_terminations_and_time_limits_stay_apart():
    steps = rows_of(batch_of(envs.DmGuess), 5)
    assert [step.discount[0] for step in steps if step.step_type[0] == LAST] == [0, 1]


def test_rewards_of_changing_types_and_a_reused_float64_array_arrive_intact():
    class Untidy(gymnasium.Env):
        observation_space, action_space = spaces.Box(0, 9, (1,), np.float64), spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            self.array = np.zeros(1)
            return self.array, {}

        def step(self, action):
            self.array += 1
            reward = [1, 2.5, np.float64(3), np.int8(4), np.array([5.0]), True][int(self.array[0]) - 1]
            return self.array, reward, False, False, {}

    steps = rows_of(batch_of(Untidy), 6)
    assert [step.reward[0] for step in steps] == [0, 1, 2.5, 3, 4, 5, 1]
    assert [step.fields[0][0, 0] for step in steps] == list(range(7))
    assert steps[0].fields[0].dtype == np.float32


def test_an_observation_that_does_not_fit_its_space_is_named():
    class Wrong(envs.Constant):
        observation_space = spaces.Box(0, 1, (3,))

    with pytest.raises(ValueError, match=r"observation has shape \(1,\), where its space has \(3,\)"):
        batch_of(Wrong).restart()


def test_images_stay_bytes_in_replay():
    image = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    experiment = harness.experiment("dqn", lambda: envs.Random(image, spaces.Discrete(2)), **harness.SMALL)
    items = Rollout(experiment.actor_setup, Node("actor")).gather(experiment.params.zeros(), 0)
    assert experiment.items.chunk(items).obs.dtype == np.uint8
    assert items.shape[1] < 1.05 * (experiment.plan.span + 1) * 32 * 32 * 3


@pytest.mark.parametrize(
    ("agent", "action_space", "answers"),
    [
        (
            "sac",
            spaces.Box(np.array([[0.0, -3]]), np.array([[1e-3, 50]]), dtype=np.float64),
            [[[0, 50]], [[1e-3, -3]]],
        ),
        ("ppo", spaces.Box(np.float32([0, -np.inf]), np.float32([0.1, np.inf])), [[0, 1], [0.1, -1]]),
        ("ppo", spaces.MultiDiscrete([2, 5], start=[1, -1]), [[1, 3], [2, -1]]),
        ("ppo", spaces.MultiBinary(3), [[1, 0, 1], [0, 1, 0]]),
    ],
)
@pytest.mark.slow
def test_agents_learn_from_every_field_of_a_nested_observation_and_act_inside_the_space(
    agent, action_space, answers, tmp_path
):
    env = functools.partial(envs.Cued, action_space, answers)
    config = {"hidden": [32], "learning_rate": 0.01, "discount": 0.0}
    config.update({"length": 32, "minibatch": 64} if agent == "ppo" else {"warmup": 200, "batch": 64})
    result = repertory.train(
        agent, env, steps=3000, launcher="inline", out=tmp_path, config={"agent": config}
    )
    assert result.updates > 0 and result.eval_return == 5
    policy = repertory.load_policy(tmp_path)
    for field, cue in itertools.product(range(5), (0, 1)):
        assert env().is_right(policy(envs.Cued.show(field, cue)), cue), (field, cue)
    assert action_space.contains(policy(envs.Cued.observation_space.sample()))


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1"])
def test_toy_text_needs_no_wrapper(env):
    """Given a factory and not a name, the checks before a run trace its policy and its update."""
    experiment = harness.experiment(agent_lookup.find_agent("dqn"), env, **harness.SMALL)
    with contextlib.closing(harness.EnvBatch(experiment.env, [0, 1])) as batch:
        lengths, capped = evaluate(batch, episodes=20)
    assert (len(lengths), capped) == (20, 0)


@pytest.mark.slow
def test_a_dm_env_factory_trains(tmp_path):
    env = f"{harness.SUPPORT / 'envs.py'}:DmGuess"
    result = harness.train_from_a_bad_start(
        "dqn", env, goal=2, steps=4000, launcher="inline", out=tmp_path, **harness.SMALL
    )
    assert cli.main(["eval", str(tmp_path), "--episodes", "2"]) == 0
    assert result.eval_return == 2


def test_every_env_has_its_own_seed_and_none_repeats_under_the_next_run_seed(tmp_path):
    options = {"actors": 2, "envs_per_actor": 3, "eval_episodes": 4, "env_kwargs": {"diary": str(tmp_path)}}
    for seed in (0, 1):
        out = tmp_path / f"run{seed}"
        repertory.train(
            harness.TICKER, envs.Counting, steps=400, seed=seed, launcher="inline", out=out, **options
        )
    seeds = [seed for file in tmp_path.glob("*.json") for seed in json.loads(file.read_text())["seeds"]]
    assert len(seeds) == len(set(seeds)) == 2 * (2 * 3 + 4 + 1), "the last is the launcher's own"


def test_evaluation_runs_exactly_the_episodes_asked_for_and_does_not_favour_short_ones():
    lengths = iter([0, 1, 1, 50])  # The first copy only shows its spaces.
    batch = batch_of(lambda: envs.Constant(length=next(lengths)), count=3)
    assert evaluate(batch, episodes=7) == ([1] * 5 + [50] * 2, 0)
    assert batch.steps == 105


@pytest.mark.parametrize(("max_steps", "length"), [(None, STEP_CAP), (25, 25)])
def test_evaluation_caps_an_env_that_never_ends(max_steps, length):
    scores = evaluate(batch_of(envs.Constant, terminated=False), episodes=2, max_steps=max_steps)
    assert scores == ([length] * 2, 2)


def test_evaluation_respects_a_factorys_own_long_time_limit():
    batch = batch_of(lambda: gymnasium.wrappers.TimeLimit(envs.Constant(terminated=False), STEP_CAP + 5))
    assert evaluate(batch, episodes=1) == ([STEP_CAP + 5], 0)


SCRIPT = """
import sys
import gymnasium
import repertory
import node
from gymnasium.envs.classic_control import CartPoleEnv

class Mine(CartPoleEnv):
    pass

gymnasium.register("Class-v0", entry_point=Mine, max_episode_steps=3)
gymnasium.register("Named-v0", entry_point="__main__:Mine", max_episode_steps=3)
agent, launcher, *names = sys.argv[1:]
for name in names:
    env = {"lambda": lambda: gymnasium.make("Named-v0")}.get(name, name)
    print(repertory.train(agent, env, steps=200, actors=1, launcher=launcher, out=name).eval_return)
"""
# Launchpad has a module of this name too.
BESIDE = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Beside(CartPoleEnv):
    pass

gymnasium.register("Beside-v0", entry_point=Beside, max_episode_steps=3)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "names"),
    [
        ("processes", ["Named-v0", "Class-v0", "lambda"]),
        pytest.param("launchpad", ["Beside-v0"], marks=pytest.mark.reverb),
    ],
)
def test_an_env_from_the_users_script_works_in_every_process(launcher, names, tmp_path, capsys):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "script.py").write_text(SCRIPT)
    (tmp_path / "code" / "node.py").write_text(BESIDE)
    done = harness.python("code/script.py", harness.TICKER, launcher, *names, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "3.0\n" * len(names)), done.stderr
    for name in names:
        if name == "Beside-v0":
            done = harness.python("-m", "repertory", "eval", name, cwd=tmp_path)
            assert done.returncode == 0 and done.stdout.startswith("Return 3.00"), done.stderr
        else:
            assert cli.main(["eval", str(tmp_path / name)]) == 2 and "Give --env" in capsys.readouterr().err
