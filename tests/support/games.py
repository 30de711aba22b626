"""PettingZoo environments whose every answer is known."""

import json
import os
import uuid
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class _Ledger:
    """Three agents. `a_1` leaves early, and `a_2` joins late. Every reward is a different whole number.

    An agent sees its game's seed, the number of its present episode, its own moves in that episode, and the
    sum of all that it has been paid in it. So the reward of each of its steps must be the rise of that sum,
    and its first step must also have what was paid before it.
    """

    def __init__(self, diary=None, unlike=False):
        self.metadata, self.render_mode = {"name": "ledger"}, None
        self.possible_agents, self.diary, self.unlike = ["a_0", "a_1", "a_2"], diary, unlike
        self.episode = self.steps = self.next_reward = self.seed = 0

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (4 + (self.unlike and agent == "a_2"),))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def begin(self, seed):
        self.seed, self.episode, self.time = self.seed or (seed or 1) % 10**6, self.episode + 1, 0
        self.agents, self.length = ["a_0", "a_1"], self.turns_per_step * (3 + self.episode % 3)
        self.paid, self.moves = (dict.fromkeys(self.possible_agents, 0) for _ in range(2))

    def observe(self, agent):
        seen = [self.seed, self.episode, self.moves[agent], self.paid[agent], 0]
        return np.float32(seen[: self.observation_space(agent).shape[0]])

    def advance(self, actions):
        """Pays every agent in the game. Odd episodes end at a time limit. Returns rewards and both flags."""
        for agent, action in actions.items():
            assert action == self.moves[agent] % 3, "the action is another agent's, or from another turn"
            self.moves[agent] += 1
        self.time, self.steps = self.time + 1, self.steps + 1
        self.agents += ["a_2"] * (self.time == self.turns_per_step)
        rewards = {}
        for agent in self.agents:
            rewards[agent] = self.next_reward = self.next_reward % 1000 + 1
            self.paid[agent] += rewards[agent]
        is_over, leaves = self.time == self.length, self.time == 2 * self.turns_per_step
        terminated = {
            each: (is_over and self.episode % 2 == 0) or (leaves and each == "a_1") for each in self.agents
        }
        return rewards, terminated, dict.fromkeys(self.agents, is_over and self.episode % 2 == 1)

    def close(self):
        if self.diary:
            (Path(self.diary) / f"{os.getpid()}-{uuid.uuid4()}.json").write_text(
                json.dumps({"steps": self.steps})
            )


class ParallelLedger(_Ledger, ParallelEnv):
    turns_per_step = 1

    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {each: self.observe(each) for each in self.agents}, {each: {} for each in self.agents}

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        rewards, terminated, truncated = self.advance(actions)
        observations = {each: self.observe(each) for each in self.agents}
        self.agents = [each for each in self.agents if not (terminated[each] or truncated[each])]
        return observations, rewards, terminated, truncated, {each: {} for each in observations}


class TurnLedger(_Ledger, AECEnv):
    turns_per_step = 2

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos, self.agent_selection = {each: {} for each in self.possible_agents}, "a_0"

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.rewards, self.terminations, self.truncations = self.advance({mover: action})
        self._cumulative_rewards = {each: self._cumulative_rewards.get(each, 0) for each in self.agents} | {
            mover: 0
        }
        self._accumulate_rewards()
        staying = [each for each in self.agents if each != "a_1" or self.time < 4]
        self.agent_selection = min(staying, key=lambda each: (each <= mover, each))
        self._deads_step_first()


class OneStep(ParallelEnv):
    """A base for games of one step. A subclass gives `see` and `pay`. `side` is 0 or 1, at random."""

    metadata, render_mode, length = {"name": "one step"}, None, 1
    possible_agents = ("left", "right")

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def info(self, agent):
        return {}

    def see(self, agent):
        return np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        self.random = getattr(self, "random", None) or np.random.default_rng(seed)
        self.agents, self.side, self.time = list(self.possible_agents), int(self.random.integers(2)), 0
        return {each: self.see(each) for each in self.agents}, {each: self.info(each) for each in self.agents}

    def step(self, actions):
        self.time += 1
        rewards, agents, is_over = self.pay(actions), self.agents, self.time == self.length
        self.agents = [] if is_over else agents
        flags = dict.fromkeys(agents, is_over), dict.fromkeys(agents, False)
        return (
            {each: self.see(each) for each in agents},
            rewards,
            *flags,
            {each: self.info(each) for each in agents},
        )


