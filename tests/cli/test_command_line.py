"""How the command line is parsed, what its help shows, and when it sets JAX up."""

import contextlib
import re
import shlex
from pathlib import Path
from unittest import mock

import harness
import pytest

import repertory
from repertory import cli
from repertory.job import agent_lookup
from repertory.settings import flags
from repertory.settings.run_settings import RunSettings

TRAIN = {"agent": "dqn", "env": "E", "out": None, "config": None}
RESUME = {"out": "run", "agent": None, "env": None, "config": None}
JOIN = {"address": "host:1", "key": None, "agent": None, "env": None, "patience": 900.0, "out": None}


@pytest.fixture
def calls(monkeypatch):
    """The keyword arguments with which commands call the layers below, which do not run."""
    seen = []
    for target in (
        "repertory.train",
        "repertory.resume",
        "repertory.launch.launchpad.joining.join",
        "repertory.workflows.check_agent.check",
    ):
        monkeypatch.setattr(target, lambda **arguments: seen.append(arguments))
    monkeypatch.setattr(
        "repertory.report", lambda folders, out, **others: seen.append({"folders": folders, "file": out})
    )
    return seen


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train dqn E", TRAIN),
        ("train dqn E --eval_every 5 --max-restarts=2", TRAIN | {"eval_every": "5", "max_restarts": "2"}),
        ("train --agent.n_step 2 dqn --seed 3 E", TRAIN | {"agent.n_step": "2", "seed": "3"}),
        ("train --debug dqn E", TRAIN | {"debug": "true"}),
        ("train --debug False dqn --profile E", TRAIN | {"debug": "False", "profile": "true"}),
        ("train dqn E --agent.double --debug", TRAIN | {"agent.double": "true", "debug": "true"}),
        ("train dqn E --agent.double no", TRAIN | {"agent.double": "no"}),
        ("train dqn E --stop-at-return -1e3", TRAIN | {"stop_at_return": "-1e3"}),
        ("train dqn E --agent.huber=-.5", TRAIN | {"agent.huber": "-.5"}),
        ("train dqn E --stall-timeout none", TRAIN | {"stall_timeout": "none"}),
        ("train dqn E --seed 1 --seed 2", TRAIN | {"seed": "2"}),
        ("train dqn E --agent.n-step 1 --agent.n_step 2", TRAIN | {"agent.n_step": "2"}),
        ("train dqn E --out=--a_b=c", TRAIN | {"out": "--a_b=c"}),
        ("train dqn E --out '-a b'", TRAIN | {"out": "-a b"}),
        ("train dqn E --out=--help", TRAIN | {"out": "--help"}),
        ("train dqn E --out=", TRAIN | {"out": ""}),
        ("train --replay_process dqn E", TRAIN | {"replay_process": "true"}),
        ("train dqn E --debug --debug off", TRAIN | {"debug": "off"}),
        ("train --agent.double --seed 1 dqn E", TRAIN | {"agent.double": "true", "seed": "1"}),
        # A setting whose default is a boolean may take other values too.
        ("train dqn E --agent.double auto", TRAIN | {"agent.double": "auto"}),
        ("train dqn E --agent.double -1", TRAIN | {"agent.double": "-1"}),
        ("train dqn E --wrapper a --wrapper=b", TRAIN | {"wrapper": ("a", "b")}),
        (
            """train dqn E --eval-env-kwargs '{"a": 1, "b": 2}' --eval_env_kwargs='{"b": 2, "c": 3}'""",
            TRAIN | {"eval_env_kwargs": '{"a": 1, "b": 2, "c": 3}'},
        ),
        (
            """resume run --agent.x '{"a": 1}' --agent.x '{"b": 2}'""",
            RESUME | {"agent.x": '{"a": 1, "b": 2}'},
        ),
        ("train dqn E --dataset a --dataset a", TRAIN | {"dataset": "a"}),
        ("serve dqn E --port 1", TRAIN | {"port": "1"}),
        ("resume --debug run --agent.any_name 4", RESUME | {"debug": "true", "agent.any-name": "4"}),
        ("resume run --agent.double --agent a.py:f", RESUME | {"agent.double": "true", "agent": "a.py:f"}),
        ("resume run --agent.x --agent.x -1", RESUME | {"agent.x": "-1"}),
        ("resume --trust run", RESUME | {"trust": True}),
        pytest.param("join host:1", JOIN, marks=pytest.mark.reverb),
        pytest.param(
            "join host:1 --patience none --actors 1e1",
            JOIN | {"patience": None, "actors": 10},
            marks=pytest.mark.reverb,
        ),
        ("check dqn --agent.batch 4", {"agent": "dqn", "seed": 0, "agent.batch": "4"}),
        ("report a --out c -1", {"folders": [Path("a"), Path("-1")], "file": Path("c")}),
    ],
)
def test_a_command_line_becomes_these_arguments(line, expected, calls):
    assert cli.main(shlex.split(line)) == 0 and calls == [expected]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("--verison", "Did you mean '--version'"),
        ("trian dqn --steps 5", "Unknown command 'trian'"),
        ("trian --help", "Unknown command 'trian'"),
        ("--version=1", "does not take a value. See `repertory --help`"),
        ("train --agent.batch 5", "required: AGENT"),
        ("train dqn E more", "extra argument.*more"),
        ("train dqn E --out --debug", "--out needs a value"),
        ("train dqn E --steps", "--steps needs a value"),
        ("train dqn E --agent.batch", "--agent.batch needs a value"),
        ("train dqn E --agent.activation --debug", "--agent.activation needs a value"),
        ("train dqn E --ste 5", "Unknown flag --ste. Did you mean '--steps'"),
        ("train dqn --debg E", "Unknown flag --debg. Did you mean '--debug'"),
        ("train dqn E -x", "Unknown flag -x"),
        ("train dqn E -steps 5", "Unknown flag -steps. Did you mean '--steps'"),
        ("train --ste 5 dqn E", "Unknown flag --ste. Did you mean '--steps'"),
        ("train dqn E --n_step 5", "Did you mean '--agent.n-step'"),
        ("train dqn E --eval_every", "--eval-every needs a value. See `repertory train --help`"),
        ("train dqn E --wrapper a --wrapper", "--wrapper needs a value"),
        ("train dqn E --debug maybe", "extra argument.*maybe"),
        ("report a -- --x seconds", r"Unknown flag --\. "),
        ("resume run --stps 4", "Did you mean '--steps'"),
        ("eval run --agent.batch 5", "Unknown flag --agent.batch"),
        ("eval run --best=true", "--best.*does not take a value"),
        ("record run --ot a.npz", "Did you mean '--out'"),
        ("check dqn --agent.batch 5 --seed -1", "--seed should be a whole number of at least 0, not '-1'"),
        ("join host:1 --patience 0", "--patience should be a number above 0, or none"),
        ('train dqn E --eval-env-kwargs {"a":1} --eval-env-kwargs {"a":2}', "different values for 'a'"),
        ('eval run --env-kwargs {"a":1} --env-kwargs [', "--env-kwargs takes one value"),
        ("train dqn E --eval-env A --eval-env B", "--eval-env takes one value, and is given 'A' and 'B'"),
        ("train dqn E --dataset a --dataset b", "--dataset takes one value"),
        ("train dqn E --config a --config b", "--config takes one value"),
        ("resume run --callback a:f --callback a:g", "--callback takes one value"),
        ("serve dqn E", "with --port"),
        ("replay --port none", "Give a port"),
    ],
)
def test_a_bad_command_line_exits_2_with_one_line(line, message, calls, capsys):
    assert cli.main(line.split()) == 2 and not calls
    (error,) = capsys.readouterr().err.splitlines()
    assert re.search(message, error), error


