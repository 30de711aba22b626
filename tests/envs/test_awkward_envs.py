"""Each awkward environment is served rightly, or is refused at the start with the cause."""

import collections
import dataclasses
import functools
import json
import random
import sys
import time

import agents
import awkward_envs
import envs
import games
import gymnasium
import harness
import jax.numpy as jnp
import jax_envs
import numpy as np
import pytest
from awkward_envs import LENGTH, Quiz, quiz
from gymnasium import spaces

import repertory
from repertory import cli
from repertory.agents import reinforce
from repertory.core import networks
from repertory.envs.batch import EnvBatch
from repertory.loops.actor import Rollout
from repertory.runtime.nodes import Node

FILE = harness.SUPPORT / "awkward_envs.py"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
QUICK = {
    "ppo": {"rollouts": 8, "length": 16, "epochs": 4, "learning_rate": 0.01, "discount": 0.0},
    "dqn": {"warmup": 100, "learning_rate": 0.005, "discount": 0.0},
    "sac": {"warmup": 200, "batch": 64, "learning_rate": 0.005, "discount": 0.0, "alpha": 0.05},
}


def train(agent, env, out, steps=3000, config=(), **options):
    settings = {"agent": {"hidden": [16], **QUICK.get(agent, {}), **dict(config)}}
    options = {"launcher": "inline", "max_restarts": 0, "eval_every": 10**6, **options}
    return repertory.train(agent, env, steps=steps, config=settings, out=out, **options)


def notices(env, **settings):
    said = []
    harness.prepare("ppo", env, say=said.append, **settings)
    return " ".join(said)


@pytest.mark.slow
def test_masks_from_a_method_are_honoured_in_training_scoring_and_loading(tmp_path, capsys):
    assert train("dqn", f"{FILE}:MaskMethod", tmp_path).eval_return == LENGTH
    assert cli.main(["eval", str(tmp_path), "--sample", "--episodes", "100"]) == 0
    assert repertory.load_policy(tmp_path)(1, mask=[True, False, False]) == 0
    wrapped = functools.partial(gymnasium.wrappers.TimeLimit, awkward_envs.MaskMethod(), 9)
    assert harness.prepare("ppo", wrapped, eval_episodes=0).job.env.masked


@pytest.mark.parametrize(
    "form", ["mixed", *map(slow, ["flat", "nested", "binary", "observation", "tuple", "dict"])]
)
def test_each_form_of_mask_over_several_choices_forbids_what_it_should_and_no_more(form):
    """The environment raises on a forbidden action. It pays only for the right first choice."""
    settings = {"env_kwargs": {"form": form}, "agent.length": 25, **harness.SMALL}
    experiment = harness.experiment("ppo", awkward_envs.TwoChoices, **settings)
    items = Rollout(experiment.actor_setup, Node("actor")).gather(experiment.params.zeros(), 0)
    chunk = experiment.items.chunk(items)
    masks = chunk.obs["action_mask"][:, :-1][~chunk.first[:, 1:]]
    assert masks[:, :-2].all() and (masks[:, -2] != masks[:, -1]).all() and len(np.unique(chunk.reward)) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "form"), [("ppo", "mixed"), ("dqn", "dict")])
def test_nested_actions_are_learned_recorded_cloned_and_exported(agent, form, tmp_path):
    env, kwargs = f"{FILE}:TwoChoices", {"form": form}
    out = tmp_path / "run"
    assert train(agent, env, out, steps=5000, env_kwargs=kwargs).eval_return > LENGTH - 0.4
    observation, info = (own := awkward_envs.TwoChoices(form)).reset(seed=0)
    assert own.step(repertory.load_policy(out)(observation, info["action_mask"]))[1] > 0.8
    assert cli.main(["record", str(out), "--out", str(tmp_path / "data.npz")]) == 0
    options = {"dataset": tmp_path / "data.npz", "env_kwargs": kwargs}
    assert train("bc", env, tmp_path / "bc", steps=600, **options).eval_return > LENGTH - 0.5
    if form == "mixed":
        assert train("ppo+gail", env, tmp_path / "gail", steps=1100, **options).updates > 0
    assert cli.main(["export", str(out), "--out", str(tmp_path / "policy.jax")]) == 0
    observations, masks = np.arange(3, dtype=np.int32), np.tile(np.int8([1, 1, 1, 0, 1]), (3, 1))
    exported = repertory.load_export(tmp_path / "policy.jax").call(observations, masks)
    loaded = repertory.load_policy(out)(observations, masks)
    for key in loaded if form == "dict" else range(3):
        np.testing.assert_allclose(exported[key], loaded[key], atol=1e-5)
    assert list(loaded["second" if form == "dict" else 1]) == [5] * 3


