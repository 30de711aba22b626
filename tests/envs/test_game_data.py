"""Every reward of a game reaches the right agent exactly once, through the real loops and launchers."""

import collections
import dataclasses
import functools
import json
import os

import agents
import games
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import repertory
from repertory.core import Agent, Context, Policy, Queue, Replay, Report
from repertory.envs.adapters.pettingzoo import ParallelGame, TurnBasedGame
from repertory.envs.games import Games
from repertory.job.building import with_pool
from repertory.loops.actor import Rollout
from repertory.runtime.nodes import Node

SOURCES = {
    "rounds": Queue(length=5, batch=2),
    "rounds of one step": Queue(length=1, batch=2),
    "episodes": Queue(length=12, batch=2, episodes=True),
    "queue": Queue(length=4, batch=2, max_lag=2),
    "replay": Replay(length=1, pack=3, batch=4, warmup=30, ratio=0.25),
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
every_game = pytest.mark.parametrize("game", [games.ParallelLedger, games.TurnLedger])


def auditor(source):
    """An agent that remembers its moves, and counts the steps of its batches that are not as they must be."""

    def act(params, carry, obs, context, key):
        return carry % 3, carry + 1, {"moves": carry}

    def update(state, batches, context, key):
        chunk = batches["experience"]
        real, (moves, paid) = chunk.weight > 0, (chunk.obs[..., 2], chunk.obs[..., 3])
        wrong = chunk.reward != paid[:, 1:] - paid[:, :-1] * (moves[:, :-1] > 0)
        wrong |= (
            (jnp.diff(moves) != 1)
            | (chunk.extras["moves"] != moves[:, :-1])
            | (chunk.action != moves[:, :-1] % 3)
        )
        wrong |= (jnp.diff(chunk.obs[..., :2], axis=1) != 0).any(2) | (
            jnp.diff(chunk.obs[..., 4:], axis=1) != 0
        ).any(2)
        return state + jnp.stack([jnp.sum(real), jnp.sum(wrong & real)]), Report({"steps": jnp.sum(real)})

    policy = Policy(act, reset=lambda count, key: jnp.zeros(count, jnp.int32))
    return lambda task: Agent(
        sources={"experience": source},
        policy=policy,
        init=lambda key: jnp.zeros(2, jnp.int32),
        update=update,
        publish=lambda state: state,
    )


def expected_steps(game, episodes):
    """Played with no Repertory: (episode, agent, move) -> (the reward after it, whether it terminates)."""
    env, steps = game(), {}
    for _ in range(episodes):
        env.reset(seed=1)
        delivered = collections.Counter()

        def note(agent, terminated, env=env, delivered=delivered):
            if env.moves[agent]:
                key = env.episode, int(agent[-1]), env.moves[agent] - 1
                steps[key], delivered[agent] = (
                    (env.paid[agent] - delivered[agent], terminated),
                    env.paid[agent],
                )

        while env.agents:
            if game is games.ParallelLedger:
                for agent, flag in env.step({each: env.moves[each] % 3 for each in env.agents})[2].items():
                    note(agent, flag)
            else:
                _, _, terminated, truncated, _ = env.last()
                note(env.agent_selection, terminated)
                env.step(None if terminated or truncated else env.moves[env.agent_selection] % 3)
    return steps


@every_game
@pytest.mark.parametrize("source", SOURCES)
def test_each_step_of_each_agent_is_stored_once_with_its_rewards(game, source):
    experiment = harness.experiment(auditor(SOURCES[source]), game, actors=1, envs_per_actor=2)
    rollout, found = Rollout(experiment.actor_setup, Node("actor")), collections.defaultdict(dict)
    while rollout.env_steps < 300:
        chunk = experiment.items.chunk(rollout.gather(experiment.params.zeros(), 0))
        for item, t in zip(*np.nonzero(~chunk.first[:, 1:]), strict=True):
            seed, episode, move, _, *index = chunk.obs[item, t].astype(int).tolist()
            key = episode, index.index(1), move
            assert key not in found[seed]
            found[seed][key] = chunk.reward[item, t], chunk.terminal[item, t]
            assert chunk.first[item, t] == (move == 0) and chunk.extras["moves"][item, t] == move
    wanted = expected_steps(game, episodes=10)
    assert len(found) == 2 and {agent for _, agent, _ in wanted} == {0, 1, 2}
    for steps in found.values():
        assert {key: value for key, value in steps.items() if key[0] <= 10} == wanted
    first_return = sum(reward for key, (reward, _) in wanted.items() if key[0] == 1) / 3
    assert rollout.take_episodes()[0][0] == pytest.approx(first_return)


def audit(game, source, tmp_path, **settings):
    (diary := tmp_path / "diary").mkdir()
    kwargs = {"diary": str(diary), **settings.pop("env_kwargs", {})}
    result = repertory.train(
        auditor(SOURCES[source]),
        game,
        out=tmp_path / "run",
        steps=400,
        eval_episodes=0,
        env_kwargs=kwargs,
        **settings,
    )
    counts = list(harness.final_state(result.out).values())
    assert all(real > 50 and wrong == 0 for real, wrong in counts)
    steps = {file.name: json.loads(file.read_text())["steps"] for file in diary.iterdir()}
    # The run's checks play a few steps in this process.
    return (
        result,
        counts,
        [n for name, n in steps.items() if n > 20 or not name.startswith(f"{os.getpid()}-")],
    )


@pytest.mark.parametrize(
    ("game", "source", "launcher"),
    [
        (games.ParallelLedger, "rounds", "inline"),
        (games.TurnLedger, "replay", "inline"),
        slow(games.TurnLedger, "rounds", "inline"),
        slow(games.ParallelLedger, "replay", "processes"),
    ],
)
def test_the_learner_gets_them_and_a_step_is_one_step_of_the_game(game, source, launcher, tmp_path):
    result, _, steps = audit(game, source, tmp_path, launcher=launcher, actors=2)
    assert result.env_steps == sum(steps)
    if source == "replay":
        assert result.updates == pytest.approx(0.25 * (400 - 30), abs=3)


@pytest.mark.parametrize("source", [each if each == "rounds" else slow(each) for each in SOURCES])
def test_each_group_learns_from_its_own_agents_alone(source, tmp_path):
    _, counts, _ = audit(games.TurnLedger, source, tmp_path, launcher="inline", env_kwargs={"unlike": True})
    assert len(counts) == 2


@pytest.mark.slow
def test_the_learner_can_act_for_a_game(tmp_path):
    audit(games.TurnLedger, "rounds", tmp_path, inference="learner", actors=1)


@pytest.mark.parametrize("cap", [1, 2, 3, 4])
def test_an_episode_that_is_cut_short_keeps_the_rewards_of_those_who_wait(cap):
    env = games.TurnLedger()
    game = TurnBasedGame(env)
    turns = game.reset(0)
    for step in range(1, cap + 1):
        turns += game.step({turns[-1].agent: int(turns[-1].observation[2]) % 3}, is_last=step == cap)
    assert {name: sum(each.reward for each in turns if each.agent == name) for name in env.paid} == env.paid
    assert all({each.agent: each for each in turns}[name].has_ended for name in env.agents)


def test_an_agent_that_takes_whole_episodes_gets_the_rewards_of_one_that_is_cut_short():
    source = Queue(length=2, batch=1, episodes=True)
    experiment = harness.experiment(auditor(source), games.TurnLedger, actors=1, envs_per_actor=1)
    rollout = Rollout(experiment.actor_setup, Node("actor"))
    chunk = experiment.items.chunk(rollout.gather(experiment.params.zeros(), 0))
    # Two steps pay 1 and 2, then 3, 4 and 5. The late agent has had no move, so its 5 has no step.
    assert np.sum(chunk.reward * ~chunk.first[:, 1:], axis=1).tolist()[:2] == [1 + 3, 2 + 4]
    assert not chunk.terminal.any()


def test_the_agents_of_one_game_have_the_same_rank():
    """DQN can explore by rank, and no agent may then always be the one that explores most."""

    def make_agent(task):
        def act(params, carry, obs, context, key):
            return carry % 3, carry + 1, {"moves": carry, "rank": context.rank}

        agent = auditor(SOURCES["rounds"])(task)
        return dataclasses.replace(agent, policy=Policy(act, agent.policy.reset))

    experiment = harness.experiment(make_agent, games.ParallelLedger, actors=1, envs_per_actor=2)
    rollout = Rollout(experiment.actor_setup, Node("actor"))
    chunk = experiment.items.chunk(rollout.gather(experiment.params.zeros(), 0))
    seed_and_rank = set(zip(chunk.obs[:, 1, 0].tolist(), chunk.extras["rank"][:, 0].tolist(), strict=True))
    assert len(chunk.obs) == 6 and sorted(rank for _, rank in seed_and_rank) == [0, 1]


def test_a_space_that_changes_in_an_episode_and_back_at_the_reset_is_refused():
    game = ParallelGame(games.Growing())
    game.reset(0)
    with pytest.raises(ValueError, match="action space of 'left' changes"):
        game.step({"left": 0, "right": 0})
        game.reset(None)


def test_a_critics_view_of_the_others_does_not_overwrite_the_movers_observation():
    class OneBuffer(games.TurnLedger):
        buffer = np.zeros(4, np.float32)

        def observe(self, agent):
            self.buffer[:] = int(agent[-1])
            return self.buffer

    game = TurnBasedGame(OneBuffer())
    game.state_from = "observations"
    [turn] = game.reset(0)
    assert (turn.agent, turn.observation[0], turn.state["a_1"][0]) == ("a_0", 0, 1)


@pytest.mark.parametrize("flags", [2, 3])
def test_a_game_may_end_by_rllibs_key_for_all_agents(flags):
    class EndsForAll(games.Roles):
        length = 99

        def step(self, actions):
            result = super().step(actions)
            result[flags]["__all__"] = self.time == 2
            return result

    (game := ParallelGame(EndsForAll())).reset(0)
    ends = [{turn[3:5] for turn in game.step({"left": 0, "right": 0})} for _ in range(2)]
    assert ends == [{(False, False)}, {(flags == 2, flags == 3)}]


class KeepsOldRewards(games.Nim):
    """Pays 2 for each move, and never zeroes the sum that `last` gives."""

    def step(self, action):
        mover, self.stones = self.agent_selection, 7
        super().step(action)
        self.rewards = {each: 2 * (each == mover) for each in self.agents}
        self._accumulate_rewards()


class KeepsOldFlags(games.Nim):
    def reset(self, seed=None, options=None):
        has_played = self.random is not None
        super().reset(seed)
        self.terminations["second"] = has_played


class EndsForAllInTurns(games.Nim):
    def step(self, action):
        super().step(action)
        self.terminations["__all__"] = True


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (KeepsOldRewards, r"`last\(\)` gives the agent 'first' a reward of 4, and its `rewards` .* sum to 2"),
        (KeepsOldFlags, "fails PettingZoo's api_test: terminations must all be False after reset"),
        (EndsForAllInTurns, "cannot end by '__all__' alone"),
        (type("Team", (games.Roles,), {"pay": lambda *_: {"__all__": 1}}), "none of them is an agent"),
    ],
)
def test_a_game_whose_rewards_or_ends_would_be_misread_is_refused(game, message):
    with pytest.raises(ValueError, match=message):
        harness.prepare(harness.TICKER, game)


