"""Settings, and everything that is refused before a run starts."""

import dataclasses
import re

import envs
import gymnasium
import gymnax
import harness
import psutil
import pytest
import tomlkit
from gymnasium.spaces import Box

import repertory
from repertory import cli
from repertory.agents import dqn, sac
from repertory.job import agent_lookup
from repertory.launch.registry import LAUNCHERS
from repertory.runtime import console
from repertory.settings import settings_file
from repertory.settings.run_settings import RunSettings
from repertory.workflows import preflight

FILE = str(harness.SUPPORT / "envs.py")


def resolve(config=None, agent="sac", env="Pendulum-v1", notices=None, **flags):
    layers = [settings_file.as_layer(config), (flags, "")]
    return preflight.prepare(
        agent, env, harness.SUPPORT, layers, ([] if notices is None else notices).append
    )[0]


def test_defaults_give_way_to_the_preset_then_the_file_then_flags(tmp_path):
    assert resolve(env="MountainCarContinuous-v0").config.warmup == 1000
    assert (resolve().config.warmup, resolve().run.steps) == (200, 20_000)
    (tmp_path / "a.toml").write_text("steps = 7\nseed = 3\n[agent]\nwarmup = 5\nbatch = 6")
    job = resolve(tmp_path / "a.toml", seed=4, **{"agent.batch": 9})
    assert (job.run.steps, job.run.seed, job.config.warmup, job.config.batch) == (7, 4, 5, 9)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extended(sac.Config):
    batch: int = sac.Config.batch
    extra: int = 1


@pytest.mark.parametrize("own", [sac.Config(batch=3), Extended()])
def test_a_preset_fills_in_whatever_a_factorys_own_settings_leave_alone(own):
    preset = resolve(agent="sac").config
    job = resolve(agent=lambda task, config=own: sac.make_agent(task, config))
    assert job.config.batch == own.batch != preset.batch
    assert (job.config.hidden, job.run.steps) == (preset.hidden, 20_000) and preset.hidden != own.hidden


def test_self_play_has_a_preset_that_gives_way_to_flags():
    game = {"agent": "ppo", "env": f"{harness.SUPPORT}/games.py:Nim", "agent.epochs": 7}
    plain, against_itself = resolve(**game).config, resolve(**game, self_play=True).config
    assert (plain.entropy_weight, plain.epochs) == (None, 7)
    assert (against_itself.entropy_weight, against_itself.epochs) == (0.05, 7)


def test_every_preset_is_valid():
    presets = tomlkit.parse((harness.ROOT / "repertory/agents/presets.toml").read_text())
    families = presets.pop("families")
    for agent, tables in presets.items():
        for names, preset in tables.items():
            run, config = RunSettings(), agent_lookup.default_config(agent_lookup.find_agent(agent))
            for env in set(names.split()) - {
                *families,
                settings_file.SELF_PLAY,
                settings_file.PIXELS,
                settings_file.ATARI,
            }:
                library, _, name = env.rpartition("/")
                if library not in ("brax", "playground"):
                    assert name in gymnax.registered_envs if library == "gymnax" else gymnasium.spec(env)
            assert settings_file.apply_layer(run, config, preset.unwrap()) != (run, config)


def test_a_task_gets_the_presets_of_all_its_families_and_the_later_ones_win():
    cheetah, go1 = (
        settings_file.preset("ppo", f"playground/{name}")["agent"]
        for name in ("CheetahRun", "Go1JoystickFlatTerrain")
    )
    assert cheetah["schedule"] == go1["schedule"] == "adaptive"
    assert (cheetah["rollouts"], go1["rollouts"]) == (2048, 4096) and "discount" not in cheetah
    assert settings_file.preset("ppo", "Hopper-v5") == {}


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("capacity", "1e5", 100_000),
        ("capacity", "100_000", 100_000),
        ("capacity", 1e5, 100_000),
        ("learning-rate", "3e-4", 3e-4),
        ("hidden", "64,32", (64, 32)),
        ("hidden", "[64, 32]", (64, 32)),
        ("hidden", "64", (64,)),
        ("hidden", 64, (64,)),
        ("replay_ratio", "None", None),
        ("double", "False", False),
    ],
)
def test_values_are_read_as_people_type_them(name, typed, value):
    _, config = settings_file.apply_layer(RunSettings(), dqn.Config(), {"agent": {name: typed}})
    found = getattr(config, name.replace("-", "_"))
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding, tmp_path):
    (tmp_path / "a.toml").write_bytes("steps = 7\r\n[agent]\r\nbatch = 6\r\n".encode(encoding))
    assert settings_file.read_file(tmp_path / "a.toml") == {"steps": 7, "agent": {"batch": 6}}


