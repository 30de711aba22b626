"""Wide action bounds are used whole if they are real, and narrowed if they are placeholders."""

import functools
import itertools
import json
import types

import games
import gymnasium
import harness
import jax
import numpy as np
import pytest
from awkward_envs import WideBounds, quiz
from gymnasium import spaces

import repertory
from repertory.envs.actions import Actions
from repertory.job import resolve
from repertory.workflows import scoring
from repertory.workflows.init_from import source_run

STORED = harness.FIXTURES / "action-unit"


def job_of(env, arrays=None, **settings):
    return resolve.resolve("ppo", env, harness.ROOT, [({"launcher": "inline", **settings}, "")], arrays)


def rules_of(env, arrays=None, **settings):
    run = job_of(env, arrays, **settings).run
    return run.explore_near_zero, run.action_unit


def paying(reward, low, high=None):
    """A quiz whose reward is a function of the action alone."""
    low, high = (-np.float32(low), np.float32(low)) if high is None else (np.float32(low), np.float32(high))
    space = spaces.Box(np.atleast_1d(low), np.atleast_1d(high))
    return quiz(action_space=space, reward=lambda self, action: reward(*action.astype(float)))


def pendulum(bound, is_real):
    """Real bounds stand for the full torque. Within placeholders, the pendulum clips its torque to 2."""
    env, factor = gymnasium.make("Pendulum-v1"), 2 / bound if is_real else 1
    return gymnasium.wrappers.TransformAction(
        env, lambda action: factor * action, spaces.Box(-bound, bound, (1,))
    )


def diverges_above_20(action):
    assert abs(action) < 20
    return action


WHOLE, GUESSED = (False, None), (True, None)


@pytest.mark.parametrize("bound", [99, 100, 1e6])
def test_the_rewards_decide_how_bounds_are_taken_and_not_their_size(bound):
    assert rules_of(WideBounds, env_kwargs={"bound": bound, "best": 0.6 * bound}) == WHOLE
    assert rules_of(WideBounds, env_kwargs={"bound": bound, "best": 0.5}) == (True, 1)


CASES = {
    "the largest bounds": (functools.partial(WideBounds, 1e25), (True, 1)),
    "good actions between 1 and the bounds": (functools.partial(WideBounds, 1e6, 1000), (True, 1000)),
    "a real torque limit": (functools.partial(pendulum, 100, True), WHOLE),
    "a torque that the environment clips": (functools.partial(pendulum, 1e25, False), (True, 3)),
    "no reward at rest": (paying(lambda a: 60 - abs(a - 60), 100), WHOLE),
    "a reward only far from zero": (paying(lambda a: float(a > 500), 1000), WHOLE),
    "uneven placeholders": (paying(lambda a: -abs(a - 0.5), -1e9, 2e9), (True, 1)),
    "one-sided bounds": (paying(lambda a: -abs(a - 0.5), 0, 500), WHOLE),
    "ordinary bounds": (paying(lambda a: -abs(a - 0.5), 10), WHOLE),
    "real bounds of two sizes": (paying(lambda a, b: -abs(a - 20) - abs(b - 3e3) / 1e3, [30, 5e3]), WHOLE),
    "a simulator that diverges": (paying(diverges_above_20, 1000), (True, 10)),
    "rewards that show nothing": (paying(lambda a: 0.0, 100), GUESSED),
    "only a cost of acting": (paying(lambda a: -(a**2), 50), WHOLE),
}


@pytest.mark.parametrize("name", CASES)
def test_the_action_unit_is_measured(name):
    env, rules = CASES[name]
    assert rules_of(env) == rules


def test_noise_that_no_seed_repeats_is_not_taken_for_an_effect_of_the_actions():
    noise = np.random.default_rng(0)
    assert rules_of(paying(lambda a: noise.normal(), 50)) == WHOLE
    assert rules_of(paying(lambda a: noise.normal(0, 0.05) - abs(a / 100 - 0.6), 100)) == WHOLE
    assert rules_of(paying(lambda a: noise.normal() - a**2, 50))[1] in (1, 3)


def test_no_action_is_tried_far_beyond_the_first_that_does_harm():
    tried = []
    rules_of(paying(lambda a: tried.append(abs(a)) or -abs(a - 0.5), 1e25))
    assert 0.5 < max(tried) <= 3


def test_a_given_rule_is_kept_and_nothing_is_measured():
    steps = itertools.count()
    env = paying(lambda *action: 0 * next(steps), [-100, -99, 0, -200, -1e4], [100, 99, 500, 300, 1e4])
    assert job_of(env, explore_near_zero=False).task.action_scale == ()
    assert job_of(env, explore_near_zero=True).task.action_scale == (0.01, 1, 1, 1, 1e-4)
    task = job_of(env, action_unit=30).task
    assert task.action_scale == (1, 1, 1, 0.2, 0.2) and task.action_space == spaces.Box(-1, 1, (5,))
    assert next(steps) == 3, "each trial takes one step"
    with pytest.raises(ValueError, match="both an action_unit and explore_near_zero = false"):
        job_of(env, action_unit=30, explore_near_zero=False)


