"""What a node's heartbeat says that it is doing, and the messages that carry it."""

import sys
import types
import typing

import jax
import pytest

from repertory.launch.nodes import messages
from repertory.launch.nodes.link import ProgressMonitor
from repertory.runtime.nodes import Activity, doing


def test_a_step_is_work_or_idleness_and_no_step_is_a_stall():
    monitor, readings = ProgressMonitor(), []
    for did_work in (True, False, None):
        if did_work is not None:
            monitor.count_step(did_work)
        readings.append(monitor.read())
    assert readings == [Activity.WORKING, Activity.IDLE, Activity.STUCK]


def test_the_innermost_declared_activity_counts_until_it_ends_even_by_an_exception():
    monitor = ProgressMonitor()
    with doing(Activity.LOADING):
        with pytest.raises(KeyError), doing(Activity.WAITING_FOR_REPLAY):
            assert monitor.read() == Activity.WAITING_FOR_REPLAY
            raise KeyError
        assert monitor.read() == Activity.LOADING
    assert monitor.read() == Activity.STUCK


def test_anybodys_jit_counts_as_compiling_while_it_lasts():
    monitor, readings = ProgressMonitor(), []

    @jax.jit
    def traced(x):
        readings.append(monitor.read())
        return x + 1

    traced(1)
    assert [*readings, monitor.read()] == [Activity.COMPILING, Activity.STUCK]


def test_an_import_counts_as_loading_for_as_long_as_it_lasts(tmp_path, monkeypatch):
    monitor = ProgressMonitor()
    (tmp_path / "slow_simulator.py").write_text("from monitored import read\nREADINGS = [read(), read()]")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "monitored", types.SimpleNamespace(read=monitor.read))
    readings = __import__("slow_simulator").READINGS
    assert [*readings, monitor.read()] == [Activity.LOADING, Activity.LOADING, Activity.STUCK]


def test_every_kind_of_message_survives_a_pipe():
    params = b"\n\x00\xff"
    examples = [
        messages.Heartbeat(Activity.SAVING),
        messages.Done(),
        messages.Failed("two\nlines"),
        messages.Refused("why"),
        messages.ReplayLost(),
        messages.Notice("text"),
        messages.Metrics({"params": 1.5}),
        messages.Evaluation({"eval_return": 2.0}, params),
        messages.PolicyToSave(params, True),
        messages.ActorDone({"0": 3}),
        messages.LearnerDone({"steps_per_second": 4.0}, {"0": 3}),
        messages.SeedMetrics(7, {"updates": 1}),
        messages.SeedFailed(7, "why"),
    ]
    assert list(map(type, examples)) == list(typing.get_args(messages.Message))
    decoded = [messages.decode(messages.encode(each)) for each in examples]
    assert decoded == examples and decoded[0].activity is Activity.SAVING