@pytest.mark.parametrize("kwargs", [{"g": 9.0, "nested": {"a": [1, 2]}}, {"limit": None, "word": "none"}])
def test_written_settings_read_back_the_same(kwargs, tmp_path):
    run, config = RunSettings(env_kwargs=kwargs), dqn.Config(replay_ratio=None, hidden=(3,))
    (tmp_path / "a.toml").write_text(settings_file.to_toml(run, config))
    assert settings_file.apply_layer(
        RunSettings(), dqn.Config(), settings_file.read_file(tmp_path / "a.toml")
    ) == (
        run,
        config,
    )
    assert set(settings_file.read_file(tmp_path / "a.toml")["agent"]) == set(dataclasses.asdict(config))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian dqn CartPole-v1", "Unknown command 'trian'. Did you mean 'train'"),
        ("train dqn", "required: ENV"),
        ("train dqm CartPole-v1", "Unknown agent 'dqm'. Did you mean 'dqn'"),
        ("train dqn+rdn CartPole-v1", "Unknown add-on 'rdn'.*rnd"),
        ("train dqn+rnd CartPole-v1 --agent.rnd-weight -1", "agent.rnd_weight should be greater"),
        ("train dqn CartPole-v1 --agent.schedule plateau --eval-episodes 0", "needs an evaluator"),
        ("train ppo CartPole-v1 --agent.memory lstm --agent.length 20", "multiple of agent.sequence"),
        ("train missing.py:make CartPole-v1", "no file .*missing.py"),
        ("train no_such_module:make CartPole-v1", "Cannot import no_such_module"),
        ("train dqn CartPol-v1", "Unknown environment 'CartPol-v1'.*CartPole"),
        ("train dqn CartPole", "Did you mean 'CartPole-v1'"),
        ("train dqn CartPole-v9", "Unknown environment 'CartPole-v9'"),
        (f"train dqn {FILE}:Cuonting", "Did you mean 'Counting'"),
        (f"train dqn {FILE}:Random", "Cannot make the environment.*observation_space"),
        ("train dqn os:getcwd", "returned str"),
        ("train dqn CartPole-v1 --step 5", "Unknown flag --step. Did you mean '--steps'"),
        ("train dqn CartPole-v1 --agent.bacth 5", "Did you mean '--agent.batch'"),
        ("train dqn CartPole-v1 --batch 5", "Did you mean '--agent.batch'"),
        ("train dqn CartPole-v1 --steps 0", "steps should be greater than or equal to 1"),
        ("train dqn CartPole-v1 --steps -5", "steps should be greater than or equal to 1"),
        ("train dqn CartPole-v1 --steps many", "steps should be a valid integer"),
        ("train dqn CartPole-v1 --steps 1.5", "steps should be a valid integer"),
        ("train dqn CartPole-v1 --steps true", "steps should be a number"),
        ("train dqn CartPole-v1 --actors 0", "actors should be at least 1"),
        (
            "train dqn CartPole-v1 --launcher lanchpad",
            "launcher should be 'launchpad', 'inline', 'processes', 'ray' or 'compiled'",
        ),
        ("train dqn CartPole-v1 --launcher inline --inference learner", "needs the processes launcher"),
        ("train dqn CartPole-v1 --agent.discount 1.5", "agent.discount should be less than or equal to 1"),
        ("train dqn CartPole-v1 --agent.learning_rate inf", "agent.learning_rate should be a finite number"),
        ("train dqn CartPole-v1 --agent.hidden 64,0", "agent.hidden should be greater than 0"),
        ("train dqn CartPole-v1 --agent.capacity 500", "could never start.*capacity is 500"),
        ("train dqn CartPole-v1 --agent.capacity 1e13 --steps 1e13", r"would take about [\d,.]+ GB"),
        ("train dqn CartPole-v1 --env-kwargs {oops", "env_kwargs should be a valid dictionary"),
        ('train dqn CartPole-v1 --env-kwargs {"mass":1}', "Cannot make the environment CartPole-v1.*mass"),
        ("train dqn CartPole-v1 --config missing.toml", "Cannot read the settings file missing.toml"),
        ("train dqn CartPole-v1 --stop-at-return -1e2 --eval-episodes 0", "needs an evaluator"),
        ("train dqn CartPole-v1 --debug --launcher launchpad", "debug runs inline"),
        (
            "train dqn Pendulum-v1",
            "dqn cannot serve Pendulum-v1.*Box.*needs Discrete.*can: a2c, awr, ddpg, .*sac",
        ),
        (
            "train sac CartPole-v1",
            "sac cannot serve CartPole-v1.*Discrete.*needs Box.*can: a2c, awr, bootstrapped-dqn, btr, dqn",
        ),
        ("train bc CartPole-v1", "bc learns from a dataset. Give one with --dataset"),
        ("train sac+gail Pendulum-v1", "learns from a dataset"),
        ("train bc CartPole-v1 --dataset missing.npz", "no dataset missing.npz"),
        (f"train bc CartPole-v1 --dataset {FILE}", "neither a .npz nor an HDF5 file"),
        (f"train dqn CartPole-v1 --dataset {FILE}", "dqn has no use for a dataset"),
        (f"train dqn+airl CartPole-v1 --dataset {FILE}", "needs the log-probabilities"),
        (f"train bc+gail CartPole-v1 --dataset {FILE}", "gathers its own experience"),
        ("train ppo CartPole-v1 --epochs 3", "for an offline agent.*agent.epochs"),
        ("train bc CartPole-v1 --epochs 3 --steps 4", "not both"),
        ("train dqn CartPole-v1 --checkpoint-every 0", "checkpoint_every should be greater than 0"),
        ("resume nowhere", "nowhere is not a run folder"),
        ("record nowhere", "required: --out"),
        ("record nowhere --out a.npz", "nowhere is not a run folder"),
        ("eval nowhere", "nowhere is not a run folder"),
        ("eval nowhere --episodes 0", "at least 1"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_starts_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    children = set(psutil.Process().children())
    assert cli.main(words.split()) == 2
    lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("For 2 cores")]
    assert len(lines) == 1 and re.search(message, lines[0]), lines
    assert list(tmp_path.iterdir()) == [] and set(psutil.Process().children()) <= children


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes = 5", "a.toml: Unknown setting 'stpes'. Did you mean 'steps'"),
        ("batch = 5", "Did you mean 'agent.batch'"),
        ("[agent]\nsteps = 5", r"goes above \[agent\]"),
        ("[agent]\nlerning_rate = 5", "Did you mean 'agent.learning_rate'"),
        ("agent = 'dqn'", "should be a table"),
        ("steps = ", "not valid TOML.*line 1"),
        ("eval-every = 1\neval_every = 2", "given twice"),
    ],
)
def test_a_bad_settings_file_is_refused_with_its_cause(text, message, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        resolve(tmp_path / "a.toml")


def test_sac_refuses_unbounded_actions_and_names_an_agent_that_can():
    with pytest.raises(
        ValueError, match=r"finite bounds.*Agents that can: a2c, awr, impala, mappo, ppo, reinforce\.$"
    ):
        repertory.train("sac", lambda: envs.Random(Box(0, 1), Box(0, float("inf"))))


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ({"agent.capacity": 10**13}, "GB.*too short to fill it"),
        ({"steps": 100}, "Nothing will be learned"),
        ({"agent": "ppo", "envs_per_actor": 3}, "A round has 9 rollouts, not 8"),
    ],
)
def test_a_surprising_setting_is_pointed_out(flags, notice):
    notices = []
    resolve(notices=notices, launcher="inline", **flags)
    assert len(notices) == 1 and re.search(notice, notices[0])


@pytest.mark.skipif(LAUNCHERS["launchpad"].is_installed(), reason="Launchpad is installed")
def test_without_launchpad_the_default_says_so_and_asking_for_it_says_how_to_get_it():
    notices = []
    assert resolve(notices=notices).run.launcher == "inline" and "Running inline" in notices[0]
    assert resolve(notices=notices, actors=2).run.launcher == "inline" and "processes" in notices[1]
    with console.command_as_caller():
        assert [resolve(actors=count).run.launcher for count in (1, 2)] == ["inline", "processes"]
        assert resolve(actors=2, launcher="inline").run.launcher == "inline"
    with pytest.raises(ValueError, match=r"not installed.*Python 3\.10"):
        resolve(launcher="launchpad")


def test_a_custom_configs_own_check_becomes_a_usage_error():
    @dataclasses.dataclass(frozen=True)
    class Config:
        tau: float = 1.0

        def __post_init__(self):
            assert self.tau > 0, "tau must be positive"

    with pytest.raises(ValueError, match=r"refused.*tau must be positive"):
        settings_file.apply_layer(RunSettings(), Config(), {"agent.tau": "-1"})
