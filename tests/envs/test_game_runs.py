"""Agents learn games whose best play is known, and their policies are scored, loaded and exported."""

import dataclasses
import functools
import json

import games
import haiku as hk
import harness
import jax
import numpy as np
import pytest

import repertory
from repertory import cli
from repertory.agents import mappo
from repertory.core import Chunk, Context, distrax
from repertory.job import agent_lookup

GAMES = harness.SUPPORT / "games.py"
ZERO = np.zeros(1, np.float32)
PPO = {"agent.length": 32, "agent.learning_rate": 3e-3, "agent.hidden": 16, "launcher": "inline"}


def evaluate(capsys, out, *flags):
    capsys.readouterr()
    assert cli.main(["eval", str(out), "--json", *map(str, flags)]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.ci
def test_one_policy_tells_its_agents_apart_and_acts_for_each_by_name(tmp_path, capsys):
    assert repertory.train("ppo", f"{GAMES}:Roles", steps=1500, out=tmp_path, **PPO).eval_return == 1
    policy = repertory.load_policy(tmp_path)
    assert (
        policy({"left": ZERO, "right": ZERO}) == {"left": 0, "right": 1} and policy(ZERO, agent="right") == 1
    )
    assert policy.observation_space["left"].shape == (1,)
    with pytest.raises(ValueError, match="Name one of the game's agents"):
        policy(ZERO)
    with pytest.raises(ValueError, match="Did you mean 'left'"):
        policy(ZERO, agent="lef")
    assert evaluate(capsys, tmp_path)["agent_returns"] == {"left": 1, "right": 1}
    assert repertory.load_agent(tmp_path, player="left").action_probabilities(ZERO)[0] > 0.8
    exported = repertory.load_export(repertory.export(tmp_path, tmp_path / "right.jax", player="right"))
    assert exported.call(np.zeros((2, 1))).tolist() == [1, 1]
    repertory.train("ppo", games.Roles, steps=1, init_from=tmp_path, out=tmp_path / "next", launcher="inline")
    assert harness.series(tmp_path / "next", "eval_return")[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(agent_lookup.AGENTS.keys() - {*harness.OFFLINE, "dagger"}))
def test_every_agent_that_gathers_experience_serves_a_game_of_two_groups(name):
    """Given a factory and not a name, the checks before a run trace its policy and its update."""
    settings = {"groups": "each", "env_kwargs": {"continuous": name in harness.CONTINUOUS}}
    job = harness.prepare(agent_lookup.find_agent(name), games.Roles, **settings).job
    assert list(job.env.roster.groups) == ["left", "right"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("dqn+rnd", 2500), ("reinforce", 4000), ("td3", 2500)])
def test_each_group_learns_its_own_role(name, steps, tmp_path):
    settings = {"groups": "each", "launcher": "inline", "steps": steps, "eval_every": steps}
    settings |= {"env_kwargs": {"continuous": name == "td3"}, "agent.hidden": 32, "agent.learning_rate": 3e-3}
    assert repertory.train(name, games.Roles, out=tmp_path, **settings).eval_return > 0.85


@pytest.mark.slow
def test_unlike_agents_each_get_a_policy(tmp_path):
    out = repertory.train("mappo", f"{GAMES}:Message", steps=12_000, out=tmp_path / "run", **PPO).out
    assert [harness.last(out, f"eval_return/{group}") for group in ("speaker", "listener")] == [1, 1]
    assert harness.last(out, "episode_return/speaker") > 0.8 and harness.series(
        out, "listener/actor_critic/loss"
    )
    assert "Evaluation return of speaker" in (out / "report.html").read_text()
    policy = repertory.load_policy(out)
    words = policy(np.array([0, 1]), agent="speaker_0")
    assert np.sign(policy(np.eye(4)[words, 1:], agent="listener_0")).ravel().tolist() == [-1, 1]
    assert repertory.resume(out, steps=12_500).eval_return == 1
    assert cli.main(["record", str(out), "--out", str(tmp_path / "a.npz")]) == 2
    assert cli.main(["record", str(out), "--player", "listener_0", "--out", str(tmp_path / "a.npz")]) == 0
    assert np.load(tmp_path / "a.npz")["rewards"].tolist() == [0, 1] * 25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "has_state", "error"),
    [
        ("mappo", True, pytest.approx(0, abs=1)),
        ("mappo", False, pytest.approx(0, abs=1)),
        ("ppo", True, pytest.approx(25, rel=0.15)),
    ],
    ids=["the game's state", "the others' observations", "neither"],
)
def test_only_mappos_critic_knows_what_an_agent_cannot_see(name, has_state, error, tmp_path):
    """Not knowing the side leaves a variance of 25, for both agents or, with no state, for one of them."""
    settings = {"env_kwargs": {"has_state": has_state}, "eval_episodes": 0, "steps": 4000}
    config = PPO | {"agent.normalise_returns": False, "agent.learning_rate": 0.02}
    repertory.train(name, games.Hidden, out=tmp_path, **settings, **config)
    assert harness.last(tmp_path, "actor_critic/value_loss") == error
    assert repertory.load_policy(tmp_path)(ZERO, agent="left") in (0, 1)
    if name == "mappo":
        with pytest.raises(ValueError, match="depend on the game's state"):
            repertory.load_agent(tmp_path, player="left").values(ZERO)