def test_ctrl_c_exits_130_and_prints_nothing(monkeypatch, capsys):
    monkeypatch.setattr("repertory.resume", mock.Mock(side_effect=KeyboardInterrupt))
    assert cli.main(["resume", "run"]) == 130
    assert capsys.readouterr() == ("", "")


def test_an_end_of_file_in_a_command_is_not_taken_for_ctrl_c(monkeypatch):
    monkeypatch.setattr("repertory.resume", mock.Mock(side_effect=EOFError))
    with pytest.raises(EOFError):
        cli.main(["resume", "run"])


def printed(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        cli.main(words)
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_the_version_and_the_commands_are_printed(capsys):
    assert printed(capsys, "--version") == f"repertory {repertory.__version__}\n"
    assert re.search(r"(?m)^  train +Train an agent", printed(capsys, "-h"))


def test_help_lists_the_agents_and_puts_each_flag_under_its_heading(capsys):
    page = printed(capsys, "train", "--help")
    sections = {section.partition(":\n")[0]: section for section in page.split("\n\n")}
    for heading, names in {"Agents": agent_lookup.AGENTS, "Add-ons": agent_lookup.ADD_ONS}.items():
        assert re.findall(r"(?m)^  (\S+)", sections[heading]) == list(names)
    for flag in flags.describe(RunSettings()):
        assert flag.group and f"\n  {flag.flag} {flag.value_name}" in sections[flag.group]
    text = " ".join(page.split())
    assert "sac+file.py:factory" in text and "module:Id" in text
    assert "--checkpoint-every SECONDS seconds between checkpoints (default: 120.0)" in text
    assert re.search(r"--steps N [^(]*\(default: 100000, or 10000 offline\)", text)


@pytest.mark.parametrize(
    "line", ["train dqn -h", "train --help dqn", "train --steps --help dqn", "check dqn --help --agent.batch"]
)
def test_help_lists_the_flags_of_the_agent_that_is_named(line, capsys):
    assert "\n  --agent.hidden N,N,... " in printed(capsys, *line.split())


def test_the_help_of_resume_gives_no_defaults_since_the_runs_own_settings_apply(capsys):
    page = printed(capsys, "resume", "--help")
    assert "\n  --steps N " in page and "default" not in page


def test_help_imports_neither_jax_nor_gymnasium():
    code = (
        "import sys; from repertory import cli\n"
        "sys.argv = ['repertory', 'train', '--help']\n"
        "try: cli.main()\nfinally: print({'jax', 'gymnasium', 'matplotlib'} & set(sys.modules))"
    )
    done = harness.python("-c", code)
    assert done.returncode == 0 and done.stdout.endswith("set()\n")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train dqn E", ["direct calls", "CPU only", "agent imported", "run", "released"]),
        ("serve dqn E --port 1", ["CPU only", "agent imported", "run", "released"]),
        ("resume run", ["direct calls", "CPU only", "run", "released"]),
        ("resume", []),
        ("replay --port none", []),
        ("doctor", ["run"]),
    ],
)
def test_jax_is_set_up_after_the_parse_and_before_an_agent_is_imported(line, expected, monkeypatch):
    from repertory.agents import dqn

    events = []

    @contextlib.contextmanager
    def accelerators_hidden():
        events.append("CPU only")
        yield
        events.append("released")

    def noting(event, result=None):
        return lambda *arguments, **keywords: events.append(event) or result

    for target, replacement in {
        "repertory.runtime.machine.accelerators_hidden": accelerators_hidden,
        "repertory.runtime.devices.call_directly": noting("direct calls"),
        "repertory.job.agent_lookup.find_agent": noting("agent imported", dqn.make_agent),
        "repertory.workflows.doctor.diagnose": noting("run", True),
        "repertory.train": noting("run"),
        "repertory.resume": noting("run"),
        # These would change the test's own process for good.
        "repertory.runtime.process_setup.compile_cache_environment": dict,
        "gc.set_threshold": lambda threshold: None,
        "gc.freeze": lambda: None,
        "sys.argv": ["repertory", *line.split()],
    }.items():
        monkeypatch.setattr(target, replacement)
    cli.main()
    assert events == expected
