"""Generated environments of every kind, whose returns and values are known, and an agent that knows them too.

An agent sees the time, and a side that is drawn at each reset. At time t it is paid t + 1 for the action
(t + side) % 3, and -100 for any other. With masks, that action is forbidden at odd times, and the next pays.
"""

import dataclasses
import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.experimental.functional import FuncEnv
from hypothesis import strategies as st
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

from repertory.core import Agent, Policy, Queue, Replay, Report, returns
from repertory.core.spaces import is_folded

VECTOR_MODES = ("NextStep", "SameStep", "Disabled")
GAMES = ("parallel", "aec")
KINDS = ("single", *VECTOR_MODES, "jax", *GAMES)
DISCOUNT, VALUE_AFTER_THE_END, CLIP, MEMBERS = 0.5, 64.0, 2.5, 2
OBSERVATIONS = {
    "nested": spaces.Dict(
        time=spaces.Discrete(9, start=-2), rest=spaces.Tuple([spaces.Box(0, 9, (1,), np.uint8)])
    ),
    "doubles": spaces.Box(0, 9, (2,), np.float64),
    "floats": spaces.Box(0, 9, (2,)),
    "choices": spaces.MultiDiscrete([9, 3], start=[1, 1]),
}
ACTIONS = {
    "offset": spaces.Discrete(3, start=-1),
    "box": spaces.Box(2, 6, (1,)),
    "mixed": spaces.Dict(choice=spaces.Discrete(3), dial=spaces.Box(2, 6, (1,))),
    "plain": spaces.Discrete(3),
}


@dataclasses.dataclass(frozen=True)
class World:
    """`ending` is the flag or flags of an episode's last step, or "limit" for the library's own time limit.

    The second member of a batch, or the second player of a game, lasts one step longer than `length`.
    """

    kind: str
    length: int
    ending: str
    observation: str
    action: str
    mask: str | None
    wrappers: tuple[str, ...]
    replays: bool
    launcher: str

    @property
    def lengths(self):
        return [self.length] if self.kind in ("single", "jax") else [self.length, self.length + 1]

    @property
    def terminates(self):
        return self.ending in ("terminated", "both")

    def true_return(self, length):
        """Doubling is part of the task, and clipping is not."""
        return length * (length + 1) / 2 * (1 + ("double" in self.wrappers))

    def training_reward(self, time):
        reward = (time + 1) * (1 + ("double" in self.wrappers))
        return min(reward, CLIP) if "clip" in self.wrappers else reward

    def values(self):
        """[seat, time], by hand. The last observation has a value too, which a termination must not use."""
        table = np.full((2, 9), VALUE_AFTER_THE_END)
        for seat, length in enumerate(self.lengths):
            value = 0 if self.terminates else VALUE_AFTER_THE_END
            for time in reversed(range(length)):
                table[seat, time] = value = self.training_reward(time) + DISCOUNT * value
        return table

    def observe(self, time, side, seat, xp=np):
        """The side is 0 or 1 in the first seat. In the second it is always 2, which tells the seats apart."""
        side = side if seat == 0 else 2
        if self.observation == "nested":
            return {"time": time - 2, "rest": (xp.array([side], np.uint8),)}
        return xp.array([time, side]) + 1 if self.observation == "choices" else xp.array([time, side]) * 1.0

    def allowed(self, time, side, seat, xp=np):
        side = side if seat == 0 else 2
        return ((xp.arange(3) != (time + side) % 3) | (time % 2 == 0)).astype(np.int8)

    def right_action(self, time, side, seat, xp=np):
        choice = (time + (side if seat == 0 else 2) + bool(self.mask) * (time % 2)) % 3
        dial = xp.array([3.0 + choice], np.float32)
        forms = {
            "offset": choice - 1,
            "box": dial,
            "mixed": {"choice": choice, "dial": dial},
            "plain": choice,
        }
        return forms[self.action]

    def pay(self, action, time, side, seat, xp=np):
        pairs = zip(*map(jax.tree.leaves, (action, self.right_action(time, side, seat, xp))), strict=True)
        miss = sum(xp.abs(given - right).sum() for given, right in pairs)
        return xp.where(miss < 1e-4, time + 1.0, -100.0)


def worlds(kind, launchers):
    @st.composite
    def draw_one(draw):
        def one_of(*options):
            return draw(st.sampled_from(options))

        action, launcher = one_of(*ACTIONS), one_of(*launchers)
        is_host = kind not in (*GAMES, "jax")
        wrapped = [("double", "clip"), ("clip",), ("double",)] * (
            kind not in GAMES and launcher != "compiled"
        )
        return World(
            kind=kind,
            length=one_of(3, 1, 2, 5),
            ending=one_of("truncated", "terminated", "both", "limit")
            if kind != "jax"
            else one_of("limit", "both"),
            observation=one_of(*OBSERVATIONS),
            action=action,
            mask=None if action == "box" else one_of("info", None, *["method"] * is_host),
            wrappers=one_of(*wrapped, ()),
            replays=draw(st.booleans()),
            launcher=launcher,
        )

    return draw_one()