def test_an_opponent_keeps_its_version_for_a_whole_game_and_plays_as_that_version():
    class Long(games.Roles):
        def reset(self, seed=None, options=None):
            result = super().reset(seed)
            self.length = int(self.random.integers(20, 150))
            return result

    spec = harness.prepare(harness.TICKER, Long, self_play=True).job.env
    envs, seen = Games(spec, range(4)).for_training(0), [[] for _ in range(4)]
    # This policy's action is its parameter, which is 10 times the version.
    inner = dataclasses.replace(agents.ticker(None), policy=Policy(lambda p, c, o, *_: (p + 0 * o, c, ())))
    agent = with_pool(inner, 8)
    state = agent.publish(agent.init(key := jax.random.PRNGKey(0)))
    state = state._replace(pool=state.pool._replace(params=10 * jnp.arange(1, 9), filled=8))
    act, most = jax.jit(lambda obs: agent.policy.act(state, (), obs, Context(), key)[0]), 0
    envs.restart()
    for _ in range(800):
        list(envs.turns())
        versions = envs.observation["opponent"]
        np.testing.assert_array_equal(act({"opponent": versions, "player": 0 * versions}), 10 * versions)
        most = max(most, len(set(versions) - {0}))
        for i, own in enumerate(seen):
            own += [set()] * int(envs.episodes.lengths[i] == 0)
            own[-1].add(max(versions[i::4]))
        envs.step(np.zeros(8, np.int32))
    episodes = [each for own in seen for each in own]
    assert most == 2 and set(map(len, episodes)) == {1} and len(set().union(*episodes)) > 3


def test_a_reward_after_an_agents_end_is_refused():
    class PaysTheDead(games.ParallelLedger):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, {"a_1": 10, **rewards}, *rest

    game = ParallelGame(PaysTheDead())
    turns = game.reset(0)
    with pytest.raises(ValueError, match="'a_1' gets a reward of 10 after its episode has ended"):
        for _ in range(3):
            turns = game.step({each.agent: each.observation[2] for each in turns if not each.has_ended})
