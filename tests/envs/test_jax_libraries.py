"""The adapters, on the real libraries. Each is stepped as an actor steps it."""

import collections
import functools
import importlib.util
import json
import sys

import gymnasium
import harness
import jax
import jax.numpy as jnp
import jax_envs
import numpy as np
import pytest

import repertory
from repertory.cli import main
from repertory.envs import maker
from repertory.envs.maker import EnvMaker

needs_brax = pytest.mark.skipif(sys.version_info < (3, 11), reason="Brax and Playground need Python 3.11")


def made(env, **kwargs):
    return EnvMaker(maker.find_env(env), kwargs)(0)


def episode(env, action, seed=None):
    """The observations, the rewards, and the last step's two flags."""
    seen, rewards, flags = [env.reset(seed=seed)[0]], [], (False, False)
    while not any(flags):
        observation, reward, *flags, _ = env.step(action)
        seen.append(observation)
        rewards.append(float(reward))
    return np.array(seen), rewards, tuple(flags)


@pytest.mark.slow
@pytest.mark.ci
def test_gymnaxs_cartpole_is_gymnasiums_step_for_step_with_its_last_observation():
    ours, theirs = made("gymnax/CartPole-v1"), gymnasium.make("CartPole-v1")
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    seen, rewards, flags = episode(ours, 1, seed=3)
    theirs.reset()
    theirs.unwrapped.state = seen[0]
    expected = [theirs.step(1) for _ in rewards]
    np.testing.assert_allclose(seen[1:], [each[0] for each in expected], atol=1e-5)
    assert rewards == [each[1] for each in expected] and flags == expected[-1][2:4] == (True, False)
    assert len({ours.reset()[0].tobytes() for _ in range(5)}) == 5

    # gymnax has one flag for both kinds of end. A fall on the very last step is still a termination.
    for limit, ending in ((len(rewards), (True, True)), (len(rewards) - 1, (False, True))):
        cut, _, flags = episode(made("gymnax/CartPole-v1", max_steps_in_episode=limit), 1, seed=3)
        assert flags == ending and np.array_equal(cut, seen[: limit + 1])


def test_a_factory_may_return_a_gymnax_env_alone_or_with_its_params():
    import gymnax

    env, params = gymnax.make("Pendulum-v1")
    for made_by_factory, limit in ((env, 200), ((env, params.replace(max_steps_in_episode=7)), 7)):
        assert harness.prepare("sac", lambda each=made_by_factory: each).job.env.time_limit == limit


def test_a_gymnax_wrapper_that_would_be_passed_over_is_refused():
    import gymnax
    from gymnax.wrappers import LogWrapper

    with pytest.raises(ValueError, match=r"LogWrapper changes gymnax's `step`.* change `step_env`"):
        harness.prepare("dqn", lambda: LogWrapper(gymnax.make("CartPole-v1")[0]))


def test_it_is_refused_inside_another_wrapper_too():
    import gymnax
    from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper

    class Outer(GymnaxWrapper):
        def reset_env(self, key, params):
            return self._env.reset_env(key, params)

        def step_env(self, key, state, action, params):
            return self._env.step_env(key, state, action, params)

    with pytest.raises(ValueError, match="LogWrapper changes gymnax's `step`"):
        made(lambda: Outer(LogWrapper(gymnax.make("CartPole-v1")[0])))


def gymnax_counter(name, in_params=True, **others):
    """Ends after as many steps as `name` says, which is 4, or sooner once its actions sum to `target`."""
    from gymnax.wrappers.purerl import GymnaxWrapper

    class Counter:
        def reset_env(self, key, params):
            return jnp.ones(1), (0, 0)

        def step_env(self, key, state, action, params):
            time, total = state[0] + 1, state[1] + action
            is_late = time >= getattr(params if in_params else self, name)
            return jnp.ones(1), (time, total), 1.0, is_late | (total >= params.target), {}

        def action_space(self, params):
            return gymnasium.spaces.Discrete(2)

        def observation_space(self, params):
            return gymnasium.spaces.Box(0, 1, (1,))

    fields, env = {"target": 4, **others, **({name: 4} if in_params else {})}, Counter()
    if not in_params:
        setattr(env, name, 4)
    return GymnaxWrapper(env), collections.namedtuple("Params", fields)(**fields)


@pytest.mark.parametrize(
    ("name", "in_params"), [("max_timesteps", True), ("time_limit", True), ("max_steps", False)]
)
def test_a_gymnax_time_limit_under_another_name_is_no_termination(name, in_params):
    env = made(lambda: gymnax_counter(name, in_params))
    assert episode(env, 0)[1:] == ([1] * 4, (False, True))
    assert episode(env, 1)[2][0], "the task's own end at the last step is a termination"