class _Single(gymnasium.Env):
    def __init__(self, world, seat):
        self.world, self.seat = world, seat
        self.observation_space, self.action_space = OBSERVATIONS[world.observation], ACTIONS[world.action]
        if world.mask == "method":
            self.action_masks = lambda: world.allowed(*self.state)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0, int(self.np_random.integers(2)), self.seat
        return self.world.observe(*self.state), self.info()

    def step(self, action):
        world, reward = self.world, float(self.world.pay(action, *self.state))
        self.state = self.state[0] + 1, *self.state[1:]
        is_last = self.state[0] == world.length + self.seat
        flags = is_last and world.terminates, is_last and world.ending in ("truncated", "both")
        return world.observe(*self.state), reward, *flags, self.info()

    def info(self):
        return {"action_mask": self.world.allowed(*self.state)} if self.world.mask == "info" else {}


class _Pure(FuncEnv):
    def __init__(self, world):
        super().__init__({"world": world, "max_episode_steps": world.length})
        self.observation_space, self.action_space = OBSERVATIONS[world.observation], ACTIONS[world.action]

    def initial(self, rng):
        return 0, jax.random.randint(rng, (), 0, 2)

    def transition(self, state, action, rng):
        return state[0] + 1, state[1]

    def observation(self, state, rng):
        return self.world.observe(*state, 0, jnp)

    def reward(self, state, action, next_state, rng):
        return self.world.pay(action, *state, 0, jnp)

    def terminal(self, state, rng):
        return self.world.terminates & (state[0] == self.world.length)

    def state_info(self, state):
        return {"action_mask": self.world.allowed(*state, 0, jnp)} if self.world.mask else {}


class _Game(ParallelEnv):
    """Each player has an environment of its own."""

    metadata, render_mode = {"name": "world"}, None

    def __init__(self, world):
        self.envs = {f"player_{seat}": _limited(world, seat) for seat in range(2)}
        self.possible_agents = list(self.envs)

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        return self.by_part({agent: env.reset(seed=seed) for agent, env in self.envs.items()})

    def step(self, actions):
        results = {agent: self.envs[agent].step(actions[agent]) for agent in self.agents}
        self.agents = [agent for agent, result in results.items() if not any(result[2:4])]
        return self.by_part(results)

    def by_part(self, results):
        return tuple(dict(zip(results, part, strict=True)) for part in zip(*results.values(), strict=True))


def _limited(world, seat):
    env = _Single(world, seat)
    return wrappers.TimeLimit(env, world.length + seat) if world.ending == "limit" else env


def doubled(env):
    module = wrappers.vector if isinstance(env, gymnasium.vector.VectorEnv) else wrappers
    return module.TransformReward(env, lambda reward: 2 * reward)


def clipped(env):
    module = wrappers.vector if isinstance(env, gymnasium.vector.VectorEnv) else wrappers
    return module.ClipReward(env, -CLIP, CLIP)


def one(**fields):
    world = World(**fields)
    if world.kind in GAMES:
        return _Game(world) if world.kind == "parallel" else parallel_to_aec(_Game(world))
    return _Pure(world) if world.kind == "jax" else _limited(world, 0)


def batch(num_envs, **fields):
    members = [functools.partial(_limited, World(**fields), i % 2) for i in range(num_envs)]
    return gymnasium.vector.SyncVectorEnv(members, autoreset_mode=fields["kind"])


def settings(world):
    """The environment's name, and the run's settings for it."""
    names = [f"{__file__}:{dict(double='doubled', clip='clipped')[each]}" for each in world.wrappers]
    kwargs = {**dataclasses.asdict(world), "wrappers": list(world.wrappers)}
    options = {"env_kwargs": kwargs, "wrapper": names, "launcher": world.launcher}
    options |= {"groups": "each"} if world.kind in GAMES else {}
    return f"{__file__}:{'batch' if world.kind in VECTOR_MODES else 'one'}", options


def oracle(world, task):
    """Takes the right actions. Its state counts the real steps that reach its loss, and the wrong ones.

    With the true values, every advantage is zero, unless a reward, an ending or an observation is wrong.
    """

    def read(obs):
        obs = obs["observation"] if is_folded(task.observation_space) else obs
        parts = (obs["time"], obs["rest"][0][..., 0]) if isinstance(obs, dict) else (obs[..., 0], obs[..., 1])
        return (part.astype(jnp.int32) for part in parts)

    def act(params, carry, obs, context, key):
        time, side = read(obs)
        modulo = jnp.asarray(np.arange(21) % 3)  # jax2onnx cannot convert `%` for any batch size.
        choice = modulo[time + side]
        if world.mask:
            choice = modulo[choice + (jnp.sum(obs["action_mask"] * jnp.eye(3)[choice], 1) == 0)]
        dial = (choice[:, None] - 1) / 2
        forms = {"box": dial, "mixed": jnp.concatenate([dial, choice[:, None]], axis=1)}
        return forms.get(world.action, choice), carry, ()

    def update(state, batches, context, key):
        chunk = batches["experience"]
        time, side = read(chunk.obs)
        advantages = returns.gae(chunk, jnp.asarray(world.values())[side // 2, time], DISCOUNT, 0.5)
        wrong = (jnp.abs(advantages) > 1e-4) | (jnp.diff(time) != 1) | (jnp.diff(side) != 0)
        wrong |= chunk.first[:, :-1] != (time[:, :-1] == 0)
        real = chunk.weight > 0
        return state + jnp.stack([real.sum(), (wrong & real).sum()]), Report({"real": real.sum()})

    source = (
        Replay(length=2, batch=8, pack=2, warmup=16, ratio=0.25)
        if world.replays
        else Queue(length=4, batch=2)
    )
    return Agent(
        sources={"experience": source},
        policy=Policy(act),
        init=lambda key: jnp.zeros(2, jnp.int32),
        update=update,
        publish=lambda state: state,
    )