class Roles(OneStep):
    """Both see the same, and are paid `level` for opposite actions. So their policy must tell them apart."""

    level = 1.0

    def __init__(self, continuous=False):
        self.continuous = continuous

    def action_space(self, agent):
        return spaces.Box(-2, 2, (1,)) if self.continuous else spaces.Discrete(2)

    def pay(self, actions):
        chosen = {
            agent: (1 + np.tanh(2 * each[0])) / 2 if self.continuous else each
            for agent, each in actions.items()
        }
        return {"left": self.level * (1 - chosen["left"]), "right": self.level * chosen["right"]}

    def info(self, agent):
        return {"is_success": agent == "left"}


class Message(OneStep):
    """The speaker sees the side and says one of three words. The listener then steers to that side."""

    possible_agents, length = ("speaker_0", "listener_0"), 2

    def observation_space(self, agent):
        return spaces.Discrete(2) if agent == "speaker_0" else spaces.Box(0, 1, (3,))

    def action_space(self, agent):
        return spaces.Discrete(3, start=1) if agent == "speaker_0" else spaces.Box(-1, 1, (1,))

    def see(self, agent):
        return self.side if agent == "speaker_0" else np.float32(np.arange(1, 4) == (self.time and self.word))

    def pay(self, actions):
        self.word = actions["speaker_0"]
        is_right = self.time == 2 and (actions["listener_0"][0] > 0) == self.side
        return dict.fromkeys(self.agents, float(is_right))


class Hidden(OneStep):
    """Pays 10 times the side, whatever is done. Only the state shows it, or else only `right` sees it."""

    def __init__(self, has_state):
        self.has_state = has_state

    def see(self, agent):
        return np.float32([self.side * (agent == "right" and not self.has_state)])

    def state(self):
        return np.float32([self.side]) if self.has_state else super().state()

    def pay(self, actions):
        return dict.fromkeys(self.agents, 10.0 * self.side)


class Forbidding(OneStep):
    """Action n pays n. One of the last two is forbidden, by a mask in `info`, and is an error."""

    possible_agents = (0, 1)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def info(self, agent):
        return {"action_mask": np.int8(np.arange(3) != 1 + (self.side + agent) % 2)}

    def pay(self, actions):
        assert all(self.info(agent)["action_mask"][each] for agent, each in actions.items()), "forbidden"
        return {agent: float(each) for agent, each in actions.items()}


class Growing(Roles):
    def action_space(self, agent):
        return spaces.Discrete(2 + getattr(self, "time", 0))


class Nim(AECEnv):
    """Players take one or two of 4 to 7 stones, and whoever takes the last wins. Leave a multiple of 3."""

    metadata = {"name": "nim", "render_fps": 5}  # noqa: RUF012
    possible_agents = ("first", "second")

    def __init__(self, render_mode=None, forgets_last_turns=False):
        self.render_mode, self.forgets_last_turns, self.random = render_mode, forgets_last_turns, None

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(8), action_mask=spaces.Box(0, 1, (2,), np.int8))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return {"observation": self.stones, "action_mask": np.int8([self.stones > 0, self.stones > 1])}

    def reset(self, seed=None, options=None):
        self.random = self.random or np.random.default_rng(seed)
        self.agents, self.stones, self.agent_selection = (
            list(self.possible_agents),
            int(self.random.integers(4, 8)),
            "first",
        )
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {each: {} for each in self.agents}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.stones -= int(action) + 1
        assert self.stones >= 0, "illegal move"
        self.agent_selection = self.agents[1 - self.agents.index(mover)]
        if not self.stones:
            self.rewards, self.terminations = (
                {mover: 1, self.agent_selection: -1},
                dict.fromkeys(self.agents, True),
            )
            self._accumulate_rewards()
            self.agents = [] if self.forgets_last_turns else self.agents

    def render(self):
        return np.full((8, 8, 3), 30 * self.stones, np.uint8)


class DrawnNim(Nim):
    """Nim on a board the size of chess's, which gets a convolutional network. Row k is lit for k stones."""

    def observation_space(self, agent):
        return spaces.Dict(
            {**super().observation_space(agent), "observation": spaces.Box(0, 1, (8, 8, 1), np.int8)}
        )

    def observe(self, agent):
        board = np.zeros((8, 8, 1), np.int8)
        board[self.stones] = 1
        return {**super().observe(agent), "observation": board}
