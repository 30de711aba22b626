"""Batches of environments: a user's vector environment in each autoreset mode, ale-py's, and EnvPool's."""

import contextlib
import functools
import importlib.util
import json

import agents
import awkward_envs
import envs
import gymnasium
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from counting import AGE, REWARD, TERMINAL, assert_unaltered, kept, rows_by_env, steps_in_diaries
from counting import FIRST as IS_FIRST
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import repertory
from repertory import cli
from repertory.core import Queue, Replay
from repertory.envs import maker
from repertory.envs.batch import EnvBatch
from repertory.envs.vector_batch import VectorBatch
from repertory.loops.actor import Rollout
from repertory.runtime.nodes import Node

FILE = harness.SUPPORT / "envs.py"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
every_mode = pytest.mark.parametrize("mode", [mode.value for mode in AutoresetMode])
needs_atari = pytest.mark.skipif(importlib.util.find_spec("ale_py") is None, reason="needs the extra atari")
needs_envpool = pytest.mark.skipif(
    importlib.util.find_spec("envpool") is None, reason="needs the extra envpool"
)


def gathered(experiment, times, params):
    """The windows of the items that an actor gathers, and that actor's Rollout."""
    rollout, layout = Rollout(experiment.actor_setup, Node("actor")), experiment.items
    items = np.concatenate([rollout.gather(params, 0) for _ in range(times)])
    count = len(items)
    chunks = [
        layout.window(layout.chunk(items), np.full(count, k), np.ones(count))
        for k in range(layout.geometry.pack)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *chunks), rollout


def counted(source, mode, times):
    agent = agents.recording_agent(source, 1)
    experiment = harness.experiment(agent, envs.counting_batch, envs_per_actor=3, env_kwargs={"mode": mode})
    chunk, rollout = gathered(experiment, times, jnp.int32(0))
    return {**chunk._asdict(), **chunk.extras}, rollout


def assert_real_steps_once_each(windows):
    """Padding aside, each step is unaltered, and none is missing or repeated. Returns their number."""
    real = windows["weight"] > 0
    seeds, rows, after = (
        each[real] for each in (*np.moveaxis(windows["obs"][:, :-1], 2, 0), windows["obs"][:, 1:, 1])
    )
    np.testing.assert_array_equal(after, rows + 1, "an episode's last observation is kept")
    np.testing.assert_array_equal(windows["reward"][real], REWARD[rows])
    np.testing.assert_array_equal(windows["terminal"][real], TERMINAL[rows], "a time limit is no termination")
    np.testing.assert_array_equal(windows["action"][real], rows % 3)
    np.testing.assert_array_equal(windows["age"][real], AGE[rows], "a pause leaves the memory alone")
    for seed in set(seeds):
        own = sorted(rows[seeds == seed])
        assert own == [row for row in range(own[0], own[-1] + 1) if not IS_FIRST[row + 1]]
    return real.sum()


@every_mode
@pytest.mark.parametrize(("pack", "stride"), [(1, 1), (4, 1), (3, 2)])
def test_every_row_of_a_batch_starts_exactly_one_window_of_replay(mode, pack, stride):
    windows, _ = counted(Replay(length=3, warmup=0, ratio=None, pack=pack, stride=stride), mode, 15)
    assert_unaltered(windows)
    by_env = rows_by_env(windows, 0).values()
    assert sorted(rows[0] for rows in by_env) == [0, 2, 5] and min(map(len, by_env)) > 10 * pack
    assert all(rows == list(range(rows[0], rows[-1] + 1, stride)) for rows in by_env)


@every_mode
@pytest.mark.parametrize("length", [1, 6])
def test_a_round_holds_every_step_that_a_batch_took_in_it(mode, length):
    windows, rollout = counted(Queue(length=length, batch=3), mode, 20)
    assert len(windows["obs"]) == 3 * 20
    assert assert_real_steps_once_each(windows) == rollout.env_steps > 10 * length
    episodes = [each[:2] for each in rollout.take_episodes()]
    assert {(1, 1), (3 + 4, 2)} <= set(episodes) and {length for _, length in episodes} <= {1, 2, 3, 4, 7}


