"""The supervisor's policy, on a fake clock and fake processes, with a real run folder."""

import contextlib
import dataclasses
import shutil
import signal
import types

import agents
import envs
import harness
import launching
import pytest
from fake_cluster import FakeCluster

import repertory
from repertory.core.errors import UsageError
from repertory.launch.launchpad.joining import JoinedSupervisor
from repertory.launch.nodes import messages
from repertory.launch.supervision import run_state
from repertory.launch.supervision.run_supervisor import Launch, RunSupervisor, commands_for
from repertory.runtime.nodes import Activity
from repertory.store import run_folder
from repertory.store.callback import Caller
from repertory.store.checkpoint import StartPoint

NODES = ["actor 0", "actor 1", "evaluator", "learner"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A short run, from which each test takes its job and its checkpoints."""
    settings = {"steps": 400, "actors": 2, "stall_timeout": 10, "max_restarts": 2}
    result = repertory.train(
        agents.ticker, envs.Constant, launcher="inline", out=tmp_path_factory.mktemp("run"), **settings
    )
    return result, harness.prepare(agents.ticker, envs.Constant, **settings)


class Run(FakeCluster):
    def __init__(self, trained, out, **settings):
        super().__init__()
        (self.saved, prepared), self.out, self.announced_to = trained, out, None
        self.job = dataclasses.replace(
            prepared.job, out=out, run=dataclasses.replace(prepared.job.run, **settings)
        )
        self.experiment, self.signals = prepared.experiment, types.SimpleNamespace(received=0)

    def launch(self):
        (self.out / "logs").mkdir()
        for name in ("run.json", "config.toml"):
            shutil.copy(self.saved.out / name, self.out)
        self.state = run_state.RunState(self.job, self.experiment, Caller(0, None), self.signals)
        launch = Launch(
            job=self.job,
            experiment=self.experiment,
            sampler=None,
            start=StartPoint(),
            state=self.state,
            announce_end=lambda: setattr(self, "announced_to", self.running),
            abandon=None,
        )
        self.begin(
            lambda: RunSupervisor(launch, self, self.clock).run(commands_for(self.job, self.experiment))
        )

    def report(self, more=0):
        """Has the learner report the counts of the checkpoint, or that many more."""
        row = {"env_steps": self.saved.env_steps + more, "updates": self.saved.updates + more}
        self["learner"].send(messages.Metrics(row))
        self.advance()

    def save(self):
        folder = self.out / f"checkpoints/{len(harness.checkpoints(self.out)) + 1:06d}"
        run_folder.note_checkpoint(self.out)
        return shutil.copytree(harness.checkpoints(self.saved.out)[-1], folder)

    def lose(self, name):
        self[name].die()
        self.advance()

    def stop(self):
        self.signals.received = signal.SIGINT

    @property
    def restarts(self):
        return launching.restarts(self.out)


@pytest.fixture
def start(trained, tmp_path, monkeypatch):
    """Starts a run with the given settings. Its learner has reported, unless `is_learning` is false."""
    no_policies = types.SimpleNamespace(prepare=lambda: None, save=lambda params: None, sha256=None)
    monkeypatch.setattr(run_state, "PolicyWriter", lambda job, experiment: no_policies)

    def start(is_learning=True, **settings):
        run = stack.enter_context(contextlib.closing(Run(trained, tmp_path, **settings)))
        run.launch()
        if is_learning:
            run.report()
        return run

    with contextlib.ExitStack() as stack:
        yield start


def test_healthy_nodes_are_left_alone_and_the_end_is_announced_while_replay_still_runs(start):
    run = start()
    run["evaluator"].activity = Activity.IDLE
    run.advance(1000)
    assert run.running == NODES and len(run.children) == 4
    run["learner"].finish()
    run.advance(100)
    assert run.running == ["evaluator", "learner"], "the last evaluation may take any time"
    run["evaluator"].finish()
    run.advance()
    assert run.has_ended and (run.announced_to, run.running, run.restarts) == (["learner"], [], [])


@pytest.mark.parametrize(
    ("timeout", "activity", "seconds"),
    [
        (10, Activity.STUCK, 10),
        (0.1, Activity.STUCK, 1),
        (10, Activity.WAITING_FOR_REPLAY, 25),
        (10, Activity.COMPILING, 600),
        (10, Activity.LOADING, 600),
        (10, Activity.SAVING, 600),
        (900, Activity.COMPILING, 900),
    ],
)
def test_each_activity_has_its_bound_and_a_stall_is_named_and_located(timeout, activity, seconds, start):
    run = start(stall_timeout=timeout)
    stalled = run["actor 1"]
    stalled.activity = activity
    run.advance(seconds)
    assert not run.restarts
    run.advance(0.25)
    assert stalled.is_killed and run.running == NODES
    assert run.restarts == [
        f"actor 1 was {activity.value} for {seconds} s (see --stall-timeout), at:\n{stalled.stack()[0]}"
    ]


def test_any_progress_starts_the_count_again(start):
    run = start()
    for activity in (Activity.STUCK, Activity.WORKING, Activity.STUCK, Activity.IDLE, Activity.STUCK):
        run["actor 0"].activity = activity
        run.advance(9)
    assert not run.restarts


def test_with_no_timeout_nothing_stalls(start):
    run = start(stall_timeout=None)
    for child in run.children:
        child.activity = Activity.STUCK
    run.advance(1000)
    assert not run.restarts


def test_a_frozen_node_does_not_get_the_time_that_its_slow_work_had(start):
    run = start()
    run["evaluator"].activity = Activity.COMPILING
    run.advance()
    run["evaluator"].frozen = True
    run.advance(12)
    assert [cause.partition(" (")[0] for cause in run.restarts] == ["evaluator was frozen for 10 s"]


def test_a_frozen_replay_is_blamed_and_not_those_who_wait_for_it(start):
    run = start(replay_process=True)
    for child in run.children:
        child.activity = Activity.WAITING_FOR_REPLAY
    run["replay"].frozen = True
    run.advance(100)
    assert [cause.partition(" for")[0] for cause in run.restarts] == ["replay was frozen"]


def test_a_wait_for_replay_counts_as_compiling_until_the_learner_has_started(start):
    run = start(is_learning=False)
    run["actor 0"].activity = Activity.WAITING_FOR_REPLAY
    run.advance(500)
    run.report()
    assert not run.restarts
    run.advance(26)
    assert len(run.restarts) == 1


def test_the_time_for_which_the_supervisor_was_paused_is_nobodys_stall(start):
    run = start()
    run["actor 0"].activity = Activity.STUCK
    run.advance()
    run.now += 3600
    run.advance()
    assert not run.restarts


def test_a_node_that_never_gets_a_process_is_told_from_one_that_is_stuck(start):
    run = start(is_learning=False)
    run["actor 0"].location, run["actor 0"].activity = None, Activity.LOADING
    run.advance(601)
    assert run.restarts[0].endswith("never got a process. Does the cluster have room for it?")


def test_nodes_that_all_wait_for_each_other_return_to_a_checkpoint(start):
    run = start()
    for child in run.children:
        child.activity = Activity.IDLE
    run.advance(30)
    assert not run.restarts
    run.advance()
    assert run.restarts == ["learner and every other node had nothing to do for 30 s."]


def test_a_run_with_a_port_waits_for_actors_and_says_so_once_a_minute(start, capsys):
    run = start(port=4000, actors=0)
    for child in run.children:
        child.activity = Activity.IDLE
    run.advance(135)
    assert not run.restarts and capsys.readouterr().err.count("Waiting for actors to join, on port 4000") == 3


@pytest.mark.parametrize("name", ["actor 1", "evaluator"])
def test_a_node_with_no_state_is_replaced_alone_and_with_seeds_of_its_own(name, start, capsys):
    run = start()
    run.lose(name)
    run[name].send(messages.Failed("Traceback\n  in step\nKeyError: broke"))
    run.advance()
    assert [child.node.name for child in run.children[4:]] == [name, name] and run.running == NODES
    assert len({child.node.seed_names for child in run.children}) == 6
    assert run.restarts == [f"{name} died.", f"{name} failed:\nTraceback\n  in step\nKeyError: broke"]
    assert f"{name} failed: KeyError: broke\nRestarting {name} (2 of 2). See " in capsys.readouterr().err
    assert harness.pid(run.out, *run[name].node[:2]) == run[name].location[1]


@pytest.mark.parametrize(
    ("replay_process", "lost"), [(False, "learner"), (True, "learner"), (True, "replay"), (True, None)]
)
def test_the_learner_and_replay_return_to_a_checkpoint_together_and_the_rest_stay(
    replay_process, lost, start
):
    run = start(replay_process=replay_process)
    before, folder = list(run.children), run.save()
    run.report(more=50)
    (run.out / "checkpoints/.partial-000002").mkdir()
    if lost:
        run.lose(lost)
    else:
        run["learner"].send(messages.ReplayLost())
        run.advance()
    with_state = ["replay", "learner"] if replay_process else ["learner"]
    assert [child.node.name for child in before if child.is_killed] == with_state
    assert [child.node.name for child in run.children[len(before) :]] == with_state and len(run.restarts) == 1
    for name in with_state:
        point = run[name].start
        assert (point.checkpoint, point.env_steps) == (str(folder), run.saved.env_steps) and point.items > 0
    assert harness.series(run.out, "updates") == [run.saved.updates]
    assert str(run.saved.updates + 50) in (run.out / "logs/abandoned-metrics.jsonl").read_text()
    assert list((run.out / "checkpoints").iterdir()) == [folder]


def test_with_no_checkpoint_yet_a_lost_learner_starts_from_the_beginning(start):
    run = start()
    run.lose("learner")
    assert len(run.restarts) == 1 and run["learner"].start.checkpoint is None and not harness.metrics(run.out)


def test_a_damaged_checkpoint_is_passed_over_and_with_none_left_the_run_fails(start, capsys):
    run = start()
    older, newer = run.save(), run.save()
    (newer / "state.safetensors").write_bytes(b"")
    run.lose("learner")
    assert run["learner"].start.checkpoint == str(older) and "000002 is damaged" in capsys.readouterr().err
    shutil.rmtree(run.out / "checkpoints")
    with pytest.raises(repertory.RunFailed, match="are gone, and starting again would overwrite"):
        run.lose("learner")
    assert not run.running


def test_a_learner_that_is_lost_as_the_run_ends_gets_its_actors_back(start):
    run = start()
    run.save()
    early, late = run["actor 0"], run["actor 1"]
    early.finish()
    run.advance()
    run.lose("learner")
    late.send(messages.ActorDone({"1": 10**6}), messages.Done())
    run.advance()
    assert early.is_killed and late.is_killed and run.running == NODES and run.restarts == ["learner died."]
    run.report()
    run.stop()
    run.advance()
    assert run.state.close("stopped").env_steps == run.saved.env_steps, "those steps have been undone"


def test_with_a_replay_host_the_other_nodes_start_only_after_the_learner(start):
    run = start(is_learning=False, replay_host="elsewhere", port=4000)
    run.advance(60)
    run.lose("learner")
    assert run.running == ["learner"]
    run.report()
    assert run.running == NODES


@pytest.mark.parametrize(
    ("message", "error", "text"),
    [
        (messages.Failed("NaN in the loss"), repertory.RunFailed, "^learner failed:\nNaN in the loss$"),
        (messages.Refused("Too many devices."), UsageError, "^Too many devices.$"),
    ],
)
def test_an_error_of_the_learners_own_is_not_retried(message, error, text, start):
    run = start()
    run["learner"].send(message)
    with pytest.raises(error, match=text):
        run.advance()
    assert not run.restarts and not run.running


def test_each_node_has_its_own_limit_and_past_it_the_run_saves_and_reports_the_first_fault(start):
    run = start()
    run["actor 0"].send(messages.Failed("the first"))
    run.advance()
    for name in ("actor 0", "actor 1", "actor 1"):
        run.lose(name)
    with pytest.raises(
        repertory.RunFailed, match=r"^actor 0 failed:\nthe first\nactor 0 failed 3 times in a row"
    ):
        run.lose("actor 0")
    assert len(run.restarts) == 4 and run.state.learner_done and not run.running
    assert run.announced_to is None, "joined hosts should wait for a resume"


def test_with_no_restarts_allowed_a_lost_learner_ends_the_run_by_name(start):
    run = start(max_restarts=0)
    with pytest.raises(repertory.RunFailed, match=r"^learner died\.$"):
        run.lose("learner")
    assert not run.running


@pytest.mark.parametrize(
    ("activity", "seconds", "saves", "is_forgiven"),
    [
        (Activity.WORKING, 601, True, True),
        (Activity.WORKING, 590, True, False),
        (Activity.WORKING, 601, False, False),
        (Activity.STUCK, 700, True, False),
    ],
)
def test_faults_are_forgiven_after_ten_healthy_minutes_and_a_checkpoint(
    activity, seconds, saves, is_forgiven, start
):
    run = start(max_restarts=1, stall_timeout=1000)
    run.lose("actor 0")
    run["actor 0"].activity = activity
    run.advance(seconds)
    if saves:
        run.save()
    with contextlib.nullcontext() if is_forgiven else pytest.raises(repertory.RunFailed, match="2 times"):
        run.lose("actor 0")
    assert len(run.restarts) == 1 + is_forgiven


def test_at_a_stop_actors_get_seconds_and_the_learner_gets_its_time_to_save(start):
    run = start()
    run["actor 0"].obeys = run["learner"].obeys = False
    run["learner"].activity = Activity.SAVING
    run.stop()
    run.lose("actor 1")
    run.advance()
    assert run.running == ["actor 0", "learner"]
    run.advance()
    assert run.running == ["learner"]
    run.advance(500)
    run["learner"].finish()
    run.advance()
    assert run.has_ended and not run.restarts and not run.running


def test_a_stop_does_not_wait_for_a_learner_that_has_nothing_to_save(start):
    run = start(is_learning=False)
    run["learner"].obeys = False
    run.stop()
    run.advance(0.25)
    assert run.has_ended and not run.running


def test_a_stop_does_not_wait_for_the_stall_timeout_of_a_frozen_learner(start):
    run = start(stall_timeout=300)
    run["learner"].frozen = True
    run.stop()
    with pytest.raises(repertory.RunFailed, match=r"(?s)^learner was frozen.*no last checkpoint"):
        run.advance(3)


@pytest.mark.parametrize("settings", [{"replay_process": True}, {"replay_host": "elsewhere", "port": 4000}])
def test_a_stopping_learner_whose_replay_has_gone_gets_a_short_time_to_save(settings, start):
    run = start(stall_timeout=300, **settings)
    run["learner"].obeys, run["learner"].activity = False, Activity.WAITING_FOR_REPLAY
    run.stop()
    if "replay_process" in settings:
        run["replay"].die()
    run.advance(9)
    with pytest.raises(repertory.RunFailed, match="learner could not save in time"):
        run.advance(12)


def test_once_the_learner_is_done_an_actor_gets_twenty_seconds_and_is_not_replaced(start):
    run = start(eval_episodes=0)
    run["actor 0"].obeys = run["actor 1"].obeys = False
    run["learner"].finish()
    run.advance()
    run.lose("actor 1")
    run.advance(18)
    assert run.running == ["actor 0", "learner"]
    run.advance()
    assert run.has_ended and not run.restarts


@pytest.fixture
def joined(trained, tmp_path):
    """A host that has joined a run, with one actor. Its `server` stands for what it knows of that run."""
    with contextlib.closing(Run(trained, tmp_path, actors=1, max_restarts=1, stall_timeout=20)) as host:
        host.server = types.SimpleNamespace(is_away=False, run_has_ended=False, description=dict)
        supervisor = JoinedSupervisor(host.job, host, host.server, {}, host.signals, host.clock)
        commands = [each for each in commands_for(host.job, host.experiment) if "actor" in each.roles]
        host.begin(lambda: supervisor.run(commands))
        yield host


def test_a_joined_actor_waits_for_an_absent_server_and_a_dead_connection_is_no_fault_of_its_own(joined):
    joined.server.is_away, joined["actor 0"].activity = True, Activity.WAITING_FOR_REPLAY
    joined.advance(1000)
    assert len(joined.children) == 1
    joined.server.is_away = False
    for _ in range(3):
        joined["actor 0"].activity = Activity.WAITING_FOR_REPLAY
        joined.advance(31)
    assert len({child.node.actor_id for child in joined.children}) == 4 and joined.running == ["actor 0"]


def test_a_joined_host_forgives_faults_by_the_time_alone(joined):
    joined.lose("actor 0")
    joined.advance(601)
    joined.lose("actor 0")
    with pytest.raises(repertory.RunFailed, match="actor 0 failed 2 times in a row"):
        joined.lose("actor 0")


@pytest.mark.parametrize("news", [{"run_has_ended": True}, {"description": lambda: {"steps": 5}}])
def test_a_joined_host_stops_its_actors_when_the_run_ends_or_changes(news, joined):
    joined.advance()
    vars(joined.server).update(news)
    joined.advance()
    assert joined.has_ended and joined["actor 0"].is_asked_to_stop and len(joined.children) == 1