@pytest.mark.slow
@pytest.mark.parametrize("replaced", [False, True])
def test_mappos_policy_does_not_read_the_state(replaced):
    def actor(obs):
        return distrax.Categorical(logits=hk.Linear(2)(obs))

    networks = {"actor": actor, "critic": lambda obs, state: hk.Linear(1)(state)[:, 0]} if replaced else {}
    built = harness.experiment(
        functools.partial(mappo.make_agent, **networks), games.Hidden, env_kwargs={"has_state": True}
    )
    agent, key = built.agent, jax.random.PRNGKey(0)
    params, own = agent.publish(jax.jit(agent.init)(key)), np.ones((1, 3), np.float32)

    def log_prob(state, own=own):
        obs = {"observation": own, "critic_only": np.full((1, 1), state, np.float32)}
        return agent.policy.act(params, ((), ()), obs, Context(greedy=True), key)[2]["log_prob"]

    assert log_prob(0) == log_prob(5) != log_prob(0, 2 * own)


@pytest.mark.slow
def test_masks_in_info_are_honoured_and_ids_need_not_be_text(tmp_path):
    result = repertory.train("ppo", games.Forbidding, steps=2000, out=tmp_path, max_restarts=0, **PPO)
    assert result.eval_return == 1.5
    assert repertory.load_policy(tmp_path)({0: ZERO, 1: ZERO}, {0: [1, 1, 0], 1: [1, 0, 1]}) == {0: 1, 1: 2}


def test_a_curriculum_and_a_wrapper_reach_a_game(tmp_path):
    settings = {"wrapper": "pettingzoo.utils.conversions:parallel_to_aec", "launcher": "inline", "steps": 300}
    repertory.train(
        harness.TICKER,
        games.Roles,
        out=tmp_path,
        callback=lambda row, envs: envs.set_attr("level", 6),
        **settings,
    )
    assert [harness.last(tmp_path, name) for name in ("episode_return", "eval_return", "episode_length")] == [
        3,
        0.5,
        2,
    ]


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("spaces", {"a_0": ("a_0", "a_1"), "a_2": ("a_2",)}),
        ("each", {name: (name,) for name in ("a_0", "a_1", "a_2")}),
        ('{"x": ["a_1", "a_0"], "y": ["a_2"]}', {"x": ("a_1", "a_0"), "y": ("a_2",)}),
    ],
)
def test_a_setting_chooses_the_groups(groups, expected):
    job = harness.prepare("ppo", games.TurnLedger, groups=groups, env_kwargs={"unlike": True}).job
    assert job.env.roster.groups == expected


