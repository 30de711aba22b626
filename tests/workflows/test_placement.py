"""With no flags, a run fits its machine, and the machine changes nothing that is learned."""

import functools

import envs
import gymnasium
import harness
import numpy as np
import pytest

import repertory
from repertory.launch.registry import LAUNCHERS, Launcher
from repertory.runtime import console, machine
from repertory.settings import settings_file
from repertory.store import run_folder
from repertory.workflows.report import run_groups

GPU = machine.Accelerator("1 x H100", 60 * 10**9)
IMAGES = functools.partial(
    envs.Random, gymnasium.spaces.Box(0, 255, (12, 12, 3), np.uint8), gymnasium.spaces.Discrete(2)
)
ROLLOUTS = {"agent.rollouts": 128, "agent.length": 8}


@pytest.fixture
def placed(monkeypatch):
    """Gives the settings that the command line would choose on a machine, and what it would say."""
    monkeypatch.setattr(machine, "memory_bytes", lambda: 128 * 10**9)

    def place(cores, accelerator, agent, env, /, has_launchpad=False, **settings):
        monkeypatch.setattr(machine, "usable_cores", lambda: cores)
        monkeypatch.setattr(machine, "learners_accelerator", lambda: accelerator)
        monkeypatch.setattr(
            Launcher, "is_installed", lambda each: has_launchpad or each is not LAUNCHERS["launchpad"]
        )
        said = []
        with console.command_as_caller():
            return harness.prepare(agent, env, said.append, **{"launcher": None, **settings}).job, said

    return place


def layout(job):
    return job.run.launcher, job.run.actors, job.run.envs_per_actor, job.run.inference, job.run.replay_on


@pytest.mark.parametrize(
    ("cores", "accelerator", "agent", "env", "settings", "expected"),
    [
        (2, None, "ppo", IMAGES, ROLLOUTS, ("inline", 1, 128, "actors", None)),
        (16, None, "ppo", IMAGES, ROLLOUTS, ("processes", 16, 8, "actors", None)),
        (16, GPU, "ppo", IMAGES, ROLLOUTS, ("processes", 8, 16, "learner", None)),
        (2, GPU, "impala", IMAGES, ROLLOUTS, ("processes", 2, 64, "learner", None)),
        (16, GPU, "dqn", IMAGES, {}, ("processes", 4, 2, "learner", "device")),
        (16, GPU, "dqn", IMAGES, {"envs": 60}, ("processes", 12, 5, "learner", "device")),
        (16, GPU._replace(memory_bytes=10**8), "dqn", IMAGES, {}, ("processes", 4, 2, "learner", "host")),
        (16, GPU, "dqn", envs.Delayed, {}, ("processes", 8, 1, "actors", "device")),
        (6, None, "dqn", envs.Delayed, {}, ("processes", 4, 2, "actors", "host")),
        (16, GPU, "dqn", "CartPole-v1", {}, ("inline", 1, 8, "actors", "device")),
        (64, None, "ppo", "CartPole-v1", ROLLOUTS, ("processes", 32, 4, "actors", None)),
        (16, GPU, "dqn", "gymnax/CartPole-v1", {"envs": 60}, ("compiled", 1, 60, "actors", None)),
        (16, GPU, "dqn", IMAGES, {"launcher": "inline"}, ("inline", 1, 8, "actors", "device")),
        (16, GPU, "dqn", IMAGES, {"debug": True}, ("inline", 1, 8, "actors", "host")),
        (16, GPU, "dqn", IMAGES, {"deterministic": True}, ("inline", 1, 8, "actors", "device")),
        (16, None, "impala", IMAGES, {**ROLLOUTS, "actors": 8}, ("processes", 8, 16, "actors", None)),
        (2, None, "dqn", IMAGES, {"actors": 4}, ("processes", 4, 8, "actors", "host")),
        (2, None, "dqn", IMAGES, {"actors": 4, "envs": 12}, ("processes", 4, 3, "actors", "host")),
        (16, None, "ppo", IMAGES, {**ROLLOUTS, "envs_per_actor": 32}, ("processes", 4, 32, "actors", None)),
        (16, None, "dqn", IMAGES, {"has_launchpad": True}, ("launchpad", 8, 1, "actors", "host")),
        (16, GPU, "dqn", IMAGES, {"has_launchpad": True}, ("processes", 4, 2, "learner", "device")),
        (
            2,
            GPU,
            "dqn",
            IMAGES,
            {"has_launchpad": True, "launcher": "launchpad"},
            ("launchpad", 2, 4, "actors", "host"),
        ),
    ],
)
def test_the_choice_follows_the_cores_the_device_and_the_env(
    placed, cores, accelerator, agent, env, settings, expected
):
    assert layout(placed(cores, accelerator, agent, env, **settings)[0]) == expected


