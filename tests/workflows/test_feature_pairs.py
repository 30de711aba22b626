"""Each feature goes through a sweep, a resume, `eval` and `export`, and is still in effect in every one."""

import dataclasses
import json
import shutil
from collections.abc import Callable

import dials
import harness
import jax
import numpy as np
import pytest

import repertory
from repertory import cli

pytestmark = pytest.mark.slow

DIALS = harness.SUPPORT / "dials.py"
RUN = {"launcher": "inline", "actors": 1, "envs_per_actor": 2, "eval_episodes": 2, "eval_every": 64}
PPO = {"agent.hidden": [8], "agent.rollouts": 2, "agent.length": 16, "agent.minibatch": 32}
STEPS = 192


@dataclasses.dataclass
class Scenario:
    """A run with one feature, and the values that it must give.

    Attributes:
        score: the return of every evaluation.
        logged: the value of each metric, throughout the sweep and after the resume.
        last_seen: the observation on which the action in `info` is taken.
        after_sweep: checks the run folder that the sweep has left.
        after_resume: checks it again at the end.
    """

    score: float
    logged: dict
    agent: str = "ppo"
    env: str = "Dial"
    settings: dict = dataclasses.field(default_factory=PPO.copy)
    last_seen: object = dataclasses.field(default_factory=dials.LAST.copy)
    players: tuple = (None,)
    after_sweep: Callable = lambda out: None
    after_resume: Callable = lambda out: None


def wrappers(tmp_path):
    """The scaled reward defines the task, and the clipped one is only an aid to training."""
    scaled, clipped = f"{harness.SUPPORT / 'levels.py'}:Scaled=[3]", "gymnasium.wrappers:ClipReward=[0, 0.5]"
    settings = PPO | {"wrapper": [f"{DIALS}:mirrored", scaled, clipped]}
    return Scenario(3, {"episode_return": 3}, settings=settings, last_seen=-dials.LAST)


def batches(tmp_path):
    return Scenario(2, {"episode_return": 2}, env="mixed_levels")


def games(tmp_path):
    logged = {"episode_return": 2, "episode_return/left": 1, "eval_return/right": 3}
    settings = PPO | {"groups": "each"}
    return Scenario(2, logged, "mappo", "TwoDials", settings, players=("left", "right"))


def her(tmp_path):
    """The checkpoint has no replay buffer, so the resumed run must relabel episodes of its own."""
    settings = {"agent.hidden": [8], "agent.batch": 64, "agent.warmup": 64, "agent.capacity": 2000}
    return Scenario(
        1,
        {"episode_return": 1, "has_goal_reward": 1},
        f"ddpg+her+{DIALS}:logs_rewards",
        "GoalDial",
        settings | {"checkpoint_replay": False},
        last_seen=dials.with_goals(dials.LAST, 1),
    )


def curriculum(tmp_path):
    """The resume is not given the callback. Evaluations stay at the first level."""
    returns = []

    def raise_level(row, envs):
        if row["env_steps"] >= 64:
            envs.set_attr("level", 5.0)

    def after_sweep(out):
        returns.extend(harness.series(out, "episode_return"))
        assert (returns[0], returns[-1]) == (1, 5) and returns == sorted(returns)

    def after_resume(out):
        assert set(harness.series(out, "episode_return")[len(returns) :]) == {5}

    settings = PPO | {"callback": raise_level}
    return Scenario(1, {}, settings=settings, after_sweep=after_sweep, after_resume=after_resume)


def init_from(tmp_path):
    """The run learns too slowly to leave its source's policy, and the source is gone before the resume."""
    settings = PPO | {"agent.normalise_observations": False}
    faster = {"agent.learning_rate": 0.03, "seed": 7, "steps": STEPS}
    source = repertory.train("ppo", f"{DIALS}:Dial", out=tmp_path / "source", **RUN, **settings, **faster).out
    action = repertory.load_policy(source)(dials.LAST).item()
    assert abs(action - 1) > 0.05, "the source acts as an untrained policy does"
    return Scenario(
        1,
        {"episode_return": 1, "eval_info/action": action},
        settings=settings | {"init_from": source, "agent.learning_rate": 1e-8},
        after_sweep=lambda out: shutil.rmtree(source),
    )


def flax(tmp_path):
    kernels = []

    def note_kernel(out):
        state = harness.final_state(out)
        (name,) = (name for name in state if ".nets" in name and "torso" in name and "kernel" in name)
        assert state[name].shape == (2, 7) and not any(np.array_equal(state[name], old) for old in kernels)
        kernels.append(state[name])

    agent = f"{harness.SUPPORT / 'flax_agent.py'}:nnx_ppo"
    return Scenario(1, {"episode_return": 1}, agent, after_sweep=note_kernel, after_resume=note_kernel)


def check_metrics(scenario, rows):
    for name, value in {"eval_return": scenario.score, **scenario.logged}.items():
        values = [row[name] for row in rows if name in row]
        assert values and values == pytest.approx([value] * len(values), abs=1e-4), name


def exported_action(out, file, player, last_seen):
    """Checks that the export acts as `load_policy` does, and returns its action on `last_seen`."""
    assert cli.main(["export", str(out), "--out", str(file), *(["--player", player] if player else [])]) == 0
    stack = jax.tree.map(lambda leaf: np.float32([1, 0.7, 0.3, 0])[:, None] * leaf, last_seen)
    actions = np.asarray(repertory.load_export(file).call(stack))
    np.testing.assert_allclose(actions, repertory.load_policy(out)(stack, agent=player), atol=1e-5)
    assert np.ptp(actions) > 1e-4, "the actions do not depend on the observation"
    return actions[0].item()


@pytest.mark.parametrize("feature", [wrappers, batches, games, her, curriculum, init_from, flax])
def test_a_feature_holds_through_a_sweep_a_resume_an_evaluation_and_an_export(feature, tmp_path, capsys):
    scenario = feature(tmp_path)
    (swept,) = repertory.sweep(
        scenario.agent,
        f"{DIALS}:{scenario.env}",
        out=tmp_path / "all",
        steps=STEPS,
        **RUN | scenario.settings,
    )
    out, rows = swept.out, repertory.load_metrics(swept.out)
    assert swept.status == "finished" and swept.updates > 0
    check_metrics(scenario, rows)
    scenario.after_sweep(out)

    resumed = repertory.resume(out, steps=2 * STEPS)
    assert resumed.status == "finished" and resumed.env_steps >= 2 * STEPS and resumed.updates > swept.updates
    harness.assert_never_backwards(out)
    check_metrics(scenario, repertory.load_metrics(out)[len(rows) :])
    scenario.after_resume(out)

    capsys.readouterr()
    assert cli.main(["eval", str(out), "--episodes", "4", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["mean_return"] == resumed.eval_return == scenario.score

    file = tmp_path / "policy.jax"
    action = np.mean([exported_action(out, file, player, scenario.last_seen) for player in scenario.players])
    played = scores["info"]["action"], harness.last(out, "eval_info/action")
    assert played == pytest.approx((action, action), abs=1e-5)