@pytest.mark.slow
def test_sac_learns_a_dict_of_boxes(tmp_path):
    assert train("sac", awkward_envs.TwoDials, tmp_path, steps=2500).eval_return > LENGTH - 0.6


@pytest.mark.parametrize(
    ("agent", "space", "message"),
    [
        (
            "dqn",
            awkward_envs.TwoChoices("mixed").action_space,
            "needs Discrete actions. Agents that can: a2c",
        ),
        ("sac", awkward_envs.TwoChoices("tuple").action_space, "Agents that can: .*dqn"),
        ("dqn", spaces.Tuple([spaces.Discrete(10)] * 5), "100,000 combinations, where the limit is 10,000"),
    ],
)
def test_nested_actions_that_an_agent_cannot_serve_are_refused(agent, space, message):
    with pytest.raises(ValueError, match=message):
        harness.prepare(agent, quiz(action_space=space, reward=lambda self, action: 0))


@pytest.mark.slow
def test_a_float_image_reaches_the_network_as_the_same_image_in_bytes_does(tmp_path):
    def trained(name, **options):
        out = train(
            "ppo", awkward_envs.FloatImage, tmp_path / name, steps=200, eval_episodes=0, **options
        ).out
        return np.concatenate([np.ravel(each) for each in repertory.load_policy(out)._saved.params])

    np.testing.assert_allclose(trained("floats"), trained("bytes", env_kwargs={"dtype": "uint8"}), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "greatest", "notice"),
    [
        ({}, 1, "scale it to [0, 1]"),
        ({"scale_images": False}, 255, "is not scaled (see --scale-images)"),
        ({"env_kwargs": {"divisor": 255}}, 1, "greatest value so far is 1."),
        ({"env_kwargs": {"divisor": -180}}, -1, "is not scaled (see --scale-images)"),
        ({"env_kwargs": {"high": 1e9}}, 255, "give its Box the bounds 0 and 255"),
    ],
)
def test_a_float_image_is_scaled_once_and_the_run_says_how(settings, greatest, notice):
    job = harness.prepare("ppo", awkward_envs.FloatImage, **settings).job
    image, _ = job.env.make_env(0).reset(seed=0)
    assert networks.features(job.task.observation_space, image[None], "flat").max() == pytest.approx(greatest)
    assert notice in notices(awkward_envs.FloatImage, **settings)


class OldReset(Quiz):
    def reset(self):
        return super().reset()[0]


class OldStep(Quiz):
    def step(self, action):
        observation, reward, done, _, info = super().step(action)
        return observation, reward, done, info