@every_mode
def test_whole_episodes_come_from_a_batch(mode):
    windows, _ = counted(Queue(length=8, batch=3, episodes=True), mode, 3)
    assert windows["weight"].sum() > 9 and windows["first"][:, 0].all()
    np.testing.assert_array_equal(windows["reward"], windows["obs"][:, 1:, 1] * windows["weight"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "max_lag", "where"),
    [
        *((mode.value, max_lag, {"launcher": "inline"}) for mode in AutoresetMode for max_lag in (0, 2)),
        ("SameStep", 0, {"launcher": "processes", "inference": "learner"}),
    ],
)
def test_a_batch_delivers_every_reward_once_to_the_learner(mode, max_lag, where, tmp_path):
    agent, out = agents.recording_agent(Queue(length=5, batch=8, max_lag=max_lag), room=200), tmp_path / "run"
    options = {"actors": 2, "envs_per_actor": 4, "eval_episodes": 0, "out": out, **where}
    kwargs = {"mode": mode, "diary": str(tmp_path)}
    result = repertory.train(agent, envs.counting_batch, steps=2000, env_kwargs=kwargs, **options)
    unlearned = result.env_steps - assert_real_steps_once_each(kept(harness.final_state(out)))
    assert result.env_steps == steps_in_diaries(tmp_path)
    assert unlearned == 0 if max_lag == 0 else unlearned < 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "steps", "mode"),
    [("dqn", 4000, "NextStep"), ("dqn", 4000, "Disabled"), ("a2c", 20_000, "SameStep")],
)
def test_values_bootstrap_at_a_batchs_time_limit(agent, steps, mode, tmp_path):
    def batch(num_envs):
        copies = [functools.partial(envs.Constant, 2 + i % 3, False, True) for i in range(num_envs)]
        return gymnasium.vector.SyncVectorEnv(copies, autoreset_mode=mode)

    config = {"discount": 0.5, "hidden": [16], "learning_rate": 0.01}
    config.update({"normalise_returns": False} if agent == "a2c" else {"target_every": 20})
    repertory.train(agent, batch, steps=steps, launcher="inline", out=tmp_path, config={"agent": config})
    (name,) = {name for row in harness.metrics(tmp_path) for name in row if name.endswith("/value")}
    assert harness.last(tmp_path, name) == pytest.approx(2.0, rel=0.05)


@every_mode
@pytest.mark.parametrize(
    "member", [envs.Masked, slow(awkward_envs.MaskMethod), slow(awkward_envs.TwoChoices)]
)
def test_a_batchs_masks_are_honoured(member, mode):
    """Each of these environments raises on a forbidden action."""
    env = functools.partial(envs.batch_of, member, mode=mode)
    experiment = harness.experiment("ppo", env, **{"agent.length": 25, **harness.SMALL})
    chunk, _ = gathered(experiment, 1, experiment.params.zeros())
    masks = chunk.obs["action_mask"][:, :-1][chunk.weight > 0]
    assert masks.any(1).all() and not masks.all()


@pytest.mark.slow
@every_mode
def test_nested_observations_and_actions_cross_a_batch(mode):
    seen = spaces.Dict(a=spaces.Discrete(3, start=5), b=spaces.Tuple([spaces.Box(1, 2, (2,))]))
    actions = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 2, (1,))])
    member = lambda: gymnasium.wrappers.TimeLimit(envs.Random(seen, actions), 3)  # noqa: E731
    job, experiment, _ = harness.prepare(
        "ppo", lambda num_envs: envs.batch_of(member, num_envs, mode), **harness.SMALL
    )
    chunk, _ = gathered(experiment, 1, experiment.params.zeros())
    assert set(chunk.obs["a"].ravel()) == {0, 1, 2} and chunk.obs["b"][0].min() >= 1
    assert job.env.time_limit == 3


@every_mode
def test_members_that_are_different_tasks_count_alike_in_every_score(mode, tmp_path, capsys):
    (tmp_path / "tasks.py").write_text(
        "import envs, gymnasium\n"
        "def make(num_envs):\n"
        "    task = lambda i: lambda: gymnasium.wrappers.TimeLimit(envs.Constant(99), (1, 2, 6)[i % 3])\n"
        f"    return gymnasium.vector.SyncVectorEnv(map(task, range(num_envs)), autoreset_mode={mode!r})\n"
    )
    env, out, data = f"{tmp_path}/tasks.py:make", tmp_path / "run", tmp_path / "data.npz"
    options = {"steps": 30, "envs_per_actor": 3, "eval_episodes": 1, "eval_every": 30, "launcher": "inline"}
    assert repertory.train(harness.TICKER, env, out=out, **options).eval_return == 3
    for more, returns in ([], [1, 1, 2, 2, 6, 6]), (["--max-steps", "4"], [1, 1, 2, 2, 4, 4]):
        assert cli.main(["eval", str(out), "--json", "--episodes", "4", *more]) == 0
        assert sorted(json.loads(capsys.readouterr().out)["returns"]) == returns
    assert cli.main(["record", str(out), "--episodes", "3", "--out", str(data)]) == 0
    assert np.flatnonzero(np.load(data)["timeouts"]).tolist() == [0, 2, 8]
    on_learner = {"launcher": "processes", "inference": "learner", "envs_per_actor": 6}
    assert harness.prepare(harness.TICKER, env, **on_learner).job.splits == (6,)
    settings = {"agent.episodes": 3, "agent.max_length": 4, **harness.SMALL}
    experiment = harness.experiment("reinforce", env, **settings)
    chunk, rollout = gathered(experiment, 2, experiment.params.zeros())
    assert chunk.weight.sum(1).tolist() == [1, 2, 4] * 2 and rollout.env_steps == 14


