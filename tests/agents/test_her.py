"""Hindsight: what the actors store, and what agents learn from it."""

import functools

import goal_envs
import gymnasium
import harness
import jax.numpy as jnp
import levels
import numpy as np
import psutil
import pytest
from goal_envs import OWN_GOAL, Walk

import repertory
from repertory.agents import her
from repertory.core import Agent, Policy, Replay, Report
from repertory.core.hindsight import Episode, GoalFunctions, Stretch
from repertory.data import transforms
from repertory.job import agent_lookup
from repertory.loops.actor import Rollout
from repertory.runtime.nodes import Node

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def watcher(task, relabel=her.future):
    """Acts on the time, remembers it, and reports its batches' share of relabelled steps."""

    def goals_of(obs):
        return obs if "desired_goal" in obs else obs["observation"]

    def act(params, carry, obs, context, key):
        time = goals_of(obs)["observation"][:, 0].astype(int)
        return time % 3, carry + 1, {"time": time, "steps": jnp.full(len(time), context.steps)}

    def update(state, batches, context, key):
        chunk = batches["replay"]
        is_relabelled = goals_of(chunk.obs)["desired_goal"][:, 0].ravel() > 0
        metrics = {"relabelled": jnp.mean(is_relabelled, where=chunk.weight[:, 0] > 0)}
        return state + 1, Report({**metrics, "actors_steps": jnp.max(chunk.extras["steps"])})

    agent = Agent(
        sources={"replay": Replay(length=3, batch=32, pack=4, warmup=200, ratio=0.25)},
        policy=Policy(act, lambda count, key: jnp.zeros(count, int)),
        init=lambda key: jnp.int32(0),
        update=update,
        publish=lambda state: state,
    )
    return her.add_on(agent, task, her.Config(her_copies=3), relabel=relabel)


def stored_steps(env, gathers=60, agent=watcher):
    """The first step of every stored window, after a check that no window's goal changes in an episode."""
    experiment = harness.experiment(agent, env, envs_per_actor=2)
    rollout = Rollout(experiment.actor_setup, Node("actor"))
    items = experiment.items.chunk(np.concatenate([rollout.gather(jnp.int32(0), 0) for _ in range(gathers)]))
    rollout.close()
    obs = items.obs if "desired_goal" in items.obs else items.obs["observation"]
    start = OWN_GOAL if obs["desired_goal"].dtype.kind == "i" else 0
    achieved, desired = (np.float64(obs[key]) + start for key in ("achieved_goal", "desired_goal"))
    is_real = ~items.first[:, 1:]
    assert (np.diff(desired)[is_real] == 0).all() and (np.diff(achieved)[is_real] == 1).all()
    assert not items.reward[~is_real].any() and not items.terminal[~is_real].any()
    fields = {"place": achieved[:, 1:], "goal": desired, "ends": items.first[:, 2:], **items.extras}
    fields.update({name: getattr(items, name) for name in ("action", "reward", "terminal", "carry")})
    return {name: each[:, :4][is_real[:, :4]] for name, each in fields.items()}


@pytest.mark.parametrize(
    "env",
    [
        Walk,
        pytest.param(functools.partial(Walk, discrete=True), id="Discrete goals with a start"),
        goal_envs.MaskedWalk,
        goal_envs.OnlyBatches,
        *(
            pytest.param(functools.partial(goal_envs.walks, mode=mode), id=mode)
            for mode in ("NextStep", "SameStep", "Disabled")
        ),
        slow(functools.partial(goal_envs.walks, kind="Async"), id="Async"),
    ],
)
def test_a_copy_has_a_later_goal_of_its_own_episode_and_the_reward_for_that(env):
    steps = stored_steps(env)
    (name, time), is_copy = np.divmod(steps["place"], 100_000), steps["goal"] != OWN_GOAL
    length = np.array([1, 2, 5, 40])[name.astype(int) % 4]
    ahead = (steps["goal"] - steps["place"])[is_copy]
    assert ahead.min() == 0 and (time[is_copy] + ahead <= length[is_copy]).all()
    assert ahead.max() > 20, "goals come from far beyond an item's 6 steps"
    assert 2.3 < is_copy.sum() / (~is_copy).sum() <= 3, "the episodes in progress have no copies yet"
    is_there = steps["goal"] == steps["place"]
    np.testing.assert_array_equal(steps["reward"], 10 * is_there + time / 4 + 100 * (time == 3))
    np.testing.assert_array_equal(steps["terminal"], (time == 5) & (length == 5))
    np.testing.assert_array_equal(steps["ends"], is_there | (time == length))
    for kept, expected in {"action": (time - 1) % 3, "time": time - 1, "carry": time - 1}.items():
        np.testing.assert_array_equal(steps[kept], expected, kept)