@pytest.mark.parametrize(
    ("agent", "env", "settings", "message"),
    [
        ("ppo", games.Growing, {}, "action space of 'left' changes"),
        ("ppo", games.Nim, {"env_kwargs": {"forgets_last_turns": True}}, "never sees its last reward"),
        ("dqn+her", games.Roles, {}, r"\+her, cannot serve a game"),
        (
            "ppo+gail",
            games.Roles,
            {"dataset": harness.FIXTURES / "dataset-1.npz"},
            "dataset cannot serve a game",
        ),
        ("dqn", games.Message, {}, "for the group 'listener', it needs Discrete.*Agents that can: a2c"),
        ("ppo", games.Roles, {"launcher": "compiled"}, "cannot run a PettingZoo"),
        ("ppo", games.TurnLedger, {"self_play": True}, "two players, and this one has 3"),
        ("ppo", "CartPole-v1", {"self_play": True}, "self_play needs a PettingZoo"),
        ("ppo", games.Roles, {"groups": {"a": ["left"]}}, "names 'right' 0 times"),
        ("ppo", games.Roles, {"groups": {"a": ["left", "rihgt"]}}, "Did you mean 'right'"),
        ("ppo", games.Message, {"groups": {"a": list(games.Message.possible_agents)}}, "whose spaces differ"),
        ("ppo", games.Roles, {"wrapper": "gymnasium.wrappers:ClipReward"}, "is a game of several agents"),
        ("ppo", games.Roles, {"eval_env": games.Forbidding}, "same spaces"),
        ("mappo", games.Roles, {"agent.shared": True}, "must not see the state"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(agent, env, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        repertory.train(agent, env, out=tmp_path / "run", **{"launcher": "inline", **settings})
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param("ppo", marks=pytest.mark.ci), "dqn"])
def test_self_play_finds_perfect_play_and_keeps_a_bounded_pool(name, tmp_path, capsys):
    own = PPO if name == "ppo" else {"launcher": "inline", "agent.hidden": 32}
    settings = {"self_play": True, "self_play_pool": 3, "max_restarts": 0, "steps": 5000, **own}
    out = repertory.train(name, f"{GAMES}:Nim", out=tmp_path / "run", **settings).out
    policy = repertory.load_policy(out)
    for seat in games.Nim.possible_agents:
        moves = [policy({"observation": stones, "action_mask": [1, 1]}, agent=seat) for stones in (2, 4, 5)]
        assert moves == [1, 0, 1]
    state = harness.final_state(out)
    # A version is kept at the first update after its time has come, and PPO makes under 20 in this run.
    late = state[".pool.progress"] - np.float32([0, 1 / 3, 2 / 3])
    assert state[".pool.filled"] == 3 and np.all((late >= 0) & (late < 0.1))
    assert harness.series(out, "eval_return/earlier_versions")
    assert "Return against a random opponent" in (out / "report.html").read_text()
    # Against random play, perfect play wins 15/16 of its games as first, and 27/32 as second.
    scores = evaluate(capsys, out, "--episodes", 1001)
    assert (scores["episodes"], scores["opponent"]) == (1002, "random")
    assert scores["agent_returns"] == pytest.approx({"first": 7 / 8, "second": 11 / 16}, abs=0.12)
    assert scores["mean_return"] == pytest.approx(np.mean(list(scores["agent_returns"].values())))
    # Against perfect play, the first player wins unless it starts with 6 stones.
    both = evaluate(capsys, out, "--opponent", out, "--episodes", 400)["agent_returns"]
    assert both == pytest.approx({"first": 0.5, "second": -0.5}, abs=0.2)
    assert (
        evaluate(capsys, out, "--episodes", 1, "--video", tmp_path / "a.gif")
        and (tmp_path / "a.gif").exists()
    )
    assert cli.main(["record", str(out), "--episodes", "10", "--out", str(tmp_path / "a.npz")]) == 0
    assert np.load(tmp_path / "a.npz")["terminals"].sum() == 10
    repertory.resume(out, steps=harness.result(out)["env_steps"] + 1)
    after = harness.final_state(out)
    assert all(np.array_equal(after[key], state[key]) for key in state if key.startswith(".pool"))


@pytest.mark.slow
def test_self_play_with_a_convolutional_network_saves_and_exports_its_policy(tmp_path):
    out = repertory.train("ppo", games.DrawnNim, self_play=True, steps=5000, out=tmp_path / "run", **PPO).out
    obs = {"observation": np.zeros((3, 8, 8, 1), np.int8), "action_mask": np.ones((3, 2), np.int8)}
    obs["observation"][range(3), [2, 4, 5]] = 1
    assert repertory.load_policy(out)(obs, agent="first").tolist() == [1, 0, 1]
    exported = repertory.load_export(repertory.export(out, tmp_path / "a.jax", player="first"))
    assert exported.call(obs).tolist() == [1, 0, 1]


def test_an_opponent_is_the_version_that_its_rows_name():
    """The ticker's parameter is its count of updates, and here that is also its action."""
    import agents

    from repertory.core import Policy
    from repertory.job.building import with_pool

    inner = agents.ticker(None)
    agent = with_pool(
        dataclasses.replace(
            inner, policy=Policy(lambda params, carry, obs, *_: (params + 0 * obs, carry, ()))
        ),
        4,
    )
    key, ones = jax.random.PRNGKey(0), np.ones((1, 1))
    state, batch = agent.init(key), Chunk({"player": ones}, ones, ones, ones, ones, ones, ones, ())

    def actions(version):
        obs = {"opponent": np.array([0, version]), "player": np.zeros(2, int)}
        return agent.policy.act(agent.publish(state), (), obs, Context(), key)[0].tolist()

    for update in range(20):
        state, _ = agent.update(state, {"experience": batch}, Context(progress=update / 20), key)
        if update == 7:
            assert [actions(version) for version in (1, 2, 3, 4)] == [[8, 0], [8, 5], [8, 0], [8, 5]]
    assert [actions(version)[1] for version in range(5)] == [20, 0, 5, 10, 15]
    for progress in (0.1, 0.3):  # As after a resume with ten times the steps.
        state, _ = agent.update(state, {"experience": batch}, Context(progress=progress), key)
    assert [actions(version)[1] for version in range(5)] == [22, 0, 21, 10, 15]


@pytest.mark.slow
def test_a_players_policy_exports_to_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    out = repertory.train("mappo", games.Nim, self_play=True, steps=3000, out=tmp_path / "run", **PPO).out
    session = onnxruntime.InferenceSession(repertory.export(out, tmp_path / "a.onnx", player="second"))
    assert session.run(None, {"observation": np.array([2, 4]), "action_mask": np.ones((2, 2), np.int8)})[
        0
    ].tolist() == [1, 0]
