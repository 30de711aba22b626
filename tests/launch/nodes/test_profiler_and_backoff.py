"""The learner's profiler, and how long an idle node sleeps."""

import agents
import envs
import pytest

import repertory
from repertory.launch.nodes import main_loop


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["inline", "processes"])
def test_the_profile_switch_writes_a_trace_of_the_learner(launcher, tmp_path):
    options = {
        "steps": 600,
        "actors": 1,
        "eval_episodes": 0,
        "profile": True,
        "launcher": launcher,
        "out": tmp_path,
    }
    repertory.train(agents.ticker, envs.Constant, **options)
    (trace,) = (tmp_path / "profile").rglob("*.xplane.pb")
    assert b"_dispatch" in trace.read_bytes()


def test_a_node_that_works_for_longer_than_it_waits_does_not_oversleep():
    now, late = 1.0, []
    node, polls = main_loop.Backoff(0.02, clock=lambda: now), []
    for _ in range(30):
        due = now + 0.01
        polls.append(0)
        while now < due:
            now += node.after(did_work=False)
            polls[-1] += 1
        late.append(now - due)
        now += 0.05
        node.after(did_work=True)
    assert max(late) < 0.001
    assert polls[-1] < polls[0] / 2