def test_a_param_that_may_be_a_time_limit_is_refused_until_the_environment_says_which_it_is():
    with pytest.raises(
        ValueError, match=r"ends after params\.rounds steps.* max_steps_in_episode of 5 or more"
    ):
        harness.prepare(harness.TICKER, lambda: gymnax_counter("rounds", target=9))
    assert episode(made(lambda: gymnax_counter("rounds", max_steps_in_episode=5)), 0)[2] == (True, False)
    harness.prepare(harness.TICKER, lambda: gymnax_counter("rounds", in_params=False))  # `target` is none.


@pytest.mark.parametrize(
    "compare", [object.__eq__, lambda self, other: jnp.array_equal(self.time, other.time)]
)
def test_a_state_of_the_users_own_class_is_never_compared(compare):
    @jax.tree_util.register_pytree_node_class
    class State:
        __eq__, __init__ = compare, lambda self, time: setattr(self, "time", time)
        __getitem__ = lambda self, name: self.time  # noqa: E731
        tree_flatten = lambda self: ([self.time], None)  # noqa: E731
        tree_unflatten = classmethod(lambda cls, _, leaves: cls(*leaves))

    class Env(jax_envs.Endless):
        initial = lambda self, rng, params=None: State(0)  # noqa: E731
        transition = lambda self, state, action, rng, params=None: State(state.time + 1.0)  # noqa: E731

    assert episode(made(Env), 0)[1] == [1, 1]


def test_the_methods_of_a_func_envs_step_share_one_key_as_in_gymnasium():
    class Noisy(jax_envs.Endless):
        def transition(self, state, action, rng, params=None):
            return {**super().transition(state, action, rng), "side": jax.random.uniform(rng)}

        def reward(self, state, action, next_state, rng, params=None):
            return next_state["side"] == jax.random.uniform(rng)

    assert episode(made(Noisy), 0)[1] == [1, 1]


def test_an_id_that_fails_in_its_librarys_code_says_whose_fault_that_is():
    with pytest.raises(
        ValueError, match=r"in gymnax's own code \(gymnax\..*The fault is that library's.*jax 0"
    ):
        made("gymnax/SimpleBandit-bsuite")


@pytest.mark.slow
def test_every_gymnax_id_gives_observations_that_fit():
    """The checks before a run reset and step the environment, and say so if they cannot."""
    import gymnax

    # The first of these downloads its data, and the second fails in gymnax 0.0.9's own `step` too.
    for name in sorted(set(gymnax.registered_envs) - {"MNISTBandit-bsuite", "SimpleBandit-bsuite"}):
        said = []
        job = harness.prepare("ppo", f"gymnax/{name}", said.append, **harness.SMALL).job
        assert job.env.time_limit and job.title == f"ppo on gymnax/{name}"
        assert "could not be checked" not in " ".join(said), name


def test_ids_are_suggested_and_a_registered_one_wins(monkeypatch):
    with pytest.raises(ValueError, match="Did you mean 'gymnax/CartPole-v1'"):
        maker.find_env("gymnax/Cartpole")
    spec = gymnasium.envs.registration.EnvSpec("gymnax/CartPole-v1", "envs:Delayed")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert maker.find_env(spec.id) is spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match="needs Repertory's extra `jax-envs`, on Python 3"):
        maker.find_env("brax/ant")


def brax_counter():
    """Counts its steps from a random start, and ends when it is told to."""
    from brax import envs

    class Counter(envs.Env):
        action_size, observation_size, backend = 1, 1, None

        def reset(self, rng):
            start = jax.random.uniform(rng, (1,))
            obs = {"state": start, "privileged_state": start}
            return envs.State(None, obs, jnp.zeros(()), jnp.zeros(()))

        def step(self, state, action):
            obs = jax.tree.map(lambda leaf: leaf + 1, state.obs)
            return state.replace(obs=obs, reward=1.0, done=1.0 * (action[0] > 0))

    return Counter()


@needs_brax
@pytest.mark.slow
@pytest.mark.ci
def test_braxs_training_wrappers_give_their_limit_and_lose_nothing():
    from brax import envs
    from brax.envs.wrappers import training

    env = made(lambda: training.wrap(brax_counter(), episode_length=6, action_repeat=2))
    assert list(env.observation_space) == ["privileged_state", "state"]
    starts = []
    for _ in range(3):
        seen, rewards, flags = episode(env, np.array([-1], np.float32))
        counts = [float(each["state"][0]) for each in seen]
        assert np.diff(counts) == pytest.approx([2, 2, 2]) and (rewards, flags) == ([2, 2, 2], (False, True))
        starts.append(counts[0])
    assert len(set(starts)) == 3
    assert episode(env, np.array([1], np.float32))[1:] == ([1], (True, False))
    with pytest.raises(ValueError, match="has Brax's AutoResetWrapper inside it"):
        made(lambda: envs.Wrapper(training.wrap(brax_counter())))