def test_a_narrowed_action_is_five_units_at_1_and_still_reaches_the_bounds():
    actions = Actions(spaces.Box(np.float32([-200, -2]), np.float32([300, 4])), unit=2)
    seen, own = np.float32([[0, 0], [-1, 1], [25, -1], [99, 9]]), [[0, 1], [-10, 4], [250, -2], [300, 4]]
    assert actions.decode(seen).tolist() == jax.jit(actions.decode)(seen).tolist() == own
    assert actions.encode(np.float32(own[:3])).tolist() == seen[:3].tolist()


def test_a_mask_is_honoured_while_the_continuous_part_is_measured():
    def reward(self, action):
        assert action[0] == 1
        return -abs(action[1][0] - 0.5)

    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-99, 99, (1,))])
    env = quiz(action_space=space, reward=reward, info=lambda self: {"action_mask": np.array([0, 1])})
    assert rules_of(env) == (True, 1)


@pytest.mark.parametrize(("largest", "rules"), [(100, WHOLE), (4, (True, 4))])
def test_a_policy_is_not_narrowed_away_from_a_datasets_actions(largest, rules):
    data = {"observations": np.arange(9) % 3, "actions": np.linspace(-largest, 1, 9)}
    assert rules_of(WideBounds, data) == rules


class Aim(games.OneStep):
    """`left` aims at 0.5 within wide bounds, and is paid minus its miss. `right` has a choice."""

    def action_space(self, agent):
        return spaces.Box(-99, 99, (1,)) if agent == "left" else spaces.Discrete(2)

    def pay(self, actions):
        return {"left": -abs(float(actions["left"][0]) - 0.5), "right": 0.0}


def test_a_games_agents_get_the_action_unit():
    env = job_of(Aim).env
    assert env.task(group="left").action_scale == (0.2,) and env.rules_in_effect.action_unit == 1
    assert env.roster.actions["left"].decode(np.ones((1, 1))).item() == 5


def test_an_opponents_actions_keep_their_meaning_under_another_action_unit(monkeypatch):
    own, theirs = (job_of(Aim, action_unit=unit).env for unit in (1, 2))
    monkeypatch.setattr(scoring, "SavedPolicy", lambda *arguments: types.SimpleNamespace(env=theirs))
    monkeypatch.setattr(scoring, "_as_player", lambda policy: lambda games: {"left": np.float32([[0.5]])})
    actions = scoring._opponent("theirs", own.roster, True, 0)(None)
    assert own.roster.actions["left"].decode(actions["left"]).item() == 0.5 * 5 * 2


def test_a_run_takes_the_action_unit_of_its_source_unless_it_is_given_a_rule():
    def rules(**given):
        layers = source_run.with_source_settings("ppo", [({"init_from": str(STORED), **given}, "")], print)
        run = resolve.resolve("ppo", WideBounds, harness.ROOT, layers).run
        return run.explore_near_zero, run.action_unit

    assert [rules(), rules(action_unit=2), rules(explore_near_zero=False)] == [(True, 3), (True, 2), WHOLE]


PPO = {"rollouts": 8, "length": 16, "epochs": 4, "learning_rate": 0.01}
SAC = {"warmup": 200, "batch": 64, "learning_rate": 0.005, "alpha": 0.05}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "bound", "best"), [("ppo", 100, 0.5), ("ppo", 1e25, 0.5), ("ppo", 100, 60), ("sac", 1e25, 0.5)]
)
def test_an_agent_learns_within_wide_bounds_whether_or_not_they_are_all_in_use(
    agent, bound, best, tmp_path, capsys
):
    config = {"agent": {"hidden": [16], "discount": 0.0, **(PPO if agent == "ppo" else SAC)}}
    options = {"launcher": "inline", "eval_every": 10**6, "env_kwargs": {"bound": bound, "best": best}}
    steps = 8000 if agent == "ppo" else 3000
    assert (
        repertory.train(agent, WideBounds, steps=steps, config=config, out=tmp_path, **options).eval_return
        > -0.5
    )
    assert ("--explore-near-zero false" in capsys.readouterr().err) == (best < 1)
    assert repertory.load_policy(tmp_path)(2).item() == pytest.approx(best, rel=0.25)
    stored = json.loads((tmp_path / "policy/policy.json").read_text())
    assert (stored["format"], "action_unit" in stored["rules"]) == ((4, True) if best < 1 else (2, False))
