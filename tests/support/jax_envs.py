"""JAX environments whose right answers are known. They are Gymnasium FuncEnvs, and need no other library."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.experimental.functional import FuncEnv


class Base(FuncEnv):
    """Its state is a dict, with a `time` and a random `side`, which is 0 or 1."""

    action_space = spaces.Discrete(2)
    length = 1

    def __init__(self, **options):
        super().__init__(options)

    def initial(self, rng, params=None):
        return {"time": 0, "side": jax.random.randint(rng, (), 0, 2)}

    def transition(self, state, action, rng, params=None):
        return {**state, "time": state["time"] + 1}

    def terminal(self, state, rng, params=None):
        return state["time"] >= self.length


class Counting(Base):
    """Shows a random number that names its episode, and the time. Each step's reward is their sum.

    An episode is meant to last `name % 7 + 1` steps, but the time limit cuts it at 5.
    """

    observation_space = spaces.Box(0, 2**31 - 1, (2,), np.int32)
    action_space = spaces.Discrete(3)
    max_episode_steps = 5

    def initial(self, rng, params=None):
        return {"time": 0, "name": jax.random.randint(rng, (), 0, 2**23)}

    def observation(self, state, rng, params=None):
        return jnp.stack([state["name"], state["time"]])

    def reward(self, state, action, next_state, rng, params=None):
        return next_state["name"] + next_state["time"]

    def terminal(self, state, rng, params=None):
        return state["time"] == state["name"] % 7 + 1


def assert_counted(windows):
    """Checks a recording_agent's windows of Counting, and returns the real steps as (name, time)."""
    name, time = np.moveaxis(windows["obs"], -1, 0)
    lasts = name % 7 + 1
    real = time[:, :-1] < np.minimum(lasts, 5)[:, :-1]
    # Windows that overlap begin a run with padding, which repeats the first observation.
    real &= ~((time[:, 1:] == 0) & (name[:, 1:] == name[:, :-1]))
    np.testing.assert_array_equal(windows["first"], time == 0)
    np.testing.assert_array_equal(windows["weight"] > 0, real)
    assert (np.diff(time)[real] == 1).all() and (np.diff(name)[real] == 0).all()
    np.testing.assert_array_equal(windows["reward"], np.where(real, (name + time)[:, 1:], 0))
    np.testing.assert_array_equal(windows["terminal"], real & (time == lasts)[:, 1:])
    np.testing.assert_array_equal(windows["action"][real], time[:, :-1][real] % 3)
    np.testing.assert_array_equal(windows["age"][real], time[:, :-1][real])
    np.testing.assert_array_equal(windows["carry"], time[:, 0])
    return list(zip(name[:, :-1][real], time[:, :-1][real], strict=True))


class Delayed(Base):
    """The first action must name the side that it shows, and is paid for at the third step."""

    observation_space = spaces.Box(-1, 1, (5,))
    length = max_episode_steps = 3

    def __init__(self, continuous=False, **options):
        super().__init__(**options)
        self.action_space = spaces.Box(-2, 2, (1,)) if continuous else spaces.Discrete(2)

    def initial(self, rng, params=None):
        return {**super().initial(rng), "right": 0}

    def transition(self, state, action, rng, params=None):
        right = jnp.where(state["time"] == 0, self.is_right(state, action), state["right"])
        return {**super().transition(state, action, rng), "right": right}

    def is_right(self, state, action):
        if isinstance(self.action_space, spaces.Box):
            return (1 + jnp.tanh(2 * action[0] * (2 * state["side"] - 1))) / 2
        return 1.0 * (action == state["side"])

    def observation(self, state, rng, params=None):
        side = (2 * state["side"] - 1) * (state["time"] == 0)
        return jnp.concatenate([jax.nn.one_hot(state["time"], 3), jnp.stack([side, state["right"]])])

    def reward(self, state, action, next_state, rng, params=None):
        return next_state["right"] * (next_state["time"] == 3)


class Memory(Base):
    """Shows a side at first, and pays for naming it at the third step."""

    observation_space = spaces.Box(-1, 1, (2,))
    length = 3

    def observation(self, state, rng, params=None):
        return jnp.stack([(2 * state["side"] - 1) * (state["time"] == 0), state["time"] == 2])

    def reward(self, state, action, next_state, rng, params=None):
        return (action == state["side"]) & (next_state["time"] == 3)


class Masked(Base):
    """Action `side` is forbidden, and would pay most. Of the allowed ones, the last pays 1."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)

    def observation(self, state, rng, params=None):
        return jnp.ones(1)

    def state_info(self, state, params=None):
        return {"action_mask": jnp.arange(3) != state["side"]}

    def reward(self, state, action, next_state, rng, params=None):
        return jnp.where(action == state["side"], 100, action == 2)


class Endless(Base):
    """Pays 1 a step until its time limit. With `nan_at`, one `part` of that step is NaN."""

    observation_space = spaces.Box(0, 1, (1,))
    max_episode_steps, nan_at, part, shape = 2, -1, "reward", (1,)

    def observation(self, state, rng, params=None):
        return jnp.full(self.shape, self.value("observation", state))

    def reward(self, state, action, next_state, rng, params=None):
        return self.value("reward", next_state)

    def terminal(self, state, rng, params=None):
        return False

    def value(self, part, state):
        return jnp.where((state["time"] == self.nan_at) & (part == self.part), jnp.nan, 1.0)


class Spinning(Delayed):
    """Its reward is a loop that never ends."""

    def reward(self, state, action, next_state, rng, params=None):
        return jax.lax.while_loop(lambda x: x > 0, lambda x: jnp.abs(jnp.sin(x)) + 1, jnp.float32(action + 9))