def test_an_aid_to_training_in_another_process_is_refused_since_the_returns_before_it_are_unknown():
    def factory(num_envs):
        return gymnasium.make_vec(
            "CartPole-v1", num_envs, "async", wrappers=[gymnasium.wrappers.NormalizeReward]
        )

    with pytest.raises(
        ValueError, match=r"Wrap the whole batch in gymnasium\.wrappers\.vector\.NormalizeReward"
    ):
        harness.prepare("dqn", factory)


def with_mode(declared, real="NextStep"):
    def factory(num_envs):
        batch = envs.batch_of(envs.Constant, num_envs, real)
        batch.metadata = {} if declared is None else {"autoreset_mode": declared}
        return batch

    return factory


@pytest.mark.parametrize(
    ("factory", "kwargs", "message"),
    [
        (lambda num_envs: envs.counting_batch(16), {}, "called with num_envs=1.*has num_envs=16"),
        (
            lambda num_envs: envs.counting_batch(min(num_envs, 4)),
            {},
            "called with num_envs=8.*has num_envs=4",
        ),
        (lambda: envs.counting_batch(8), {}, "needs an argument named `num_envs`"),
        (envs.counting_batch, {"num_envs": 8}, "env_kwargs must leave it out"),
        (with_mode(None), {}, "autoreset mode is None"),
        (with_mode("Sometimes"), {}, "autoreset mode is 'Sometimes'"),
        (with_mode("NextStep", real="SameStep"), {}, "which belongs to SAME_STEP"),
        (with_mode("SameStep"), {}, "has ended with no info"),
    ],
)
def test_a_batch_that_is_not_what_it_should_be_is_refused_at_the_start(factory, kwargs, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        repertory.train("dqn", factory, env_kwargs=kwargs, envs_per_actor=8, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_plain_environments_own_num_envs_argument_keeps_its_default():
    def factory(num_envs=3):
        assert num_envs > 1
        return envs.Random(spaces.Discrete(num_envs), spaces.Discrete(2))

    job = harness.prepare("dqn", factory).job
    assert job.env.observation_space.n == 3 and not job.env.make_env.batched


def test_a_batchs_default_size_is_replaced():
    job = harness.prepare("dqn", functools.partial(envs.counting_batch, num_envs=5)).job
    assert job.env.make_env.batched and job.env.make_env.batch(3, 0).num_envs == 3


@every_mode
def test_the_last_observation_is_kept_when_a_member_reuses_its_array(mode):
    class Reusing(gymnasium.ObservationWrapper):
        def __init__(self):
            super().__init__(envs.Counting())
            self.array = np.zeros(2, np.int32)

        def observation(self, observation):
            self.array[:] = observation
            return self.array

    agent = agents.recording_agent(Queue(length=30, batch=2), 1)
    experiment = harness.experiment(agent, functools.partial(envs.batch_of, Reusing, mode=mode))
    chunk, _ = gathered(experiment, 1, jnp.int32(0))
    assert_unaltered({**chunk._asdict(), **chunk.extras})


def own_envpool(num_envs):
    import envpool

    return envpool.make("CartPole-v1", env_type="gymnasium", num_envs=num_envs)


@pytest.mark.parametrize(
    ("env", "kwargs", "notice"),
    [
        (lambda: gymnasium.wrappers.NormalizeReward(envs.Constant()), {}, "from before NormalizeReward"),
        (lambda num_envs: envs.Constant(), {}, "stepped one by one"),
        pytest.param(own_envpool, {}, "all actors may see the same episodes", marks=needs_envpool),
        pytest.param("envpool/CartPole-v1", {"seed": 3}, "gets the same seed", marks=needs_envpool),
    ],
)
def test_a_batch_that_would_mislead_gets_a_notice(env, kwargs, notice):
    notices = []
    harness.prepare("dqn", env, notices.append, env_kwargs=kwargs)
    assert len(notices) == 1 and notice in notices[0]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_an_id_that_a_script_registered_goes_along_with_its_batchs_factory(kind):
    gymnasium.register("Own-v0", envs.Constant)
    try:
        job = harness.prepare("dqn", lambda num_envs: gymnasium.make_vec("Own-v0", num_envs, kind)).job
    finally:
        del gymnasium.registry["Own-v0"]
    assert job.env.make_env.registered.id == "Own-v0"


def test_one_vector_environment_in_a_process_is_enough_for_many_environments():
    open_batches = []

    def factory(num_envs):
        assert not any(not batch.closed for batch in open_batches), "one simulator at a time"
        open_batches.append(envs.counting_batch(num_envs))
        return open_batches[-1]

    job = harness.prepare("dqn", factory, launcher="processes", inference="learner", envs_per_actor=6).job
    assert job.env.why_only_one and job.splits == (6,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "launcher"),
    [
        (f"{FILE}:native_cartpole", "inline"),
        pytest.param("envpool/CartPole-v1", "processes", marks=needs_envpool),
    ],
)
def test_a_batch_learns_and_its_run_resumes_evaluates_records_and_loads(env, launcher, tmp_path, capsys):
    out, data = tmp_path / "run", tmp_path / "data.npz"
    repertory.train("ppo", env, steps=10_000, launcher="inline", out=out)
    assert repertory.resume(out, steps=25_000, launcher=launcher, actors=2).eval_return > 200
    assert cli.main(["eval", str(out), "--episodes", "3"]) == 0 and "Return" in capsys.readouterr().out
    assert cli.main(["record", str(out), "--episodes", "2", "--out", str(data)]) == 0
    assert 400 < np.load(data)["rewards"].sum() <= 1000
    assert repertory.load_policy(out)(np.zeros(4)) in (0, 1)


@needs_envpool
def test_envpool_is_seeded_knows_its_time_limit_and_names_a_mistyped_task():
    job = harness.prepare("dqn", "envpool/CartPole-v1").job
    starts = [job.env.make_env.batch(2, seed).reset()[0].tolist() for seed in (1, 1, 9)]
    assert starts[0] == starts[1] != starts[2] and job.env.time_limit == 500
    with pytest.raises(ValueError, match="Did you mean 'envpool/CartPole-v1'"):
        harness.prepare("dqn", "envpool/Cartpole-v1")


def test_an_id_that_the_user_has_registered_wins_over_envpool():
    gymnasium.register("envpool/Own-v0", envs.Constant)
    try:
        assert maker.find_env("envpool/Own-v0").entry_point is envs.Constant
    finally:
        del gymnasium.registry["envpool/Own-v0"]


@needs_atari
@pytest.mark.slow
@pytest.mark.parametrize("game", [pytest.param("Pong", marks=pytest.mark.ci), "Breakout"])
def test_atari_batches_show_what_single_games_show(game, monkeypatch):
    """With no sticky actions and no random start, the two play the very same game."""
    from ale_py import vector_env

    monkeypatch.setattr(
        vector_env, "AtariVectorEnv", functools.partial(vector_env.AtariVectorEnv, noop_max=0)
    )
    preprocessing = functools.partial(gymnasium.wrappers.AtariPreprocessing, noop_max=0)
    monkeypatch.setattr(gymnasium.wrappers, "AtariPreprocessing", preprocessing)
    kwargs = {"repeat_action_probability": 0.0, "max_num_frames_per_episode": 1200}
    spec = harness.spec_of(maker.find_env(f"ALE/{game}-v5"), **kwargs)
    with (
        contextlib.closing(EnvBatch(spec, [0])) as single,
        contextlib.closing(VectorBatch(spec, [0])) as batch,
    ):
        rows = single.row, batch.row
        single.restart(), batch.restart()
        for action in np.random.default_rng(0).integers(single.actions.own.n, size=(700, 1)):
            assert rows[0][:3] == rows[1][:3]
            difference = np.abs(rows[0].fields[0].astype(int) - rows[1].fields[0])
            assert difference.max() <= 1, rows[0].step_type
            single.step(action), batch.step(action)
        assert (finished := [each[:2] for each in batch.episodes.take()])[1:]
        assert [each[:2] for each in single.episodes.take()] == finished


@needs_atari
def test_atari_is_stepped_in_batches_with_each_frame_stored_once_unless_its_settings_rule_that_out():
    settings = {"agent.capacity": 2000, "agent.warmup": 1000, "agent.pack": 4}
    job, experiment, _ = harness.prepare("dqn", "ALE/Pong-v5", **settings)
    assert job.env.make_env.batched and experiment.items.stacked
    assert not harness.prepare(
        "dqn", "ALE/Pong-v5", env_kwargs={"difficulty": 1}, **settings
    ).job.env.make_env.batched


class FailingStep(envs.Constant):
    def step(self, action):
        raise RuntimeError("a rare fault")


def test_an_async_batch_whose_worker_fails_in_the_trial_is_left_to_the_actors():
    said = []
    harness.prepare(
        "dqn", lambda num_envs: gymnasium.vector.AsyncVectorEnv([FailingStep] * num_envs), said.append
    )
    assert "could not be checked here: RuntimeError: a rare fault" in " ".join(said)
