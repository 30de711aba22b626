"""A user's own add-on, after a plus."""

import json
import textwrap

import envs
import harness
import pytest

import repertory
from repertory import cli
from repertory.core import Dataset, Replay
from repertory.job import agent_lookup

SOURCE = """
    import dataclasses
    from repertory.core import Dataset, Report

    @dataclasses.dataclass(frozen=True)
    class Config:
        bonus: float = 1.0

    def pay(agent, task, config=Config()):
        def update(state, batches, context, key):
            chunk = batches["experience"]
            chunk = chunk._replace(reward=chunk.reward + config.bonus)
            state, report = agent.update(state, {"experience": chunk}, context, key)
            return state, Report({**report.metrics, "paid": chunk.reward.max()}, report.error)

        return dataclasses.replace(agent, update=update)

    def unchanged(agent, task):
        return agent

    def with_data(agent, task):
        return dataclasses.replace(agent, sources={**agent.sources, "shown": Dataset(batch=2)})

    with_data.reads_dataset = True

    def hides_its_data(agent, task):
        return with_data(agent, task)

    def forgets_to_return(agent, task):
        pass

    def is_an_agent(task):
        from repertory.agents import bc

        assert task.has_dataset, "offline only"
        return bc.make_agent(task)
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Its name differs from test to test, since Python imports a module of one name only once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    name = f"add_on_{abs(hash(tmp_path))}.py"
    (tmp_path / name).write_text(textwrap.dedent(SOURCE))
    return name


@pytest.mark.parametrize("launcher", ["inline", pytest.param("processes", marks=pytest.mark.slow)])
def test_it_trains_with_flags_of_its_own_and_resumes_from_another_folder(
    launcher, file, tmp_path, monkeypatch
):
    env, out = f"{harness.SUPPORT / 'envs.py'}:Constant", tmp_path / "run"
    flags = ["--steps", "400", "--actors", "1", "--eval-episodes", "0", "--launcher", launcher]
    assert (
        cli.main(["train", f"{harness.TICKER}+{file}:pay", env, *flags, "--agent.bonus", "4", "--out", "run"])
        == 0
    )
    assert harness.last(out, "paid") == 1 + 4
    assert (
        json.loads((out / "run.json").read_text())["title"]
        == f"agents.py:ticker+{file}:pay on envs.py:Constant"
    )
    monkeypatch.chdir(out)
    repertory.resume(out, steps=800, launcher="inline", **{"agent.bonus": 6})
    assert harness.last(out, "paid") == 1 + 6


def test_add_ons_chain_in_order_and_keep_the_agents_preset(file):
    job = harness.prepare(f"sac+{file}:pay+rnd+{file[:-3]}:unchanged", "Pendulum-v1").job
    assert (job.config.bonus, job.config.rnd_weight, job.config.warmup) == (1.0, 0.1, 200)


@pytest.mark.parametrize(("add_on", "sources"), [("unchanged", [Dataset]), ("with_data", [Replay, Dataset])])
def test_the_dataset_goes_to_the_add_on_if_it_reads_one_and_otherwise_to_the_agent(file, add_on, sources):
    data = harness.FIXTURES / "dataset-1.npz"
    experiment = harness.experiment(f"awr+{file}:{add_on}", "CartPole-v1", dataset=data, validation=0)
    assert list(map(type, experiment.agent.sources.values())) == sources


def test_an_add_on_must_say_so_if_it_takes_the_dataset_from_an_agent_that_would_read_it(file):
    with pytest.raises(ValueError, match="reads_dataset = True"):
        harness.prepare(
            f"awr+{file}:hides_its_data", "CartPole-v1", dataset=harness.FIXTURES / "dataset-1.npz"
        )


def test_an_agent_that_insists_on_a_dataset_takes_an_add_on(file):
    data = harness.FIXTURES / "dataset-1.npz"
    assert harness.experiment(f"{file}:is_an_agent+{file}:unchanged", None, dataset=data).plan.offline


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{file}:forgets_to_return", "The add-on .*:forgets_to_return returned NoneType, not an Agent"),
        ("{file}:is_an_agent", r"is not an add-on, which takes \(agent, task\)"),
        ("{file}:pya", "has no function 'pya'. Did you mean 'pay'"),
        ("{file}", r"Name its factory too: .*\.py:add_on"),
        ("missing.py:add_on", "There is no file .*missing.py"),
    ],
)
def test_a_bad_one_is_refused_with_its_cause(file, name, message):
    with pytest.raises(ValueError, match=message):
        harness.prepare(f"dqn+{name.format(file=file)}", envs.Constant)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("dqn+rnd+gail", ["dqn", "rnd", "gail"]),
        ("sac+mine.py:add_on+rnd", ["sac", "mine.py:add_on", "rnd"]),
        ("mine.py:make+package.module:add_on", ["mine.py:make", "package.module:add_on"]),
        ("c++/mine.py:make+rnd", ["c++/mine.py:make", "rnd"]),
        ("sac+/c++/mine.py:add_on", ["sac", "/c++/mine.py:add_on"]),
        ("dqn+exists.py:make", ["dqn+exists.py:make"]),
    ],
)
def test_a_plus_inside_a_path_is_not_taken_for_an_add_on(name, parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dqn+exists.py").touch()
    assert agent_lookup.split_name(name) == parts
