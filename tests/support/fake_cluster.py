"""A Spawner whose processes and clock are fakes, so that hours of a supervisor's work take milliseconds."""

import queue
from concurrent.futures import ThreadPoolExecutor

from repertory.launch.nodes import messages
from repertory.launch.nodes.messages import HEARTBEAT_SECONDS
from repertory.launch.supervision.spawner import Child
from repertory.runtime.nodes import Activity


class FakeChild(Child):
    """A healthy node, until a test changes it.

    Attributes:
        activity: what its heartbeats say.
        frozen: whether it sends nothing, as after SIGSTOP.
        obeys: whether it finishes when it is asked to.
    """

    def __init__(self, cluster, node, start, log):
        super().__init__(log)
        self.node, self.start, self._cluster, self._outbox = node, start, cluster, []
        self.location, self.last_heard = ("host", -1 - len(cluster.children)), cluster.now
        self.activity, self.obeys = Activity.WORKING, True
        self.frozen = self.is_asked_to_stop = self.is_killed = self._has_died = self._has_finished = False

    def send(self, *sent):
        self._outbox += sent

    def die(self):
        self._has_died = True

    def finish(self):
        if not self._has_finished and self.node.role != "replay":
            self.send(messages.LearnerDone({}, {}) if self.node.role == "learner" else messages.Done())
        self._has_finished = True

    def receive(self):
        if not (self.frozen or self._has_died):
            self.last_heard = self._cluster.now
            self.send(messages.Heartbeat(self.activity))
            if self.is_asked_to_stop and self.obeys:
                self.finish()
        sent, self._outbox = self._outbox, []
        return iter(sent)

    def ask_to_stop(self):
        self.is_asked_to_stop = True

    def has_exited(self):
        return self._has_died

    def is_frozen(self):
        return self.frozen

    def kill(self):
        self.is_killed = True

    def describe_exit(self):
        return "died."

    def stack(self):
        return ['  File "simulator.py", line 7 in step']


class FakeCluster:
    """Runs a supervisor in a thread, which goes on only while the test calls `advance`.

    Attributes:
        children: every process that has been started, oldest first.
    """

    def __init__(self):
        self.now, self.children, self._until = 0.0, [], 0.0
        self._orders, self._pauses = queue.SimpleQueue(), queue.SimpleQueue()
        self._thread = ThreadPoolExecutor(1)

    def clock(self):
        return self.now

    def spawn(self, command, node, start, log):
        self.children.append(FakeChild(self, node, start, log))
        return self.children[-1]

    def wait(self):
        if self.now >= self._until:
            self._pauses.put(None)
            self._until = self._orders.get()
            if self._until is None:
                raise SystemExit
        self.now += HEARTBEAT_SECONDS

    def begin(self, supervise):
        self._outcome = self._thread.submit(supervise)
        self._outcome.add_done_callback(self._pauses.put)
        self._await_pause()

    def advance(self, seconds=1):
        """Lets that much time pass, or less if the supervisor ends. It raises what the supervisor raises."""
        assert not self.has_ended
        self._orders.put(self.now + seconds)
        self._await_pause()

    def close(self):
        self._orders.put(None)
        self._thread.shutdown()

    @property
    def has_ended(self):
        return self._outcome.done()

    @property
    def running(self):
        return sorted(child.node.name for child in self.children if not child.is_killed)

    def __getitem__(self, name):
        """The latest process of a node."""
        return next(child for child in reversed(self.children) if child.node.name == name)

    def _await_pause(self):
        if ended := self._pauses.get(timeout=60):
            ended.result()