def returning(value):
    return lambda self, *arguments, **keywords: value


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (OldReset, "old API: .*unexpected keyword argument 'seed'.*shimmy"),
        (OldStep, "old API: `step` returned 4 values"),
        (lambda: gymnasium.wrappers.TimeLimit(OldStep(), 5), "old API: .*expected 5, got 4"),
        (
            quiz(observation_space=spaces.Box(0, 1, (2,)), reset=returning(np.zeros(2))),
            "returned one ndarray",
        ),
        (quiz(observe=returning(3)), r"observation is 3, which is outside its space, Discrete\(3\)"),
        (quiz(observe=returning(0.5)), "observation is 0.5, which is outside"),
        (quiz(observe=returning("left")), "observation is a str that is not an array of numbers"),
        (
            quiz(observation_space=spaces.Box(0, 1, (3,)), observe=returning(0.0)),
            r"shape \(\), where .* \(3,\)",
        ),
        (
            quiz(observation_space=spaces.Dict(a=spaces.Discrete(2)), observe=returning({})),
            r"\['a'\] is missing",
        ),
        (quiz(observation_space=spaces.Box(0, 255, (1,), np.uint8), observe=returning([300])), "not fit"),
        (quiz(observation_space=spaces.Box(0, 255, (1,), np.uint8), observe=returning([0.7])), "fractions"),
        (quiz(observation_space=spaces.Dict(mission=spaces.Text(9))), r"\['mission'\] is of type Text"),
        (quiz(reward=returning(np.ones(2))), "where one number is needed"),
        (quiz(reward=returning(None)), "The reward is None"),
        (quiz(step=returning((0, 0, {"a": True}, False, {}))), "`terminated` is"),
        (quiz(info=returning({"action_mask": [0, 2]})), "2 values.*needs 3 flags.*--action-masks false"),
        (quiz(info=returning({"action_mask": [0, -np.inf, 0]})), "holds -inf"),
        (
            quiz(action_space=spaces.MultiBinary(2), info=returning({"action_mask": [1, 1]})),
            "Each MultiBinary action has two",
        ),
        (
            quiz(action_space=awkward_envs.TwoChoices("dict").action_space, action_masks=returning([1] * 5)),
            "order is ambiguous",
        ),
    ],
)
def test_an_env_that_breaks_the_contract_is_refused_before_anything_is_written(env, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        repertory.train("ppo", env, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("space", "early", "late", "message"),
    [
        (spaces.Discrete(3), 0, -1, r"observation is -1, which is outside its space, Discrete\(3\)"),
        (spaces.MultiDiscrete([2, 9]), [0, 8], [2, 0], r"observation is \[2 0\], which is outside"),
        (spaces.Box(0, 1, (3,)), np.ones(3), np.ones(1), r"shape \(1,\), where its space has \(3,\)"),
        (spaces.Tuple([spaces.Box(0, 1, (2, 2))]), [np.eye(2)], [np.ones(2)], r"observation\[0\] has shape"),
    ],
)
def test_an_observation_that_stops_fitting_is_never_stored_unless_nothing_follows_it(
    space, early, late, message, tmp_path
):
    def changing_at(asked):
        return quiz(observation_space=space, observe=lambda self: late if self.asked == asked else early)

    with pytest.raises(repertory.RunFailed, match=message):
        repertory.train(
            agents.ticker, changing_at(2), steps=50, launcher="inline", max_restarts=0, out=tmp_path
        )
    _, *steps = harness.rows_of(harness.batch_of(changing_at(LENGTH)), LENGTH)
    assert [step.discount[0] for step in steps] == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "wrap", [jnp.float32, lambda x: jnp.full(1, x), lambda x: [x], lambda x: np.full((1, 1), x)]
)
def test_one_number_in_any_wrapping_serves_as_a_reward_or_an_observation(wrap):
    env = quiz(
        observation_space=spaces.Box(0, 1, (1,)), observe=returning(wrap(9.0)), reward=returning(wrap(2.5))
    )
    _, step = harness.rows_of(EnvBatch(harness.prepare("ppo", env).job.env, [0]), 1)
    assert (step.reward.tolist(), step.fields[0].tolist()) == ([2.5], [[9.0]])


def test_a_bare_float_and_a_jax_reward_are_recorded_and_loaded(tmp_path):
    (tmp_path / "bare.py").write_text(
        "import awkward_envs, gymnasium, jax.numpy as jnp\n"
        "class Env(awkward_envs.Quiz):\n"
        "    observation_space = gymnasium.spaces.Box(0, 2, (1,))\n"
        "    observe = lambda self: float(self.question)\n"
        "    reward = lambda self, action: jnp.full(1, 2.0)\n"
    )
    out = repertory.train(
        agents.ticker, f"{tmp_path}/bare.py:Env", steps=20, launcher="inline", out=tmp_path / "a"
    ).out
    assert cli.main(["record", str(out), "--episodes", "2", "--out", str(tmp_path / "data.npz")]) == 0
    with np.load(tmp_path / "data.npz") as data:
        assert data["observations"].shape == (8, 1) and data["rewards"].tolist() == [2] * 8
    assert repertory.load_policy(out)(1.0) == 0


@pytest.mark.parametrize(("name", "launcher"), [("same_object", "inline"), slow("OnlyOne", "processes")])
def test_an_env_that_allows_one_copy_trains_with_one_in_each_process(name, launcher, tmp_path, capfd):
    options = {"launcher": launcher, "eval_episodes": 0 if launcher == "inline" else 10, "max_restarts": 0}
    assert repertory.train(harness.TICKER, f"{FILE}:{name}", steps=400, out=tmp_path, **options).updates > 0
    assert "has only one copy of the environment" in capfd.readouterr().err
    assert cli.main(["eval", str(tmp_path), "--json"]) == 0
    scores = json.loads(capfd.readouterr().out)
    assert (len(scores["returns"]), scores["mean_length"]) == (100, LENGTH)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (awkward_envs.same_object, {}, "the same object each time. Inline, .*--eval-episodes 0"),
        (awkward_envs.OnlyOne, {"envs_per_actor": 2}, "already running. So --envs-per-actor must be 1"),
        (awkward_envs.OnlyOne, {"eval_episodes": 0, "env_kwargs": {"ever": True}}, "Closing the first"),
    ],
)
def test_copies_that_could_not_coexist_are_refused_with_the_cure(env, settings, message, monkeypatch):
    monkeypatch.setattr(awkward_envs.OnlyOne, "exists", False)
    with pytest.raises(ValueError, match=message):
        harness.prepare("dqn", env, **settings)
    with pytest.raises(ValueError, match="would step each other"):
        harness.batch_of(awkward_envs.same_object, count=2)