@pytest.mark.parametrize(("source", "total"), [("replay", 8), ("rounds", 4), ("queue", 4)])
def test_every_machine_gives_the_same_total_of_environments(placed, source, total):
    for cores, accelerator in (1, None), (3, GPU), (5, None), (64, GPU):
        run = placed(cores, accelerator, harness.TICKER, IMAGES, **{"agent.source": source})[0].run
        assert run.actors * run.envs_per_actor == total and run.actors <= cores


def test_it_says_its_choice_in_one_line_and_the_stored_settings_repeat_it_elsewhere(placed, tmp_path):
    job, said = placed(16, GPU, "dqn", IMAGES)
    assert said == [
        "For 16 cores and 1 x H100: --launcher processes --actors 4 --envs-per-actor 2 --inference learner "
        "--replay-on device"
    ]
    (tmp_path / "config.toml").write_text(settings_file.to_toml(job.run, job.config))
    again, said = placed(1, None, "dqn", IMAGES, **settings_file.read_file(tmp_path / "config.toml"))
    assert again.run == job.run and not said


def test_a_later_total_replaces_an_earlier_share_and_the_other_way_round():
    run, config = settings_file.apply_layer(
        harness.prepare("dqn", IMAGES).job.run, harness.prepare("dqn", IMAGES).job.config, {"envs": 6}
    )
    assert (run.envs, run.envs_per_actor) == (6, None)
    run, _ = settings_file.apply_layer(run, config, {"envs-per-actor": 2})
    assert (run.envs, run.envs_per_actor) == (None, 2)


@pytest.mark.parametrize(
    ("agent", "env", "settings", "message"),
    [
        ("dqn", IMAGES, {"envs": 10, "actors": 4}, "envs is 10, which is not a multiple of actors, 4"),
        ("dqn", IMAGES, {"envs": 10, "envs_per_actor": 4}, "not a multiple of envs_per_actor, 4"),
        (
            "dqn",
            IMAGES,
            {"envs": 8, "actors": 2, "envs_per_actor": 2},
            "2 actors of 2 environments are not 8",
        ),
        (
            "ppo",
            IMAGES,
            {"envs": 16, "actors": 2, "agent.rollouts": 8},
            "a round has only 8 rollouts. Raise agent.rollouts",
        ),
        ("dqn", IMAGES, {"replay_on": "device"}, r"on the device \(1 x H100\).*--replay-on host"),
        ("dqn", IMAGES, {"replay_on": "device", "replay_process": True}, "keeps replay with the learner"),
    ],
)
def test_what_cannot_be_placed_is_refused(placed, agent, env, settings, message):
    with pytest.raises(ValueError, match=message):
        placed(16, GPU._replace(memory_bytes=10**6), agent, env, has_launchpad=True, **settings)


def test_a_dataset_counts_toward_what_must_fit_on_the_device(placed):
    settings = {"dataset": str(harness.FIXTURES / "dataset-1.npz"), "agent.capacity": 2000}
    job = placed(2, GPU, "dqn+gail", "CartPole-v1", **settings)[0]
    barely = GPU._replace(memory_bytes=2 * job.experiment().replay_bytes)
    assert (job.run.replay_on, placed(2, barely, "dqn+gail", "CartPole-v1", **settings)[0].run.replay_on) == (
        "device",
        "host",
    )


def test_fewer_actors_keep_a_runs_environments_and_other_layouts_are_seeds_of_one_experiment(tmp_path):
    options = {"steps": 400, "eval_episodes": 0, "launcher": "inline"}
    for seed, layout in enumerate([{"actors": 8, "envs": 8}, {"actors": 2, "envs": 8}, {"envs": 4}]):
        repertory.train(
            harness.TICKER, "CartPole-v1", seed=seed, out=tmp_path / str(seed), **options, **layout
        )
    groups = run_groups.group([run_groups.Run(tmp_path / name) for name in "012"])
    assert [len(each.runs) for each in groups] == [2, 1] and "envs = 4" in groups[1].legend
    repertory.resume(tmp_path / "0", steps=600, actors=2)
    assert run_folder.settings(tmp_path / "0")["envs_per_actor"] == 4