def test_termination_is_recomputed_and_the_steps_after_it_are_kept():
    steps = stored_steps(functools.partial(goal_envs.StopsNearGoal, lengths=(9,)))
    is_copy, ahead = steps["goal"] != OWN_GOAL, steps["goal"] - steps["place"]
    np.testing.assert_array_equal(steps["terminal"], np.isin(ahead, (0, 2)))
    np.testing.assert_array_equal(steps["ends"][is_copy], steps["terminal"][is_copy])
    assert np.ptp(np.bincount((steps["place"][is_copy] % 100_000).astype(int))[1:]) <= 1


def test_an_episode_that_never_ends_is_relabelled_in_parts(monkeypatch):
    monkeypatch.setattr(transforms, "_LONGEST_EPISODE", 30)
    steps = stored_steps(functools.partial(Walk, lengths=(0,)))
    copied = steps["place"][steps["goal"] != OWN_GOAL]
    copies = np.bincount((copied[copied // 100_000 == copied[0] // 100_000] % 100_000).astype(int))
    assert len(copies) > 150 and (copies[1:150] == 3).all()


def test_each_steps_goal_is_uniform_over_its_future():
    class Any:
        def compute_reward(self, achieved_goal, desired_goal, info):
            return 0.0

    episode = Episode(np.arange(4), np.full(4, -1), np.zeros(4), np.zeros(4, bool), [{}] * 4)
    random, counts = np.random.default_rng(0), np.zeros((4, 4))
    for _ in range(2000):
        for stretch in her.future(episode, GoalFunctions(Any()), random):
            counts[stretch.start : stretch.start + len(stretch.reward), stretch.goal] += 1
    np.testing.assert_allclose(counts / 2000, np.triu(np.ones((4, 4))) / [[4], [3], [2], [1]], atol=0.03)


def test_a_users_strategy_is_used_and_held_to_its_episode():
    def final(episode, goals, random, **changes):
        desired = np.broadcast_to(episode.achieved[-1], episode.achieved.shape)
        reward = goals.reward(episode.achieved, desired, episode.infos)
        yield Stretch(0, desired[0], reward, episode.terminal)._replace(**changes)

    env = functools.partial(Walk, lengths=(9,))
    steps = stored_steps(env, 10, functools.partial(watcher, relabel=final))
    assert set(steps["goal"][steps["goal"] != OWN_GOAL] % 100_000) == {9}
    faults = {
        "9 steps from step 1 does not lie in its episode of 9": functools.partial(final, start=1),
        "a reward and a terminal flag for each step": functools.partial(final, terminal=False),
        "NaN or infinity in a Stretch": functools.partial(final, reward=np.full(9, np.nan)),
        "more steps than `copies` copies": lambda *inputs: [*final(*inputs)] * 2,
    }
    for message, relabel in faults.items():
        with pytest.raises((ValueError, FloatingPointError), match=message):
            stored_steps(env, 10, functools.partial(watcher, relabel=relabel))


@pytest.mark.slow
@pytest.mark.ci
def test_copies_count_toward_neither_the_budget_nor_the_ratio_and_a_run_resumes(tmp_path):
    options = {"actors": 2, "envs_per_actor": 2, "eval_episodes": 0, "launcher": "inline"}
    result = repertory.train(watcher, Walk, steps=2000, out=tmp_path, **options)
    assert 2000 <= result.env_steps <= 2100 and result.updates == pytest.approx(0.25 * (2000 - 200), abs=8)
    assert np.mean(harness.series(tmp_path, "relabelled")) == pytest.approx(0.75, abs=0.06)
    for row in harness.metrics(tmp_path):  # Exploration schedules follow the real steps too.
        assert row.get("actors_steps", 0) <= row["env_steps"] + 500
    result = repertory.resume(tmp_path, agent=watcher, steps=3000)
    assert result.updates == pytest.approx(0.25 * (3000 - 200), abs=12)


@pytest.mark.slow
def test_with_no_ratio_copies_are_no_part_of_the_warm_up_and_the_policy_can_be_rebuilt(tmp_path, monkeypatch):
    options = {
        "steps": 800,
        "launcher": "inline",
        "eval_episodes": 0,
        "agent.replay_ratio": None,
        **harness.SMALL,
    }
    assert repertory.train("dqn+her", goal_envs.Grid, out=tmp_path, **options).updates == 0
    assert repertory.resume(tmp_path, steps=1300).updates > 0
    observation, _ = goal_envs.Grid().reset(seed=0)
    action = repertory.load_policy(tmp_path)(observation)
    monkeypatch.setattr("repertory.acting.exported_program.deserialize", None)
    assert repertory.load_policy(tmp_path)(observation) == action


@pytest.mark.slow
def test_actors_relabel_without_jax(tmp_path):
    def look(row):
        if row["updates"] and not seen:
            maps = psutil.Process(harness.pid(tmp_path, "actor")).memory_maps()
            seen.append(any("jaxlib" in each.path for each in maps))
        return "relabelled" in row and bool(seen)  # That stops the run.

    seen = []
    options = {"launcher": "processes", "inference": "learner", "actors": 1, "eval_episodes": 0}
    repertory.train(watcher, Walk, steps=10**6, out=tmp_path, callback=look, **options)
    assert seen == [False] and harness.last(tmp_path, "relabelled") > 0


def changed(**attributes):
    return type("Changed", (Walk,), attributes)


def with_spaces(**parts):
    def make_env():
        inner = Walk()
        kept = {
            key: each for key, each in {**inner.observation_space.spaces, **parts}.items() if each is not None
        }
        space = gymnasium.spaces.Dict(kept)
        return gymnasium.wrappers.TransformObservation(inner, lambda obs: space.sample(), space)

    return make_env


@pytest.mark.parametrize(
    ("agent", "env", "settings", "message"),
    [
        ("dqn+her", "CartPole-v1", {}, "lacks the key 'observation', .*'desired_goal', compute_reward"),
        ("dqn+her", with_spaces(achieved_goal=None), {}, r"lacks the key 'achieved_goal'\.$"),
        ("dqn+her", changed(compute_reward=None), {}, r"lacks compute_reward\.$"),
        ("dqn+her", with_spaces(desired_goal=gymnasium.spaces.Box(0, 1, (2,))), {}, "arrays of one shape"),
        ("dqn+her", changed(compute_reward=lambda *_: np.ones(3)), {}, "must give one number for one step"),
        ("dqn+her", changed(compute_reward=lambda *_: np.nan), {}, "NaN or infinity from .* compute_reward"),
        ("dqn+her", changed(compute_terminated=lambda self: 0), {}, r"compute_terminated\(achieved_goal, "),
        (
            "dqn+her",
            changed(compute_reward=lambda *step: step[3]["place"]),
            {},
            "same for every desired_goal",
        ),
        ("dqn+her", Walk, {"wrapper": gymnasium.wrappers.NormalizeReward}, "NormalizeReward's scale changes"),
        ("dqn+her", Walk, {"launcher": "compiled"}, r"compiled launcher cannot serve \+her"),
        ("ppo+her", Walk, {}, "learns single steps from replay, such as dqn"),
        ("r2d2+her", Walk, {}, "learns single steps from replay"),
    ],
)
def test_what_it_lacks_is_named_before_the_start(agent, env, settings, message):
    with pytest.raises(ValueError, match=message):
        harness.prepare(agent, env, **settings)


def test_a_reward_that_differs_from_compute_rewards_gets_a_notice():
    def notices(env):
        said = []
        harness.prepare(watcher, env, said.append)
        return " ".join(said)

    doubled = lambda: levels.doubled(Walk())  # noqa: E731
    assert "paid 0.5 where compute_reward gives 0.25" in notices(doubled) and not notices(Walk)


@pytest.mark.parametrize("kind", ["single", "vector"])
def test_gymnasiums_reward_wrappers_apply_to_relabelled_rewards_too(kind):
    def single():
        return gymnasium.wrappers.ClipReward(Walk(lengths=(2,)), 0.3, 7)

    def batch(num_envs):
        walks = gymnasium.vector.SyncVectorEnv([lambda: Walk(lengths=(2,))] * num_envs)
        return gymnasium.wrappers.vector.ClipReward(walks, 0.3, 7)

    steps = stored_steps(single if kind == "single" else batch, 10)
    unclipped = 10 * (steps["goal"] == steps["place"]) + steps["place"] % 100_000 / 4
    assert unclipped.max() > 10
    np.testing.assert_allclose(steps["reward"], np.clip(unclipped, 0.3, 7), rtol=1e-6)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("stops", [False, True])
def test_a_relabelled_success_terminates_if_real_ones_do(stops, dense):
    experiment = harness.experiment(watcher, goal_envs.Line, env_kwargs={"stops": stops, "dense": dense})
    rollout = Rollout(experiment.actor_setup, Node("actor"))
    items = [rollout.gather(jnp.int32(0), 0) for _ in range(40)]
    chunk = experiment.items.chunk(np.concatenate(items[20:]))
    real, obs = ~chunk.first[:, 1:], chunk.obs
    # The agent only ever goes right, so the copies are those whose goal is not the last rung.
    is_copy, is_there = (
        obs["desired_goal"][:, 1:, 0] < 5,
        (obs["desired_goal"] - obs["achieved_goal"] <= dense),
    )
    assert (real & is_copy & is_there[:, 1:, 0]).sum() > 50
    np.testing.assert_array_equal(chunk.terminal[real], stops & is_there[:, 1:, 0][real])


def test_a_goal_that_is_paid_only_at_an_episodes_end_is_accepted():
    def compute_reward(self, achieved, desired, info):
        return float(achieved == desired and self.time == self.length)

    late = changed(compute_reward=compute_reward)
    assert harness.prepare(watcher, late, env_kwargs={"lengths": [9]}).job.env.goals.fault is None


QUICK = {"hidden": [64, 64], "batch": 128, "warmup": 500, "discount": 0.9, "learning_rate": 2e-3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env", "steps"), [("dqn", goal_envs.Grid, 12_000), ("td3", goal_envs.reaching, 6000)]
)
def test_it_reaches_goals_that_the_agent_alone_does_not(agent, env, steps, tmp_path):
    options = {"steps": steps, "eval_every": steps, "eval_episodes": 50, "launcher": "inline"}
    options["config"] = {"agent": QUICK}
    assert repertory.train(f"{agent}+her", env, out=tmp_path / "her", **options).eval_return > -6
    if agent == "dqn":
        assert repertory.train(agent, env, out=tmp_path / "alone", **options).eval_return < -10


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ddpg", "flash-sac", "sac"])
def test_the_other_agents_that_learn_single_steps_take_it(agent):
    """Given a factory and not a name, the checks before a run trace its policy and its update."""
    built = harness.experiment(agent_lookup.find_agent(f"{agent}+her"), goal_envs.reaching).agent
    assert built.sources["experience"].hindsight


@pytest.mark.slow
@pytest.mark.oldest  # Only that environment has the package.
def test_it_trains_on_highway_envs_parking(tmp_path, capsys):
    pytest.importorskip("highway_env")
    options = {"steps": 700, "launcher": "inline", "eval_episodes": 0, "envs_per_actor": 2, **harness.SMALL}
    result = repertory.train(
        "sac+her", "highway_env:parking-v0", out=tmp_path, **options, **{"agent.warmup": 500}
    )
    assert result.updates == pytest.approx(200, abs=16) and "compute_reward" not in capsys.readouterr().err