def test_a_second_copy_that_exits_is_survived_and_none_is_made_where_none_is_needed():
    def second_exits(made):
        made.append(1)
        return Quiz() if len(made) != 2 else sys.exit("one licence")

    assert "SystemExit: one licence" in notices(functools.partial(second_exits, []), eval_episodes=0)
    harness.prepare("ppo", functools.partial(second_exits, made := []), eval_episodes=0, envs_per_actor=1)
    assert len(made) == 1


@pytest.mark.slow
def test_a_mask_of_logits_is_refused_even_if_the_first_ones_forbid_nothing(tmp_path):
    env = quiz(info=lambda self: {"action_mask": np.array([0, 0, -np.inf if self.asked == 2 else 0])})
    with pytest.raises(repertory.RunFailed, match="holds -inf"):
        train("dqn", env, tmp_path, steps=50)


def late_mask(self):
    return np.int8([1, 0, 1]) if self.asked == 3 else None


LateInInfo = quiz(info=lambda self: {"action_mask": late_mask(self)} if self.asked == 3 else {})


class LateInGame(games.Forbidding):
    length, pay = 40, returning({})

    def info(self, agent):
        return super().info(agent) if self.time > 35 else {}


@pytest.mark.parametrize("env", [LateInInfo, functools.partial(envs.batch_of, LateInInfo), LateInGame])
def test_a_mask_that_comes_too_late_for_the_trial_fails_the_step_that_shows_it(env):
    experiment = harness.experiment(agents.ticker, env, **{"agent.source": "rounds"})
    rollout = Rollout(experiment.actor_setup, Node("actor"))
    with pytest.raises(ValueError, match=r"gives an action mask, and gave none .* --action-masks true"):
        for _ in range(2):
            rollout.gather(np.int32(0), 0)
    assert harness.prepare(agents.ticker, env, action_masks=True).job.env.unmasked_agents == ()


def test_masks_in_the_evaluations_environment_alone_are_refused():
    with pytest.raises(ValueError, match=r"needs the same spaces.*action_mask"):
        harness.prepare(agents.ticker, Quiz, eval_env=awkward_envs.MaskMethod)


def test_a_method_that_gives_no_mask_at_first_is_still_asked():
    assert harness.prepare(agents.ticker, quiz(action_masks=late_mask)).job.env.masked


@pytest.mark.parametrize("env", [quiz(), functools.partial(envs.batch_of, Quiz), games.Message])
def test_reinforce_cuts_an_episode_only_where_it_is_told_to(env, monkeypatch):
    def gather(default, **settings):
        monkeypatch.setattr(reinforce, "_DEFAULT_MAX_LENGTH", default)
        experiment = harness.experiment("reinforce", env, **settings, **harness.SMALL)
        items = Rollout(experiment.actor_setup, Node("actor")).gather(experiment.params.zeros(), 0)
        return experiment.items.chunk(items).terminal.any(1)

    length = getattr(env, "length", LENGTH)
    with pytest.raises(ValueError, match=f"outlasted {length - 1} steps.*--agent.max-length"):
        gather(length - 1)
    assert gather(length).all() and not gather(length, **{"agent.max_length": length - 1}).any()


@pytest.mark.slow
def test_it_does_so_in_a_compiled_run_too(tmp_path, monkeypatch):
    monkeypatch.setattr(reinforce, "_DEFAULT_MAX_LENGTH", 2)
    with pytest.raises(repertory.RunFailed, match="outlasted 2 steps"):
        train("reinforce", jax_envs.Memory, tmp_path, launcher="compiled", eval_episodes=0)


def test_an_env_whose_unwrapped_is_another_librarys_object_is_stepped_as_any_other():
    foreign = quiz(unwrapped=object())
    for env in (
        lambda: gymnasium.wrappers.TimeLimit(foreign(), 9),
        functools.partial(envs.batch_of, foreign),
    ):
        spec = harness.prepare(agents.ticker, env).job.env
        assert harness.rows_of(EnvBatch(spec, [0, 1]), LENGTH)[-1].discount.tolist() == [0, 0]


