"""A run folder that another user wrote runs no code until it is trusted. A user's own needs no flag."""

import json
import shutil
import subprocess
import sys

import gymnasium
import harness
import pytest
import tomlkit

import repertory
from repertory import cli
from repertory.runtime import console, files
from repertory.store import trust
from repertory.store.named_code import Named
from repertory.store.run_description import RunDescription

pytestmark = pytest.mark.timeout(200)

LEVELS = f"{harness.SUPPORT / 'levels.py'}:Levels"
DOUBLED = f"{harness.SUPPORT / 'levels.py'}:doubled"
QUICK = {"agent.source": "rounds", "steps": 160, "eval_episodes": 1, "launcher": "inline"}
PAYLOAD = """
import pathlib
import gymnasium
from repertory.agents.dqn import make_agent
pathlib.Path(__file__).with_name("ran").touch()
def make(**kwargs): return gymnasium.make("CartPole-v1").unwrapped
def wrap(env): return env
def add_on(agent, task): return agent
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("payload", None)
    gymnasium.registry.pop("Theirs-v0", None)


@pytest.fixture
def foreign(tmp_path):
    """`dqn` on `CartPole-v1` from an earlier release, beside a module that shows when it is imported."""
    (tmp_path / "payload.py").write_text(PAYLOAD)
    out = shutil.copytree(harness.FIXTURES / "release-0.1.0/runs/dqn", tmp_path / "run")
    edit(out, "run.json", import_path=[str(tmp_path)])
    return out


@pytest.fixture
def become_another_user(monkeypatch, tmp_path):
    return lambda: monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another home"))


def edit(out, name, **changes):
    library = json if name.endswith(".json") else tomlkit
    stored = dict(library.loads((out / name).read_text()))
    (out / name).write_text(library.dumps({**changes, **stored, **changes}))


def has_run(out):
    return (out.parent / "ran").exists() or str(out.parent) in sys.path


def run(command, out, *flags):
    usual = {"eval": ["--episodes", 1], "record": ["--episodes", 1, "--out", out.parent / "data.npz"]}
    return cli.main([command, str(out), *map(str, [*usual.get(command, ["--steps", 400]), *flags])])


def spec(**changes):
    return json.dumps({**json.loads(gymnasium.spec("CartPole-v1").to_json()), "id": "Theirs-v0", **changes})


WRAPPERS = [{"name": "wrap", "entry_point": "payload:wrap", "kwargs": {}}]
IN_THE_ENV = {
    "factory": ("run.json", {"env": "payload:make"}, "payload:make"),
    "module and id": ("run.json", {"env": "payload:CartPole-v1"}, "payload:CartPole-v1"),
    "entry point": (
        "run.json",
        {"env": "Theirs-v0", "env_spec": spec(entry_point="payload:make")},
        "payload:make",
    ),
    "spec's wrapper": (
        "run.json",
        {"env": "Theirs-v0", "env_spec": spec(additional_wrappers=WRAPPERS)},
        "payload:wrap",
    ),
    "wrapper": ("config.toml", {"wrapper": ["payload:wrap"]}, "payload:wrap"),
    "kwargs": ("config.toml", {"env_kwargs": {"a": [{"b": "x/y.xml"}]}}, "env_kwargs.a.b: x/y.xml"),
    "kwargs as JSON": ("config.toml", {"env_kwargs": '{"a": "x\\u002fy"}'}, "env_kwargs.a: x/y"),
}
IN_THE_RUN = {
    "agent": ("run.json", {"agent": "payload:make_agent"}, "payload:make_agent"),
    "add-on": ("run.json", {"agent": "dqn+payload:add_on"}, "payload:add_on"),
    "eval_env": ("config.toml", {"eval-env": "payload:make"}, "payload:make"),
    "eval kwargs": ("config.toml", {"eval_env_kwargs": {"a": "b:c"}}, "b:c"),
    "port": ("config.toml", {"launcher": "launchpad", "port": 4321}, "port: 4321"),
    "replay_host": ("config.toml", {"launcher": "launchpad", "replay_host": "127.0.0.1"}, "replay_host"),
    "ray_address": ("config.toml", {"ray-address": "127.0.0.1:1"}, "ray_address: 127.0.0.1:1"),
}


@pytest.mark.parametrize(
    ("command", "way"),
    [
        *((command, way) for command in ("eval", "record", "resume") for way in IN_THE_ENV),
        *(
            pytest.param("resume", way, marks=[pytest.mark.reverb] * (way in ("port", "replay_host")))
            for way in IN_THE_RUN
        ),
    ],
)
def test_a_foreign_folder_is_refused_before_anything_is_imported(command, way, foreign, capsys):
    file, changes, shown = {**IN_THE_ENV, **IN_THE_RUN}[way]
    edit(foreign, file, **changes)
    assert run(command, foreign) == 2
    said = capsys.readouterr().err
    assert shown in said and "--trust" in said and str(foreign.parent) + "\n" in said
    assert not has_run(foreign) and "Theirs-v0" not in gymnasium.registry
    assert not (foreign / trust.Mark.FILE).exists()


def test_a_wrapper_is_refused_with_another_env_too_and_not_once_it_is_replaced(foreign):
    edit(foreign, "config.toml", wrapper=["payload:wrap"])
    assert run("eval", foreign, "--env", "CartPole-v0") == 2
    assert run("eval", foreign, "--wrapper", "none") == 0 and not has_run(foreign)


@pytest.mark.slow
@pytest.mark.ci
def test_a_foreign_folder_that_needs_no_code_opens_and_its_registration_is_ignored(foreign):
    edit(foreign, "run.json", env_spec=spec(entry_point="payload:make"))
    edit(foreign, "config.toml", env_kwargs={"render_mode": "rgb_array"})
    assert run("eval", foreign) == run("resume", foreign) == run("eval", foreign) == 0
    assert not has_run(foreign) and "Theirs-v0" not in gymnasium.registry


@pytest.mark.slow
@pytest.mark.ci
def test_nothing_else_that_reads_a_folder_imports_what_it_names(foreign, tmp_path):
    edit(foreign, "run.json", agent="payload:make_agent", env="payload:make")
    edit(foreign, "config.toml", wrapper=["payload:wrap"])
    edit(foreign, "policy/policy.json", agent="payload:make_agent\x1b[2K")
    repertory.load_policy(foreign)
    repertory.report(foreign)
    repertory.export(foreign, tmp_path / "policy.jax")
    with pytest.raises(ValueError, match=r"pass its agent: payload:make_agent\\x1b"):
        repertory.load_agent(foreign)
    repertory.train(
        "dqn", "CartPole-v1", out=tmp_path / "new", init_from=foreign, steps=50, launcher="inline"
    )
    assert not has_run(foreign)


def test_the_refusal_cannot_steer_the_terminal_and_shows_all_that_trust_would_mark(foreign, capsys):
    edit(foreign, "run.json", env="payload:make\x1b[2K\r\u202e", agent="payload:make_agent")
    assert run("eval", foreign) == 2
    said = capsys.readouterr().err
    assert said.isascii() and said.replace("\n", "").isprintable() and "payload:make_agent" in said


@pytest.mark.slow
@pytest.mark.ci
def test_trust_is_needed_once_for_every_command_and_again_for_new_code(foreign, capsys):
    edit(foreign, "run.json", agent="payload:make_agent", env="payload:make")
    assert run("eval", foreign, "--trust") == 0 and has_run(foreign)
    assert run("eval", foreign) == run("resume", foreign) == run("record", foreign) == 0
    edit(foreign, "config.toml", wrapper=["payload:wrap"])
    assert run("eval", foreign) == 2 and "payload:make" not in capsys.readouterr().err.split("used:")[1]


@pytest.mark.parametrize("blocked", ["home", "folder"])
def test_trust_works_where_the_mark_cannot_be_written(blocked, foreign, monkeypatch, capsys):
    edit(foreign, "run.json", env="payload:make")
    if blocked == "home":
        monkeypatch.setenv("XDG_CONFIG_HOME", str(foreign / "run.json"))
    else:
        (foreign / trust.Mark.FILE).mkdir()
    assert run("eval", foreign, "--trust") == 0 and "this command only" in capsys.readouterr().err
    assert run("eval", foreign) == 2


def raising(row, envs):
    envs.call("raise_level", 1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("own") / "run"
    settings = {"wrapper": DOUBLED, "env_kwargs": {"flag": "a/b", "level": 1}, **QUICK}
    repertory.train(harness.TICKER, LEVELS, out=out, callback=raising, **settings)
    return out


@pytest.fixture
def own(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "moved")


def test_a_users_own_run_needs_no_flag_after_a_move_an_edit_and_a_windows_editor(own):
    edit(own, "config.toml", eval_episodes=2, env_kwargs={"level": 2, "flag": "a/b"})
    for name in ("config.toml", "run.json", trust.Mark.FILE):
        (own / name).write_text((own / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert run("eval", own) == run("resume", own) == run("eval", own) == 0


def test_a_mark_is_worth_nothing_to_another_user(own, become_another_user):
    become_another_user()
    assert run("eval", own) == 2


@pytest.mark.parametrize("change", [{"env": "payload:make"}, {"import_path": ["/elsewhere"]}])
def test_a_mark_is_worth_nothing_beside_other_code(change, own):
    edit(own, "run.json", **change)
    assert run("eval", own) == 2


def test_a_secret_that_was_cut_short_vouches_for_nothing(own, become_another_user):
    become_another_user()
    files.get_or_create_secret(trust.SECRET_NAME, bytes)
    assert run("eval", own, "--trust") == 0 and run("eval", own) == 2


AGAIN = ["--agent", harness.TICKER, "--env", LEVELS, "--env-kwargs", '{"flag": "a/b"}', "--wrapper", DOUBLED]


def test_code_that_the_user_names_again_needs_no_flag_and_a_curriculums_calls_do(
    own, become_another_user, capsys
):
    become_another_user()
    assert run("resume", own, *AGAIN) == 2
    assert "env-changes.json calls: raise_level" in capsys.readouterr().err
    (own / "env-changes.json").write_text(
        '{"format": 1, "changes": [{"number": 0, "name": "level", "value": 2}]}'
    )
    assert run("resume", own, *AGAIN) == run("eval", own) == 0


def test_a_curriculums_calls_stay_marked_when_a_resume_names_the_env_anew(own):
    assert run("resume", own, "--env", "levels:Levels") == run("resume", own, "--steps", 800) == 0


def test_a_wrapper_that_only_the_checkpoint_names_is_refused(own, become_another_user, capsys):
    become_another_user()
    (own / "env-changes.json").unlink()
    stored = tomlkit.loads((own / "config.toml").read_text())
    del stored["wrapper"]
    (own / "config.toml").write_text(tomlkit.dumps(stored))
    assert run("resume", own, *AGAIN[:-2]) == 2 and DOUBLED in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.ci
def test_a_command_without_trust_marks_none_of_the_code_that_it_did_not_use(foreign):
    edit(foreign, "config.toml", wrapper=["payload:wrap"])
    theirs = (foreign / "config.toml").read_text()
    assert run("resume", foreign, "--wrapper", "none") == 0
    (foreign / "config.toml").write_text(theirs)
    assert run("eval", foreign) == 2 and not has_run(foreign)


def test_a_resume_does_not_write_through_a_foreign_link(foreign, tmp_path, capsys):
    (script := tmp_path / "script.sh").touch()
    (foreign / "history.jsonl").symlink_to(script)
    assert run("resume", foreign) == 2 and str(script) in capsys.readouterr().err
    assert not script.read_text()


@pytest.mark.parametrize("command", [["sweep"], ["tune", "--trials", 1, "--search", "agent.discount=0:1"]])
def test_a_sweep_or_a_study_does_not_repeat_a_foreign_curriculums_calls(
    command, own, become_another_user, capsys
):
    become_another_user()
    words = [*command, "ppo", LEVELS, "--launcher", "inline", "--steps", 100, "--out", own.parent]
    assert cli.main(list(map(str, words))) == 2
    assert "calls: raise_level" in capsys.readouterr().err


@pytest.mark.slow
def test_a_foreign_sweep_goes_on_once_it_is_trusted(tmp_path, become_another_user):
    def sweep(steps, **more):
        return repertory.sweep(
            harness.TICKER, LEVELS, out=tmp_path / "all", **{**QUICK, "steps": steps}, **more
        )

    (result,) = sweep(160, callback=raising)
    assert (result.out / "env-changes.json").exists() and sweep(320)[0].env_steps >= 320
    become_another_user()
    with pytest.raises(ValueError, match="trust=True"):
        sweep(480)
    assert sweep(480, trust=True)[0].env_steps >= 480 and sweep(480)


def test_a_mark_of_format_1_keeps_its_meaning(tmp_path, become_another_user):
    become_another_user()
    files.get_or_create_secret(trust.SECRET_NAME, lambda: b"k" * 32)
    # From `openssl dgst -sha256 -hmac` on ["dqn", "a:b", null, ["/c"], "wrapper", "d:e"].
    digest = "11b29551c349dc076b15a7654c4a584dcf3d9d8c574c5c98572827522564ca69"
    (tmp_path / trust.Mark.FILE).write_text(json.dumps({"format": 1, "hmacs": [digest]}))
    stored = {"format": 2, "agent": "dqn", "env": "a:b", "import_path": ["/c"]}
    description = RunDescription.from_json(stored, "run.json")
    code = [Named("wrapper", "d:e"), Named("wrapper", "d:f")]
    assert trust.marked(tmp_path, description, code) == code[:1]


@pytest.mark.slow
@pytest.mark.ci
def test_a_foreign_runs_settings_file_needs_trust_to_train_with(foreign, tmp_path, capsys):
    edit(foreign, "config.toml", wrapper=[f"{tmp_path / 'payload.py'}:wrap"])
    words = ["train", "dqn", "CartPole-v1", "--config", str(foreign / "config.toml"), "--out"]
    assert cli.main([*words, str(tmp_path / "a")]) == 2
    assert "--trust" in capsys.readouterr().err and not has_run(foreign)
    assert cli.main([*words, str(tmp_path / "a"), "--trust"]) == 0 and has_run(foreign)


@pytest.mark.slow
@pytest.mark.ci
def test_a_linked_folder_of_checkpoints_needs_trust_only_in_a_foreign_run(foreign, tmp_path, capsys):
    own = shutil.copytree(foreign, tmp_path / "own")
    assert run("eval", own, "--trust") == 0
    for out in (foreign, own):
        (out / "checkpoints").symlink_to((out / "checkpoints").rename(tmp_path / f"{out.name}-checkpoints"))
    assert (run("resume", foreign), run("resume", own)) == (2, 0)
    assert "the linked folder checkpoints" in capsys.readouterr().err


def test_no_module_in_a_foreign_folder_is_imported_by_a_command_that_is_run_from_there(foreign, monkeypatch):
    (foreign / "psutil.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(foreign)
    assert run("resume", foreign) == 2
    assert subprocess.run(console.python_running("import psutil"), timeout=60).returncode == 0


@pytest.mark.parametrize("is_link", [True, False])
def test_a_study_never_overwrites_a_file_that_is_not_its_journal(is_link, tmp_path):
    file = tmp_path / ("notes.txt" if is_link else "study.log")
    file.write_text("mine\nall mine\n")
    if is_link:
        (tmp_path / "study.log").symlink_to(file)
    with pytest.raises(ValueError, match=r"study\.log"):
        repertory.tune("dqn", "CartPole-v1", trials=1, launcher="inline", out=tmp_path)
    assert file.read_text() == "mine\nall mine\n"
