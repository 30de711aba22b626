"""`repertory tune`. The trials are real runs of an agent that learns nothing, whose score is a setting."""

import signal

import harness
import optuna
import pytest
import tomlkit
from optuna.storages import journal

import repertory
from repertory import cli
from repertory.job import agent_lookup
from repertory.workflows.sweeps import study, sweeping

LEVELS = f"{harness.SUPPORT / 'levels.py'}:Levels"
QUICK = {"agent.source": "rounds", "steps": 800, "eval_episodes": 1, "eval_every": 160, "launcher": "inline"}
CHOICES = {"env_kwargs": [{"level": level} for level in range(12)]}


def trials(out):
    storage = journal.JournalStorage(journal.JournalFileBackend(str(out / "study.log")))
    return optuna.load_study(study_name="repertory", storage=storage).trials


def space(agent, search):
    factory = agent_lookup.find_agent(agent)
    return study.parse_search_space(
        search, (), lambda name, value: sweeping.convert(factory, [], name, value)
    )


@pytest.mark.parametrize("agent", agent_lookup.AGENTS)
def test_every_agent_has_a_search_space_of_valid_settings(agent):
    own = study.agents_search_space(agent_lookup.find_agent(agent), ["agent.discount"])
    assert len(space(agent, own)) >= 2 and "agent.discount" not in own


def test_a_range_has_its_settings_type():
    found = space(
        "dqn", ["agent.n-step=1:5", "agent.learning-rate = 1e-4 : 1 : log", "agent.hidden=[8,8],16"]
    )
    assert [each.distribution for each in found.values()] == [
        optuna.distributions.CategoricalDistribution(["8,8", "16"]),
        optuna.distributions.FloatDistribution(1e-4, 1, log=True),
        optuna.distributions.IntDistribution(1, 5),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search agent.discount=0.9:2", "less than or equal to 1"),
        ("--search agent.discount=0.9:0.5", "should rise"),
        ("--search agent.discount=0:1:log", "above 0"),
        ("--search agent.discount=0:1:lin", "not in :lin"),
        ("--search agent.hidden=1:9", "no range"),
        ("--search agent.dicsount=0:1", "Did you mean 'agent.discount'"),
        ("--search agent.discount", "should be KEY=A,B"),
        ("--search agent.discount=0:1 --agent.discount 1", "both in --search"),
        ("--search steps=10:20", "same evaluations"),
        ("--eval-episodes 0", "eval_episodes must be above 0"),
        ("--metric episode_return", "should be eval_return"),
        ("--trials 0", "at least 1"),
    ],
)
def test_a_bad_search_is_refused_at_once(flags, message, tmp_path, capsys):
    assert (
        cli.main(
            ["tune", "dqn", "CartPole-v1", "--trials", "2", *flags.split(), "--out", str(tmp_path / "a")]
        )
        == 2
    )
    assert message in capsys.readouterr().err and not list(tmp_path.glob("a/[a-z]*"))


@pytest.mark.slow
def test_it_prunes_poor_trials_and_its_best_settings_train(tmp_path):
    best = repertory.tune(harness.TICKER, LEVELS, trials=7, search=CHOICES, out=tmp_path / "a", **QUICK)
    finished = [each for each in trials(tmp_path / "a") if each.state.name == "COMPLETE"]
    pruned = [each for each in trials(tmp_path / "a") if each.state.name == "PRUNED"]
    assert len(finished) + len(pruned) == 7 and pruned
    for each in pruned:
        result = harness.result(tmp_path / f"a/trial-{each.number:03d}")
        assert result["status"] == "stopped" and 800 / 3 <= result["env_steps"] < 800
    top = max(each.intermediate_values[1] for each in finished + pruned)
    assert tomlkit.parse(best.read_text())["env_kwargs"] == {"level": top}
    assert repertory.train(harness.TICKER, LEVELS, config=best, out=tmp_path / "b").eval_return == top
    with pytest.raises(ValueError, match="another study, which differs in steps"):
        repertory.tune(
            harness.TICKER, LEVELS, trials=8, search=CHOICES, out=tmp_path / "a", **QUICK | {"steps": 900}
        )


INTERRUPT = """
import os, signal

def kill(row):
    if row["run"] == "trial-001" and row["updates"]:
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_study_goes_on_after_a_signal_with_the_trial_that_was_cut_short(tmp_path):
    """A trial waits for the callback's answer to each row, so it cannot finish before the signal comes."""
    out, sent = tmp_path / "study", []
    (tmp_path / "interrupt.py").write_text(INTERRUPT)

    def ctrl_c(row):
        if row["run"] == "trial-002" and not sent:
            sent.append(signal.raise_signal(signal.SIGINT))

    options = {**QUICK, "steps": 8000, "trials": 3, "search": "agent.gain=0:1", "out": out}
    words = ["tune", harness.TICKER, LEVELS, *map(str, harness.flags(options))]
    with harness.background(*words, "--callback", f"{tmp_path}/interrupt.py:kill") as process:
        assert process.wait(120) == -signal.SIGKILL
    harness.wait_until(lambda: not harness.survivors(out / "trial-001"))
    before = trials(out)
    assert [each.state.name for each in before] == ["COMPLETE", "RUNNING"] and (out / "best.toml").exists()
    with pytest.raises(KeyboardInterrupt):
        repertory.tune(harness.TICKER, LEVELS, callback=ctrl_c, **options)
    assert [each.state.name for each in trials(out)] == ["COMPLETE", "COMPLETE", "RUNNING"]
    assert cli.main(words) == 0
    after = trials(out)
    assert [each.state.name for each in after] == ["COMPLETE"] * 3 and after[1].params == before[1].params
    assert len({each.params["agent.gain"] for each in after}) == 3
    assert '"resume"' in (out / "trial-001/history.jsonl").read_text()


@pytest.mark.slow
def test_a_trial_that_fails_does_not_end_the_study_and_a_study_with_no_score_fails(tmp_path):
    with pytest.raises(repertory.RunFailed, match=r"(?s)No trial has finished with a score.*NaN"):
        repertory.tune(harness.TICKER, LEVELS, trials=2, search="agent.nan_at=0,1", out=tmp_path, **QUICK)
    assert [each.state.name for each in trials(tmp_path)] == ["FAIL"] * 2