@pytest.mark.parametrize("kind", [collections.namedtuple, dataclasses.make_dataclass])
def test_a_named_tuple_or_a_dataclass_serves_for_a_dict(kind):
    space, seen = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(3)), kind("Seen", ["b", "a"])(1, 2)
    spec = harness.prepare(agents.ticker, quiz(observation_space=space, observe=returning(seen))).job.env
    assert np.ravel(harness.rows_of(EnvBatch(spec, [0]), 1)[1].fields).tolist() == [2, 1]


def test_a_bare_assertion_in_a_constructor_is_shown(tmp_path):
    (tmp_path / "strict.py").write_text("def make(size=0):\n    assert size > 0\n")
    with pytest.raises(
        ValueError, match=r"AssertionError: `assert size > 0` in make, at line 2 of strict\.py"
    ):
        harness.prepare("ppo", f"{tmp_path}/strict.py:make")


@pytest.mark.parametrize("launcher", ["inline", slow("processes")])
def test_global_generators_follow_the_seed_differ_between_actors_and_are_given_back(launcher, tmp_path):
    def draws(name, seed):
        (tmp_path / name).mkdir()
        options = {
            "actors": 2,
            "envs_per_actor": 1,
            "eval_episodes": 0,
            "agent.source": "rounds",
            "seed": seed,
        }
        options.update(
            env_kwargs={"diary": str(tmp_path / name)}, launcher=launcher, out=tmp_path / name / "run"
        )
        repertory.train(harness.TICKER, f"{FILE}:GlobalRandom", steps=80, **options)
        return sorted(file.read_text() for file in (tmp_path / name).glob("*.txt"))

    before = random.getstate(), np.random.get_state()[1].tolist()
    first = draws("a", 0)
    assert first == draws("b", 0) and len({*first, *draws("c", 1)}) == 4
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_run_says_what_it_cannot_seed_check_or_honour():
    assert "is not seeded" in notices(lambda: envs.DmGuess(None)) and not notices(envs.DmGuess)
    assert "the same seed" in notices(envs.DmGuess, env_kwargs={"seed": 1})
    assert "ignores them" in notices(envs.Masked, action_masks=False)
    assert "ZeroDivisionError" in notices(quiz(reward=lambda self, action: 1 / 0))
    misnamed = spaces.Dict(mask=spaces.MultiBinary(3))
    assert "forbids no action" in notices(
        quiz(observation_space=misnamed, observe=returning({"mask": [1] * 3}))
    )


def test_an_env_that_hangs_in_the_trial_is_left_to_the_actors():
    env = quiz(reward=lambda self, action: time.sleep(100))
    assert "did not answer in time" in notices(env, stall_timeout=0.5)


@pytest.mark.timing
@pytest.mark.parametrize("launcher", ["inline", "processes"])
def test_an_env_that_is_slow_to_build_is_no_stall(launcher, tmp_path):
    options = {"env_kwargs": {"seconds": 1.5}, "stall_timeout": 1, "eval_episodes": 2, "envs_per_actor": 1}
    result = repertory.train(
        harness.TICKER, f"{FILE}:SlowToBuild", steps=300, actors=1, launcher=launcher, out=tmp_path, **options
    )
    assert result.restarts == 0 and result.eval_return is not None


def test_a_constructors_exception_keeps_its_calls(tmp_path, capsys):
    (tmp_path / "broken.py").write_text(
        "import json\ndef load():\n    json.loads('')\ndef make():\n    load()\n"
    )
    words = ["train", "ppo", f"{tmp_path}/broken.py:make"]
    assert cli.main(words) == 2
    said = capsys.readouterr().err
    assert "line 5, in make" in said and "line 3, in load" in said and "Traceback" not in said
    assert cli.main([*words, "--debug"]) == 2 and "Traceback" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "hint"), [("Json-Maze-v0", "json:Json-Maze-v0"), ("Xyzzy-v0", "module:Xyzzy-v0")]
)
def test_an_unknown_id_hints_at_the_module_that_registers_it(env, hint):
    with pytest.raises(ValueError, match=hint):
        harness.prepare("ppo", env)


def test_another_env_does_not_get_the_training_envs_arguments(tmp_path, capsys):
    options = {"steps": 20, "env_kwargs": {"length": 3}, "launcher": "inline", "out": tmp_path}
    repertory.train(agents.ticker, envs.Constant, **options)
    (tmp_path / "other.py").write_text("import envs\ndef make(length=1):\n    return envs.Constant(length)\n")
    other = ["--env", f"{tmp_path}/other.py:make"]
    for words, length in [([], 3), (other, 1), ([*other, "--env-kwargs", '{"length": 5}'], 5)]:
        assert cli.main(["eval", str(tmp_path), "--json", *words]) == 0
        assert json.loads(capsys.readouterr().out)["mean_length"] == length