@needs_brax
@pytest.mark.slow
@pytest.mark.ci
def test_a_brax_envs_own_time_out_is_no_termination_unless_it_only_copies_a_fall():
    from brax import envs

    def ending(flags, action):
        class Env(envs.Env):
            action_size, observation_size, backend = 1, 1, None

            def reset(self, rng):
                return envs.State(None, jnp.zeros(1), 0.0, 0.0, info={"time_out": 0.0})

            def step(self, state, action):
                done, time_out = flags(1.0 * (state.obs[0] == 2), 1.0 * (action[0] > 0))
                return state.replace(obs=state.obs + 1, done=done, info={"time_out": time_out})

        return episode(made(Env), np.float32([action]))[2]

    def both(is_late, falls):
        return jnp.maximum(is_late, falls), is_late * (1 - falls)

    assert ending(lambda is_late, falls: (is_late, is_late), 0) == ending(both, 0) == (False, True)
    assert ending(lambda is_late, falls: (falls, falls), 1) == ending(both, 1) == (True, False)


@needs_brax
@pytest.mark.slow
def test_a_brax_episode_length_of_none_is_no_limit():
    from brax import envs

    envs.register_environment("counter", lambda: brax_counter())
    try:
        limits = [
            made("brax/counter", **kwargs).batch.max_episode_steps
            for kwargs in ({}, {"episode_length": None}, {"episode_length": None, "auto_reset": False})
        ]
    finally:
        del envs._envs["counter"]
    assert limits == [1000, None, None]


@needs_brax
@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("env", "kwargs"), [("brax/inverted_pendulum", {"backend": "spring"}), ("playground/CartpoleBalance", {})]
)
def test_a_physics_engine_trains_and_resumes(env, kwargs, tmp_path, capsys):
    options = {"env_kwargs": {"episode_length": 10, **kwargs}, "eval_episodes": 0, "agent.length": 16}
    repertory.train("a2c", env, steps=300, out=tmp_path, **options, **harness.SMALL)
    assert repertory.resume(tmp_path, steps=600).env_steps >= 600
    assert max(harness.series(tmp_path, "episode_length")) <= 10
    assert "New episodes" not in capsys.readouterr().err
    if env.startswith("playground"):  # What its imports print must stay out of the JSON.
        done = harness.python("-m", "repertory", "eval", tmp_path, "--episodes", 3, "--json")
        assert len(json.loads(done.stdout)["returns"]) == 3, done.stderr


@pytest.mark.slow
def test_gymnasiums_own_jax_ids_are_compiled_only_when_asked(tmp_path):
    assert harness.prepare("ppo", "phys2d/CartPole-v0", launcher=None).job.run.launcher != "compiled"
    options = {"launcher": "compiled", "env_kwargs": {"max_episode_steps": 4}, "agent.source": "rounds"}
    assert (
        repertory.train(harness.TICKER, "phys2d/CartPole-v0", steps=80, out=tmp_path, **options).eval_return
        == 4
    )
    with pytest.raises(ValueError, match="no Python wrapper"):
        wrapped = gymnasium.wrappers.ClipReward(gymnasium.make("phys2d/CartPole-v0"), 0, 0.5)
        harness.prepare("ppo", lambda: wrapped, launcher="compiled")


class _InNumPy(jax_envs.Endless):
    def reward(self, state, action, next_state, rng, params=None):
        return float(np.sin(action))


class _MaskOfLogits(jax_envs.Masked):
    def state_info(self, state, params=None):
        return {"action_mask": jnp.array([0, 0, -jnp.inf])}


class _Growing(jax_envs.Endless):
    def transition(self, state, action, rng, params=None):
        return {**state, "action": action}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (functools.partial(jax_envs.Endless, shape=(3,)), r"has shape \(3,\), where its space has \(1,\)"),
        (_InNumPy, r"Cannot make the environment.*TracerArrayConversionError.*test_jax_libraries.py"),
        (_MaskOfLogits, "The action mask holds -inf. It needs 1 to allow"),
        (_Growing, "other fields after a step than after a reset"),
    ],
)
def test_an_environment_that_cannot_be_compiled_is_refused_with_the_cause(env, message):
    with pytest.raises(ValueError, match=message):
        harness.prepare("dqn", env)


@pytest.mark.slow
def test_a_jax_environment_learns_with_actors_in_processes(tmp_path):
    options = {"steps": 3000, "eval_episodes": 50, "actors": 1, "launcher": "processes"}
    assert harness.train_from_a_bad_start("dqn", jax_envs.Delayed, out=tmp_path, **options).eval_return == 1


@pytest.mark.slow
def test_a_policy_from_gymnax_plays_gymnasiums_environment(tmp_path, capsys):
    repertory.train("ppo", "gymnax/CartPole-v1", stop_at_return=300, out=tmp_path)
    assert main(["eval", str(tmp_path), "--env", "CartPole-v1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] > 200
    assert main(["eval", str(tmp_path), "--video", str(tmp_path / "a.gif")]) == 2
    assert "JAX environment" in capsys.readouterr().err
