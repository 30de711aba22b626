"""One suite for both implementations of the replay service."""

import dataclasses

import numpy as np
import pytest

from repertory.core.sources import Queue, Replay
from repertory.data.plan import Plan
from repertory.data.replay.service import (
    MAX_EVENTS,
    ParameterHeader,
    PriorityScale,
    Subscriber,
    Table,
    Unavailable,
    encode_message,
    importance_weights,
)


def unlimited(size=100, **fields):
    return Table(item_bytes=2, size=size, min_diff=-1e300, max_diff=1e300, **fields)


def items(*numbers):
    return np.uint8([[number, 0] for number in numbers])


def write(client, *numbers, priority=1.0):
    client.insert(items(*numbers), priority)
    assert client.flush(10)


def shares(client, count=12_000):
    return np.bincount(client.sample(count).items[:, 0]) / count


def test_uniform_sampling_covers_the_newest_items_evenly(service):
    client = service(unlimited(size=4))()
    write(client, *range(6))
    assert shares(client) == pytest.approx([0, 0, 0.25, 0.25, 0.25, 0.25], abs=0.025)
    assert client.status()[:2] == (6, 12_000)


def test_priorities_1_4_and_16_at_exponent_half_are_sampled_1_2_4(service):
    client = service(unlimited(exponent=0.5))()
    for number in range(3):
        write(client, number, priority=4.0**number)
    assert shares(client) == pytest.approx([1 / 7, 2 / 7, 4 / 7], abs=0.025)
    sample = client.sample(50)
    assert sample.probabilities == pytest.approx(2.0 ** sample.items[:, 0] / 7)


def test_updated_priorities_change_what_is_sampled(service):
    client = service(unlimited(size=3, exponent=1.0))()
    write(client, 9, 9, 0, 1, 2)
    sample = client.sample(200)
    client.update_priorities(sample.keys, np.array([8.0, 1.0, 1.0])[sample.items[:, 0]])
    assert shares(client) == pytest.approx([0.8, 0.1, 0.1], abs=0.025)


def test_a_late_priority_does_not_land_on_the_item_that_took_its_place(service):
    client = service(unlimited(size=2, exponent=1.0))()
    write(client, 0, 1)
    old = client.sample(20).keys
    write(client, 2, 3, priority=1.0)
    client.update_priorities(old[:1], np.array([1000.0]))
    assert shares(client) == pytest.approx([0, 0, 0.5, 0.5], abs=0.025)


@pytest.mark.parametrize("priority", [np.nan, np.inf, -1.0, 0.0])
def test_a_priority_that_would_break_the_table_is_refused(service, priority):
    client = service(unlimited(exponent=1.0))()
    with pytest.raises(ValueError, match="finite and above zero"):
        client.insert(items(0), priority)
    write(client, 1)
    with pytest.raises(ValueError, match="finite and above zero"):
        client.update_priorities(client.sample(1).keys, np.array([priority]))
    assert client.sample(1).items[0, 0] == 1


def test_a_queue_gives_each_item_once_in_order_and_holds_writers_back(service):
    connect = service(Plan(source=Queue(batch=3), steps=99, actors=1, envs_per_actor=1).table(2))
    writer, reader = connect(), connect()
    writer.insert(items(*range(5)), 1.0)
    assert not writer.flush(0.5)
    assert reader.sample(3).items[:, 0].tolist() == [0, 1, 2]
    assert writer.flush(10)
    assert reader.sample(2).items[:, 0].tolist() == [3, 4]


def test_the_limiter_holds_both_sides_to_the_ratio(service):
    source = Replay(batch=4, warmup=6, ratio=0.5, pack=2)
    table = Plan(source=source, steps=999, actors=1, envs_per_actor=1).table(2)
    client = service(table)()
    write(client, 0, 1)
    assert not table.can_sample(client.status(), 4)
    client.insert(items(*range(2, 43)), 1.0)
    assert not client.flush(0.5)
    assert client.status().inserted < 10
    fetches = 0
    while (
        (ready := table.can_sample(client.status(), 4))
        or not client.flush(0.05)
        or table.can_sample(client.status(), 4)
    ):
        fetches += ready and len(client.sample(4).keys) == 4
    # 40 items after the warm-up are 80 steps, which earn 40 updates, or 20 fetches. The warm-up earns one.
    assert fetches == 21


def test_only_the_latest_message_is_published_with_its_trailing_zeros(service):
    connect = service(unlimited())
    learner, actor = connect(), connect()
    assert actor.status().published == 0
    learner.publish(b"one")
    learner.publish(b"longer\0\0")
    assert (actor.status().published, actor.latest(), actor.latest()) == (2, b"longer\0\0", b"longer\0\0")


def test_parameters_whose_fetch_failed_are_fetched_again(service, monkeypatch):
    connect = service(unlimited())
    learner, evaluator = connect(), connect()
    last = ParameterHeader(updates=9, env_steps=0, inserted=0, priority=1, leases=[], finished=True)
    learner.publish(encode_message(dataclasses.asdict(last), b"final"))
    subscriber = Subscriber(evaluator, bytes.decode)

    def does_not_answer():
        raise Unavailable

    with monkeypatch.context() as outage, pytest.raises(Unavailable):
        outage.setattr(evaluator, "latest", does_not_answer)
        subscriber.refresh()
    subscriber.refresh()
    assert (subscriber.header, subscriber.params) == (last, "final")


def test_events_come_once_in_order_and_never_hold_a_writer_back(service):
    client = service(unlimited())()
    for number in range(MAX_EVENTS + 2):
        client.post(str(number).encode())
    assert [int(event) for event in client.drain()] == list(range(2, MAX_EVENTS + 2))
    assert client.drain() == []


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
def test_new_items_get_a_priority_on_the_scale_of_the_rest(size):
    scale, errors = PriorityScale(), np.array([0.5, 1.0, 2.0]) * size
    priorities, scale = scale.after(errors)
    assert priorities.max() == pytest.approx(1.0, rel=0.01)  # As the warm-up's items have.
    for _ in range(100):
        priorities, scale = scale.after(errors / 20)
    assert scale.for_new_items == priorities.max()
    assert priorities == pytest.approx([0.0125, 0.025, 0.05], rel=0.01)


def test_importance_weights_undo_the_bias_more_as_the_run_goes_on():
    probabilities = np.array([0.1, 0.4])
    assert importance_weights(probabilities, 0.5, progress=0) == pytest.approx([1, 0.5])
    assert importance_weights(probabilities, 0.5, progress=1) == pytest.approx([1, 0.25])


@pytest.mark.slow
@pytest.mark.reverb
def test_a_reverb_client_does_not_wait_for_an_absent_server():
    from repertory.data.replay import reverb_service

    with pytest.raises(Unavailable):
        reverb_service.ReverbClient("/nowhere/socket")
